"""Pieces of memory, and the rotation of pointers among them."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from insitu.hlo.shape import Array

POINTER_BYTES = 8


class Space(enum.Enum):
    ARGUMENT = enum.auto()
    RESULT = enum.auto()  # a donated argument's memory is its result's
    CONSTANT = enum.auto()
    ARENA = enum.auto()


@dataclass(eq=False)
class Buffer:
    """Memory that holds one array at a time."""

    size: int
    name: str
    space: Space = Space.ARENA
    number: int = 0  # which argument or result
    offset: int = 0  # in the arena, or in the result that lends it room until it is written
    literal: Array | None = field(default=None, repr=False)
    pool: Pool | None = field(default=None, repr=False)

    @property
    def is_writable(self) -> bool:
        return self.space in (Space.ARENA, Space.RESULT)

    @property
    def ends(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Where a writable buffer starts and stops, as an allocation and an offset in it."""
        allocation = self.number if self.space is Space.RESULT else -1
        return (allocation, self.offset), (allocation, self.offset + self.size)


@dataclass(eq=False)
class Pool:
    """Buffers of one size that trade memory while the program runs.

    `cells` holds a pointer for each member, to where its contents are now. Each starts at the
    member's own memory, its *home*, and they are always a permutation of the homes.
    """

    buffers: list[Buffer]
    cells: Buffer

    def cell_offset(self, member: Buffer) -> int:
        return POINTER_BYTES * self.buffers.index(member)


@dataclass(frozen=True)
class Rotation:
    """Gives each target the contents of its source, all at once, by trading pointers."""

    moves: tuple[tuple[Buffer, Buffer], ...]  # (target, source)

    @property
    def permutation(self) -> list[tuple[Buffer, Buffer]]:
        """The moves, and those that hand each target's old memory to a source that is left bare."""
        sources = dict(self.moves)
        targets = {source: target for target, source in self.moves}
        closing = []
        for bare in (source for source in targets if source not in sources):
            end = bare
            while end in targets:
                end = targets[end]
            closing.append((bare, end))
        return [*self.moves, *closing]

    def join_pools(self) -> None:
        for pair in self.moves:
            groups = (buffer.pool.buffers if buffer.pool else [buffer] for buffer in pair)
            members = list(dict.fromkeys(member for group in groups for member in group))
            pool = Pool(members, Buffer(POINTER_BYTES * len(members), "pointers"))
            for member in members:
                member.pool = pool
