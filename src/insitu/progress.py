"""Shows on a terminal that a long compile is getting somewhere."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

QUIET_SECONDS = 2.0
REFRESH_SECONDS = 0.25

_CLEAR_LINE = "\r\x1b[K"


class Status:
    def __init__(self) -> None:
        self._start, self._stages, self._doing = time.monotonic(), 0, "reading a program"

    def finish(self, stage: str, name: str) -> None:
        self._stages += 1
        self._doing = f"compiling {name[:24]}, after pass {self._stages} ({stage})"

    def __str__(self) -> str:
        return f"insitu: {time.monotonic() - self._start:.0f} s, {self._doing}"


@contextmanager
def progress() -> Iterator[Status]:
    """Keeps the status on the terminal's last line, and clears it at the end."""
    status, done, stream = Status(), threading.Event(), sys.stderr

    def show() -> None:
        if done.wait(QUIET_SECONDS):
            return
        while not done.wait(REFRESH_SECONDS):
            print(f"{_CLEAR_LINE}{status}", end="", file=stream, flush=True)
        print(_CLEAR_LINE, end="", file=stream, flush=True)

    if not (stream and stream.isatty()):
        yield status
        return
    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield status
    finally:
        done.set()
        thread.join()
