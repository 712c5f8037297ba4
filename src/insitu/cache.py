"""The compile cache: a folder of files, each a checksum and a pickle, that processes can share.

It is only ever a short cut. An entry that cannot be read is built again, and one that cannot be
written is done without.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any, TypeVar

import llvmlite
import numpy as np

T = TypeVar("T")

MAX_BYTES = 1 << 30
MAX_ENTRIES = 4096
MAX_ENTRY_BYTES = 1 << 27

_SUFFIX = ".insitu"
_OWN_FILE = re.compile(r"[0-9a-f]{64}\w*\.insitu")  # also one that a crash left unfinished
_CHECKSUM_BYTES = 32
_TRIMMED_SHARE = 1 / 64
_untrimmed: dict[Path, float] = {}


def once(make: Callable[[], T]) -> Callable[[], T]:
    """As `functools.cache`, but threads that race all get one result: code may point into it."""
    lock, make_once = threading.RLock(), cache(make)

    @wraps(make)
    def get() -> T:
        with lock:
            return make_once()

    return get


def folder() -> Path | None:
    setting = os.environ.get("INSITU_CACHE")
    if setting:
        return None if setting == "off" else Path(setting)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "insitu")


def cached(key: Sequence[str | bytes], build: Callable[[], T]) -> T:
    """What `build` gives. `key` must hold all that it depends on, other than insitu itself."""
    found: list[T] = look_up(key)
    if found:
        return found[0]
    made = build()
    if path := _path(key):
        data = pickle.dumps(made, pickle.HIGHEST_PROTOCOL)
        if len(data) <= MAX_ENTRY_BYTES:
            with suppress(OSError):
                _write(path, data)
                _trim_now_and_then(path.parent, len(data))
    return made


def look_up(key: Sequence[str | bytes]) -> list[Any]:
    """The entry, or nothing."""
    data = (path := _path(key)) and _read(path)
    return [pickle.loads(data)] if data else []


def _path(key: Sequence[str | bytes]) -> Path | None:
    place = folder()
    return place and place / (digest([_own_digest(), *key]).hex() + _SUFFIX)


def digest(parts: Iterable[str | bytes]) -> bytes:
    hashed = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        hashed.update(b"%d:" % len(data))
        hashed.update(data)
    return hashed.digest()


@cache
def _own_digest() -> bytes:
    """Stands for insitu's version, and also changes when a checkout is edited."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return digest([sys.version, llvmlite.__version__, np.__version__, *sources])


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():  # An entry is code that we run.
                return None
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # The least recently used go first.
    return data if checksum == digest([path.name, data]) else None


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    descriptor, unfinished = tempfile.mkstemp(_SUFFIX, path.stem, path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.writelines([digest([path.name, data]), data])
        os.replace(unfinished, path)
    except BaseException:
        Path(unfinished).unlink(missing_ok=True)
        raise


def _trim_now_and_then(place: Path, added: int) -> None:
    """On a process's first write, and whenever it has added a small share of the limits."""
    share = _untrimmed.get(place, 1) + max(added / MAX_BYTES, 1 / MAX_ENTRIES)
    _untrimmed[place] = share if share < _TRIMMED_SHARE else 0
    if share < _TRIMMED_SHARE:
        return
    with os.scandir(place) as entries:
        files = [(entry.stat(), entry.path) for entry in entries if _OWN_FILE.fullmatch(entry.name)]
    total = 0
    for n, (status, path) in enumerate(sorted(files, key=lambda file: -file[0].st_mtime_ns)):
        total += status.st_size
        if total > MAX_BYTES or n >= MAX_ENTRIES:
            os.unlink(path)
