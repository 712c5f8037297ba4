"""Compiles a program's functions on other threads while Python writes the later ones."""

from __future__ import annotations

import re
from concurrent.futures import Future, ThreadPoolExecutor

from insitu.codegen.function import Function
from insitu.codegen.target import Target
from insitu.codegen.unit import Unit
from insitu.cpu import native

MIN_PART_LINES = 400  # Each part costs LLVM as much as some 50 lines before it starts.
_SYMBOL = re.compile(r"@([\w.]+)")


class PartedUnit(Unit):
    """A unit that becomes several object files.

    They may be loaded far apart, so each reaches the others through its table of addresses.
    """

    def __init__(self, target: Target, pool: ThreadPoolExecutor) -> None:
        super().__init__(target)
        self._pool, self._objects = pool, list[Future[bytes]]()
        self._heads: dict[str, str] = {}  # declarations of the functions in earlier parts
        self._sent = 0

    def define(self, f: Function, name: str | None = None, prefix: str = "") -> str:
        defined = super().define(f, name, prefix)
        lines = sum(text.count("\n") for text in self.definitions[self._sent :])
        if name is None and lines >= MIN_PART_LINES:
            self._send()
        return defined

    def objects(self) -> list[bytes]:
        self._send()
        return [future.result() for future in self._objects]

    def _send(self) -> None:
        own = [
            text.replace(" internal ", " dso_local ", 1) for text in self.definitions[self._sent :]
        ]
        heads = {_SYMBOL.findall(head := text.partition("\n")[0])[0]: head for text in own}
        used = dict.fromkeys(_SYMBOL.findall("\n".join(own)))
        declarations = [self._declaration(name) for name in used if name not in heads]
        self._heads |= {name: head for name, head in heads.items() if head.startswith("define")}
        self._sent = len(self.definitions)
        text = "\n".join([self.header, *declarations, *own])
        self._objects.append(self._pool.submit(native.prepared(text, self.target)))

    def _declaration(self, name: str) -> str:
        if head := self._heads.get(name):
            signature = head.removeprefix("define").removesuffix("{").replace("dso_local", "")
            return f"declare {signature} nonlazybind"
        return self.declarations.get(name) or f"@{name} = external global i8"
