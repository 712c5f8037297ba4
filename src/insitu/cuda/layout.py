"""Where each buffer is: in which of a call's allocations, and how far in."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from insitu.hlo.shape import Array
from insitu.memory.buffers import Buffer, Space
from insitu.runtime.program import Program

LIBRARY_ALIGNMENT = 256
SPARE_BYTES = 32 << 20  # of scratch memory, so that reusing it does not make commands wait


def _padded(size: int) -> int:
    return size + -size % LIBRARY_ALIGNMENT


class Place(NamedTuple):
    allocation: int
    offset: int


class Places(NamedTuple):
    """Those of one call."""

    operands: list[Place]
    results: list[Place]
    workspace: Place | None

    @property
    def every(self) -> list[Place]:
        return [*self.operands, *self.results, *filter(None, [self.workspace])]


class Layout:
    """A call's allocations are its arguments, its results, the arena and the constants."""

    def __init__(self, program: Program) -> None:
        self._first_result = len(program.assignment.arguments)
        self._arena = self._first_result + len(program.assignment.results)
        self.arena_bytes = program.arena.size
        self._first_stand_in = self._next_stand_in = _padded(self.arena_bytes)
        self._constants: dict[Buffer, int] = {}
        self._constant_bytes = 0
        self._results = set(program.assignment.results)

    def place(self, buffer: Buffer) -> Place:
        if buffer.space is Space.CONSTANT:
            if buffer not in self._constants:
                self._constants[buffer] = self.reserve(buffer.size).offset
            return Place(self._arena + 1, self._constants[buffer])
        if buffer.space is Space.ARENA:
            return Place(self._arena, buffer.offset)
        return Place(
            buffer.number + self._first_result * (buffer.space is Space.RESULT), buffer.offset
        )

    def reserve(self, size: int) -> Place:
        """Memory among the constants, which starts as zeros and lasts from call to call."""
        start = self._constant_bytes
        self._constant_bytes += _padded(size)
        return Place(self._arena + 1, start)

    def is_temporary(self, buffer: Buffer) -> bool:
        return buffer.is_writable and buffer not in self._results

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        (first, x), (second, y) = self.place(a), self.place(b)
        return first == second and x < y + b.size and y < x + a.size

    def stand_ins(self, sizes: list[int]) -> list[Buffer]:
        """Memory after the planned arena, for the length of one thunk."""
        if self._next_stand_in + sum(sizes) > self._first_stand_in + SPARE_BYTES:
            self._next_stand_in = self._first_stand_in
        found = []
        for size in sizes:
            found.append(Buffer(size, "stand-in", offset=self._next_stand_in))
            self.arena_bytes = max(self.arena_bytes, self._next_stand_in + size)
            self._next_stand_in += _padded(size)
        return found

    def constants(self) -> Array:
        """The contents of the last allocation."""
        image = np.zeros(self._constant_bytes, np.uint8)
        for buffer, offset in self._constants.items():
            assert buffer.literal is not None
            image[offset : offset + buffer.size] = np.frombuffer(buffer.literal.tobytes(), np.uint8)
        return image
