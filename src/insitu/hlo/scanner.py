"""The pieces of HLO text that mean the same wherever they stand: tokens, shapes and attributes."""

from __future__ import annotations

import re
from typing import NoReturn

from insitu.errors import Error
from insitu.hlo.ir import Document, Origin
from insitu.hlo.shape import DTYPES, Shape, tuple_shape
from insitu.hlo.spellings import parse_ints

MAX_TUPLE_DEPTH = 64
MAX_RANK = 32
STRING = r'"(?:[^"\\\n]++|\\.)*+"'


def token(pattern: str) -> re.Pattern[str]:
    """The pattern, after any space and comments."""
    return re.compile(r"(?:\s+|/\*(?s:.*?)\*/|//.*)*+" + pattern)


END, OPEN, CLOSE, COMMA = token(r"\Z"), token(r"\("), token(r"\)"), token(",")
_SKIP = token("")
_ARRAY = token(r"([a-z]\w*)\[([^\]]*)\](?:\{([\d,]*)(?::[^{}]*)?\})?")
_AFTER_A_MESH = (", device_ids=(", " {")
_KEY = token(r",\s*([\w\-]+)\s*=\s*")
_FLAT_VALUE = re.compile(rf'(?:[^\s,{{}}()\[\]"]+|\{{(?:[^{{}}"]+|{STRING})*+\}}|{STRING})*+')
_BRACKET = re.compile(rf'{STRING}|[(\[{{]|[)\]}}]|"')


class Scanner:
    def __init__(self, document: Document) -> None:
        self.document, self.text, self.at = document, document.text, 0
        self._arrays: dict[tuple[str | None, ...], Shape] = {}

    def fail(self, message: str, at: int | None = None) -> NoReturn:
        self.at = self.at if at is None else at
        self.accept(_SKIP)
        raise Error(Origin(self.document, self.at).annotate(message))

    def accept(self, wanted: re.Pattern[str]) -> re.Match[str] | None:
        if match := wanted.match(self.text, self.at):
            self.at = match.end()
        return match

    def expect(self, wanted: re.Pattern[str], what: str) -> re.Match[str]:
        if match := self.accept(wanted):
            return match
        self.fail(f"expected {what}" + (", but the text ends" if self.accept(END) else ""))

    def shape(self, depth: int = 0) -> Shape:
        if match := self.accept(_ARRAY):
            key = match.groups()
            if key not in self._arrays:
                self._arrays[key] = self._array_shape(match)
            return self._arrays[key]
        self.expect(OPEN, "a shape")
        if depth == MAX_TUPLE_DEPTH:
            self.fail(f"tuples are nested more than {MAX_TUPLE_DEPTH} deep")
        elements: list[Shape] = []
        while not self.accept(CLOSE):
            if elements:
                self.expect(COMMA, ", or )")
            elements.append(self.shape(depth + 1))
        return tuple_shape(elements)

    def _array_shape(self, match: re.Match[str]) -> Shape:
        dtype, dims, layout = match.groups()
        if dtype not in DTYPES:
            self.fail(f"unknown element type {dtype!r}", match.start())
        if "<=" in dims or "?" in dims:
            self.fail("dynamic shapes are not supported", match.start())
        try:
            sizes = parse_ints(f"{{{dims}}}")
            order = None if layout is None else parse_ints(f"{{{layout}}}")
        except ValueError:
            self.fail("dimensions and layouts are lists of whole numbers", match.start())
        if any(size < 0 for size in sizes):
            self.fail("a dimension is negative", match.start())
        if len(sizes) > (MAX_RANK if DTYPES[dtype].bits else 0):
            self.fail(f"an array has at most {MAX_RANK} dimensions, a token none", match.start())
        if order is not None and sorted(order) != list(range(len(sizes))):
            self.fail("the layout must name each dimension once", match.start())
        return Shape(DTYPES[dtype], sizes, layout=order)

    def raw_attributes(self) -> list[tuple[str, str, int]]:
        """The name, text and place of each `, name=value`."""
        found = []
        while key := self.accept(_KEY):
            while self.accept(_FLAT_VALUE) and self.text.startswith(("{", "[", "("), self.at):
                self.at += 1
                self.skip_to_closing_bracket()
            for rest in _AFTER_A_MESH if key[1] == "replica_groups" else ():
                if self.text.startswith(rest, self.at):
                    self.at += len(rest)
                    self.skip_to_closing_bracket()
            found.append((key[1], self.text[key.end() : self.at], key.end()))
        return found

    def skip_to_closing_bracket(self) -> int:
        depth = 1
        for match in _BRACKET.finditer(self.text, self.at):
            if match[0] == '"':
                self.fail("this string is never closed", match.start())
            depth += (match[0] in "([{") - (match[0] in ")]}")
            if not depth:
                self.at = match.end()
                return self.at
        self.fail("this bracket is never closed", self.at - 1)
