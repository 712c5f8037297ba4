"""Reads a program in the forms that users have it."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from insitu.callouts.callout import names_a_target
from insitu.errors import Error
from insitu.hlo import Module, parse
from insitu.hlo.scanner import STRING
from insitu.sources.stablehlo import from_export, from_stablehlo

_BYTECODE_MAGIC = b"ML\xefR"
_MLIR_TEXT = re.compile(
    r"\ufeff?(?:\s+|//.*)*+"
    r'(?:[#!][\w.]+\s*=|"?(?:builtin\.module|func\.func)\b|module\s*(?:@|attributes\b|\{\s*[^\s=]+\s+[^\s=]))'
)
_FORMS = "HLO text, StableHLO text or bytecode, or a serialised jax.export"
_POSITIONS = re.compile(
    rf"({STRING})|, metadata=\{{(?:{STRING}|[^{{}}\"])*+\}}"
    r"|\n(?:FileNames|FunctionNames|FileLocations|StackFrames)(?:\n\d+ .*)*+(?=\n)"
)


class Source(NamedTuple):
    """A program that is read only if it has to be compiled or explained."""

    identity: str | bytes  # all that its code depends on
    read: Callable[[], Module]


def source_of(source: str | bytes | Path | Source) -> Source:
    if isinstance(source, Source):
        return source
    contents, name = contents_of(source)
    text = contents.decode(errors="surrogateescape") if isinstance(contents, bytes) else contents
    is_hlo = "\0" not in text and not _MLIR_TEXT.match(text)
    identity = _POSITIONS.sub(r"\1", text) if is_hlo and not names_a_target(text) else contents
    return Source(identity, partial(read_module, contents, name))


def contents_of(source: str | bytes | Path, name: str = "<hlo>") -> tuple[str | bytes, str]:
    """Of a program's text or bytes, or of the path of a file. Also gives what errors call it."""
    if isinstance(source, Path):
        try:
            return source.read_bytes(), str(source)
        except OSError as error:
            raise Error(f"cannot read {source}: {error.strerror}") from None
    if not isinstance(source, str | bytes | bytearray):
        raise Error(f"expected {_FORMS}, or a Path, but got {type(source).__name__}")
    return source if isinstance(source, str) else bytes(source), name


def read_module(source: str | bytes | Path, name: str = "<hlo>") -> Module:
    source, name = contents_of(source, name)
    if isinstance(source, bytes):
        return _from_bytes(source, name)
    if _MLIR_TEXT.match(source):
        return from_stablehlo(source.removeprefix("\ufeff").encode(errors="replace"), name)
    if re.fullmatch(r"[^\n{]*\.\w+", source):
        raise Error(f"{source!r} is not a program: to name a file, pass a pathlib.Path")
    return parse(source, name)


def _from_bytes(data: bytes, name: str) -> Module:
    if data.startswith(_BYTECODE_MAGIC):
        return from_stablehlo(data, name)
    if _BYTECODE_MAGIC in data:
        return from_export(data, name)
    try:
        return read_module(data.decode("utf-8-sig"), name)
    except UnicodeDecodeError as error:
        raise Error(f"{name} is not {_FORMS}: byte {error.start} is not UTF-8") from None
