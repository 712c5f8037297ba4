"""Compiles a program's functions on other threads while Python writes the later ones.

A function is named after its text. One that a second program needs, such as a product's microkernel
at a new shape, becomes an object file of its own, which then serves all later programs.
"""

from __future__ import annotations

import hashlib
import re
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

from insitu.codegen.target import Target
from insitu.codegen.unit import Unit
from insitu.cpu import native

MIN_PART_LINES = 300  # Each part costs LLVM as much as some 20 lines before it starts.
KEPT_FUNCTIONS, MAX_KEPT_LINES = 1024, 2000
LONG_STRETCH, STRETCH = 500, 100
_LABEL = "\ncall void @llvm.codeview.annotation(metadata !{})"
_SYMBOL = re.compile(r"@([\w.]+)")


@dataclass
class _Kept:
    was_seen: bool = False
    code: bytes | None = None


@lru_cache(KEPT_FUNCTIONS)
def _kept(target: Target, digest: str) -> _Kept:
    return _Kept()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _with_short_stretches(text: str) -> str:
    """LLVM's schedulers take quadratic time in a stretch of straight code. A label ends one."""
    lines, run = text.split("\n"), 0
    for number, line in enumerate(lines):
        run = 0 if line.endswith(":") else run + 1
        if run > LONG_STRETCH and run % STRETCH == 0 and line.startswith(("%v", "store")):
            lines[number] += _LABEL * (" = phi " not in line)
    return "\n".join(lines)


class PartedUnit(Unit):
    """A unit that becomes several object files.

    They may be loaded far apart, so each reaches the others through its table of addresses.
    """

    def __init__(self, target: Target, pool: ThreadPoolExecutor) -> None:
        super().__init__(target)
        self._pool, self._compiling = pool, list[tuple[Future[bytes], _Kept]]()
        self._objects: list[bytes] = []
        self._heads: dict[str, str] = {}  # the first lines of the functions
        self._waiting: dict[bool, list[str]] = {True: [], False: []}  # by whether they are quick
        self._lines = {True: 0, False: 0}

    def name_for(self, letter: str, text: str) -> str:
        return letter + _digest(text) + "q" * (self.is_quick and letter == "f")

    def add(self, name: str, text: str, is_helper: bool = False) -> None:
        text = text.replace(" internal ", " dso_local ", 1)
        is_quick = self.is_quick and not is_helper
        if text.startswith("define"):
            self._heads[name] = text.partition("\n")[0]
            if not is_quick and text.count("\n") <= MAX_KEPT_LINES and self._reuse(text):
                return
        self._waiting[is_quick].append(text)
        self._lines[is_quick] += text.count("\n")
        if self._lines[is_quick] >= MIN_PART_LINES * (3 if is_quick else 1):
            self._send(self._waiting[is_quick], is_quick, _Kept())
            self._waiting[is_quick], self._lines[is_quick] = [], 0

    def objects(self) -> list[bytes]:
        if self._waiting[False]:
            self._send(self._waiting[False], False, _Kept())
        if quick := self._waiting[True]:
            self._objects.append(native.prepared(self._text(quick), self.target, True)())
        for future, kept in self._compiling:
            kept.code = future.result()
            self._objects.append(kept.code)
        return self._objects

    def _reuse(self, text: str) -> bool:
        kept = _kept(self.target, _digest(text))
        if kept.code:
            self._objects.append(kept.code)
        elif kept.was_seen:
            self._send([text], False, kept)
        else:
            kept.was_seen = True
            return False
        return True

    def _send(self, own: list[str], is_quick: bool, kept: _Kept) -> None:
        emit = native.prepared(self._text(own), self.target, is_quick)
        self._compiling.append((self._pool.submit(emit), kept))

    def _text(self, own: list[str]) -> str:
        defined = {_SYMBOL.findall(text[:200])[0] for text in own}
        used = dict.fromkeys(_SYMBOL.findall(body := "\n".join(own)))
        declarations = (self._declaration(name) for name in used if name not in defined)
        return "\n".join([self.header, *declarations, _with_short_stretches(body)])

    def _declaration(self, name: str) -> str:
        if head := self._heads.get(name):
            signature = head.removeprefix("define").removesuffix("{").replace("dso_local", "")
            return f"declare {signature} nonlazybind"
        return self.declarations.get(name) or f"@{name} = external global i8"
