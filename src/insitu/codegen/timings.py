"""The table in which a profiled program notes its times."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from insitu.codegen.values import Value
from insitu.hlo.shape import S64, Array

if TYPE_CHECKING:
    from insitu.runtime.thunks import Thunk

MAX_EVENTS = 100_000  # The totals go on after these.

_EVENT_WORDS, _TOTAL_WORDS = 3, 2
_FIRST_TOTAL = 1 + _EVENT_WORDS * MAX_EVENTS


@dataclass(eq=False)
class Timings:
    """A count of events, the first events, and a total for each thunk. Times are in nanoseconds."""

    thunks: list[Thunk] = field(default_factory=list)

    @cached_property
    def words(self) -> Array:
        return np.zeros(_FIRST_TOTAL + _TOTAL_WORDS * len(self.thunks), np.int64)

    @property
    def events(self) -> Array:
        """Rows of a thunk's number, its start and its duration."""
        return self.words[1:_FIRST_TOTAL].reshape(-1, _EVENT_WORDS)[: self.words[0]]

    @property
    def totals(self) -> Array:
        """For each thunk, how often it ran and for how long."""
        return self.words[_FIRST_TOTAL:].reshape(-1, _TOTAL_WORDS)


def add_time(words: Value, number: Value, start: Value, end: Value) -> None:
    """Emit the code that notes one run of a thunk."""
    f = words.f
    duration, count = end - start, f.load(words, S64)
    for n, amount in enumerate([f.index(1), duration]):
        total = words.offset(number * _TOTAL_WORDS + (_FIRST_TOTAL + n), S64)
        f.store(total, f.load(total, S64) + amount)

    def add_event() -> None:
        for n, value in enumerate([number, start, duration]):
            f.store(words.offset(count * _EVENT_WORDS + (1 + n), S64), value)
        f.store(words, count + 1)

    f.when(count < MAX_EVENTS, add_event)
