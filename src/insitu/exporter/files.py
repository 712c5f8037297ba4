"""Writes an export's files, whole or not at all."""

from __future__ import annotations

import tempfile
from pathlib import Path

from insitu.errors import Error
from insitu.exporter.header import FIRST_WORDS


def check_replaceable(header: Path) -> None:
    """A C project may well have a header of its own by that name."""
    try:
        is_ours = header.read_bytes().startswith(FIRST_WORDS.encode())
    except FileNotFoundError:
        return
    except OSError as error:
        raise Error(f"cannot write {header}: {error.strerror}") from None
    if not is_ours:
        raise Error(f"insitu did not write {header}, and will not replace it")


def write_together(files: dict[Path, bytes]) -> None:
    """They share a folder. None is moved into place until all have been written."""
    path = next(iter(files))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".insitu", dir=path.parent) as unfinished:
            for path, data in files.items():
                Path(unfinished, path.name).write_bytes(data)
            for path in files:
                Path(unfinished, path.name).replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
