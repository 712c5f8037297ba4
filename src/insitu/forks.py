"""Notes a fork that leaves XLA without its threads. It may come before the front end is loaded."""

import os
from collections.abc import Callable

from insitu.jax_internals import has_started_xla

_waiting: list[Callable[[], None]] = []
_is_xla_lost = False


def once_xla_is_lost(action: Callable[[], None]) -> None:
    """Act in each child of a process that has started XLA, and at once if this is such a child."""
    if _is_xla_lost:
        action()
    else:
        _waiting.append(action)


def _enter_child() -> None:
    global _is_xla_lost
    _is_xla_lost = has_started_xla()
    while _is_xla_lost and _waiting:
        _waiting.pop()()


os.register_at_fork(after_in_child=_enter_child)
