"""`insitu.enabled`: all that JAX would compile with XLA runs on insitu."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import _GeneratorContextManager, contextmanager
from dataclasses import dataclass, field
from textwrap import shorten

from insitu.frontend import lowering, seam
from insitu.frontend.failures import raise_if_stopped
from insitu.frontend.programs import Compiled

QUOTED_FUNCTIONS, QUOTED_COLUMNS = 3, 160

_open_modes: list[str] = []
_lock = threading.Lock()


@dataclass(eq=False)
class Run:
    """What has been compiled, in any thread, while a block was open."""

    compiled: int = 0
    left_to_xla: list[tuple[str, str]] = field(default_factory=list)  # names and reasons

    def _count(self, _: Compiled) -> None:
        with _lock:
            self.compiled += 1

    def _leave(self, name: str, reason: str) -> None:
        self.left_to_xla.append((name, reason))


def enabled() -> _GeneratorContextManager[Run]:
    """Run on insitu what JAX would compile with XLA, in every thread, until the block ends."""
    return enabled_as("on")


@contextmanager
def enabled_as(mode: str) -> Iterator[Run]:
    """Blocks in different threads may end in any order. The oldest has its way."""
    seam.install()
    run = Run()
    with _lock:
        _open_modes.append(mode)
        lowering.IS_ENABLED.set_global(_open_modes[0])
        lowering.LISTENERS.append(run._count)
        seam.LISTENERS.append(run._leave)
    try:
        yield run
    except Exception as error:
        raise_if_stopped(error)
        raise
    finally:
        with _lock:
            _open_modes.remove(mode)
            lowering.IS_ENABLED.set_global(next(iter(_open_modes), ""))
            lowering.LISTENERS.remove(run._count)
            seam.LISTENERS.remove(run._leave)
            is_last = not _open_modes
        if is_last and run.left_to_xla:
            print(_closing_line(run), file=sys.stderr)


def _closing_line(run: Run) -> str:
    left = run.left_to_xla
    cases = list(dict.fromkeys(f"{name} ({shorten(why, QUOTED_COLUMNS)})" for name, why in left))
    shown = cases[:QUOTED_FUNCTIONS] + ["and others"] * (len(cases) > QUOTED_FUNCTIONS)
    total = len(left) + run.compiled
    return f"insitu: {len(left)} of {total} functions stayed on XLA: {'; '.join(shown)}"
