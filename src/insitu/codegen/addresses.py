"""Finding a buffer's contents, which rotation may have moved."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from insitu.codegen.function import Function
from insitu.codegen.values import POINTER, Value
from insitu.memory.buffers import Buffer, Pool, Rotation


@dataclass(frozen=True)
class Addresses:
    f: Function
    home: Callable[[Buffer], Value]  # a buffer's own memory, which only the target can find

    def cell(self, member: Buffer) -> Value:
        assert member.pool
        return self.home(member.pool.cells).offset(member.pool.cell_offset(member))

    def of(self, buffer: Buffer) -> Value:
        return self.f.load(self.cell(buffer), POINTER) if buffer.pool else self.home(buffer)

    def bind(self, pool: Pool) -> None:
        for member in pool.buffers:
            self.f.store(self.cell(member), self.home(member))

    def rotate(self, rotation: Rotation) -> None:
        pointers = [(target, self.of(source)) for target, source in rotation.permutation]
        for target, pointer in pointers:
            self.f.store(self.cell(target), pointer)
