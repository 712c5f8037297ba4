"""The parts of a report, and their text."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from itertools import accumulate

from insitu.hlo.frames import shortened

WIDTH = 96


def counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"


@dataclass(frozen=True)
class Argument:
    """What a parameter is to the user, if the program comes from a function."""

    name: str
    is_closed_over: bool = False


@dataclass(frozen=True)
class Line:
    """One event in the life of an array."""

    event: str
    source: str | None = None  # file:line of the user's Python
    place: str = ""  # the source, or else the line of HLO
    code: str = ""
    library: str | None = None  # file:line in the package that the user's line calls

    def __str__(self) -> str:
        head = f"  {self.event}" + f" at {shortened(self.place, self.library)}" * bool(self.place)
        return f"{head}\n      {self.code}" if self.code else head


@dataclass(frozen=True)
class Frequency:
    """How often a thunk runs in one call."""

    loops: tuple[str, ...] = ()  # the place of each loop around it, outermost first
    count: int | None = 1
    in_branch: bool = False
    in_fallback: bool = False  # a branch for factors that are not finite, or indices out of range

    def __str__(self) -> str:
        times = "on every iteration"
        if self.count is not None:
            times = "once" if self.count == 1 else f"{self.count:,} times"
        if self.in_branch:
            times = "whenever its branch runs" if self.count is None else f"at most {times}"
        times = "only for unusual inputs" if self.in_fallback else times
        return times + (f", in the loop at {shortened(self.loops[-1])}" if self.loops else "")


@dataclass(frozen=True)
class Finding:
    """Work on a whole array that the user may be able to remove."""

    bytes: int
    shape: str
    frequency: Frequency
    reason: str
    advice: str
    source: str | None

    @property
    def in_loop(self) -> bool:
        return bool(self.frequency.loops)

    @property
    def headline(self) -> str:
        raise NotImplementedError

    @property
    def lines(self) -> list[Line]:
        raise NotImplementedError

    def __str__(self) -> str:
        def paragraph(text: str) -> str:
            return textwrap.fill(text, WIDTH, initial_indent="  ", subsequent_indent="  ")

        lines = [paragraph(f"Why: {self.reason}."), *map(str, self.lines)]
        return "\n".join([self.headline, *lines, paragraph(f"To avoid it: {self.advice}.")])


@dataclass(frozen=True)
class Copy(Finding):
    """A copy of a whole array."""

    made: Line
    overwritten: Line
    read: Line  # what still needs the old value

    @property
    def headline(self) -> str:
        return f"Copy of {self.shape} ({self.bytes:,} bytes), {self.frequency}"

    @property
    def lines(self) -> list[Line]:
        return [self.made, self.overwritten, self.read]


@dataclass(frozen=True)
class Work(Finding):
    """Work in one step of a loop that is the size of an array which the loop carries."""

    updated: Line  # where a slice of it is, or else the loop
    visited: Line

    @property
    def headline(self) -> str:
        return f"Pass over {self.shape} ({self.bytes:,} bytes), {self.frequency}"

    @property
    def lines(self) -> list[Line]:
        return [self.visited, self.updated]


@dataclass(frozen=True)
class Block:
    """A buffer in the arena."""

    contents: str  # the shape of its first array, or else what it is for
    place: str  # where that array is made
    offset: int
    size: int
    alive: range  # in thunks

    def __str__(self) -> str:
        return self.contents + f" at {shortened(self.place)}" * bool(self.place)


@dataclass(frozen=True)
class Step:
    """A thunk, and its edges in the execution graph of its sequence."""

    kind: str
    label: str
    source: str | None
    after: list[int]
    bodies: dict[str, list[Step]]


@dataclass(frozen=True)
class Layout:
    name: str
    arena_bytes: int
    blocks: list[Block]
    steps: list[Step]

    @property
    def peak(self) -> list[Block]:
        """The blocks that are alive when the arena is fullest, the largest first."""
        changes = [(x.alive.start, x.size) for x in self.blocks]
        changes = sorted([*changes, *((x.alive.stop, -x.size) for x in self.blocks)])
        loads = list(accumulate(change for _, change in changes))
        time = changes[loads.index(max(loads))][0] if loads else 0
        return sorted((x for x in self.blocks if time in x.alive), key=lambda x: -x.size)
