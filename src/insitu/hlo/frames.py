"""Finds the user's line, and the library's, in an instruction's metadata."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

from insitu.hlo.ir import Lines
from insitu.hlo.scanner import STRING, Scanner, token

_TABLE = token(r"(FileNames|FunctionNames|FileLocations|StackFrames)\b(?!\s*[{(])")
_ROW = token(rf"(\d+) ({STRING}|\{{[^{{}}]*\}})")
_FIELD = re.compile(rf"\b(\w++)=({STRING}|\d+)")
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\](.+)")
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|x[0-9a-fA-F]{2}|.)")


class Frames:
    """The tables of stack frames with which a module may open."""

    def __init__(self, scanner: Scanner) -> None:
        self._tables: dict[str, dict[str, str]] = {}
        while table := scanner.accept(_TABLE):
            rows = self._tables.setdefault(table[1], {})
            while row := scanner.accept(_ROW):
                rows[row[1]] = row[2]
        self._lines_of = cache(self._lines)

    def lines(self, metadata: str) -> Lines:
        """The file:line that it states, or those of the frame that it names."""
        fields = dict(_FIELD.findall(metadata))
        if "source_file" in fields:
            place = _file_line(fields["source_file"], fields.get("source_line", "0"))
            return Lines(None, place) if in_package(place) else Lines(place)
        return self._lines_of(_number(fields.get("stack_frame_id", "")))

    def _lines(self, frame: int) -> Lines:
        innermost = place = self._place(str(frame))
        while place and in_package(place):
            parent = _number(self._fields("StackFrames", str(frame)).get("parent_frame_id", ""))
            frame = parent - 1 if parent <= frame else 0  # XLA prints one too many.
            place = self._place(str(frame))
        return Lines(place, None if place is innermost else innermost)

    def _place(self, frame: str) -> str | None:
        location = self._fields("StackFrames", frame).get("file_location_id", "")
        place = self._fields("FileLocations", location)
        file = self._tables.get("FileNames", {}).get(place.get("file_name_id", ""))
        return _file_line(file, place.get("line", "0")) if file else None

    def _fields(self, table: str, key: str) -> dict[str, str]:
        return dict(_FIELD.findall(self._tables.get(table, {}).get(key, "")))


def in_package(place: str) -> str | None:
    """The place from its package's name on, if it is in an installed one."""
    found = _INSTALLED.fullmatch(place)
    return found[1] if found else None


def shortened(place: str, library: str | None = None) -> str:
    """A file:line from its package or the working directory on, and the library's that it calls."""
    path = Path(own := in_package(place) or place)
    text = str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else own
    return f"{text}, in {shortened(library)}" if library and library != place else text


def _number(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def _file_line(quoted: str, line: str) -> str:
    """XLA writes the bytes of a name with C escapes."""

    def unescape(match: re.Match[bytes]) -> bytes:
        code = match[1]
        if len(code) == 1:
            return {b"n": b"\n", b"r": b"\r", b"t": b"\t"}.get(code, code)
        return bytes([int(code[1:], 16) if code.startswith(b"x") else int(code, 8)])

    name = _ESCAPE.sub(unescape, quoted[1:-1].encode(errors="replace"))
    return f"{name.decode(errors='replace')}:{line}"
