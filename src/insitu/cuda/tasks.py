"""Tasks: thunks as work for a team of threads. Here are those that move whole buffers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from insitu.codegen.index import Affine
from insitu.codegen.values import Value, llvm_type
from insitu.cuda.commands import Handle
from insitu.cuda.threads import WORD_BYTES, Team
from insitu.hlo import DType
from insitu.hlo.shape import DTYPES
from insitu.memory.buffers import Buffer, Space
from insitu.runtime import thunks as t
from insitu.runtime.summaries import Named

BLOCK = 256  # threads, in a kernel with many blocks
LOAD_LATENCY = 64  # what waiting for memory costs a thread, in cycles


@dataclass(eq=False)
class Task(Named):
    """Work that any team can do, whatever its size. It does not wait for another task."""

    uses: list[t.BufferUse]
    emit: Callable[[Team], None]
    threads: int = 1  # how many it can keep busy
    cost: float = 1  # in instructions, for each of those
    needs_barriers: bool = False  # to go at full speed
    has_loop: bool = False  # of the program's
    is_register_hungry: bool = False
    row_threads: int = 0  # for a reduction along rows, how many share each row
    origin: t.Thunk | None = None  # the thunk, if the task is all of it, in plain order
    resources: set[str] = field(default_factory=set)

    def own_uses(self) -> list[t.BufferUse]:
        return self.uses

    def resource_uses(self) -> set[str]:
        return self.resources

    @property
    def work(self) -> float:
        return self.threads * (self.cost + LOAD_LATENCY)


@dataclass(frozen=True)
class Words:
    """Buffers of one size, cut into the widest pieces that their alignment allows."""

    count: int
    bytes: int

    @staticmethod
    def of(*buffers: Buffer) -> Words:
        homes = [home for b in buffers for home in (b.pool.buffers if b.pool else [b])]
        width = math.gcd(WORD_BYTES, buffers[0].size, *(home.offset for home in homes))
        return Words(buffers[0].size // width, width)

    @property
    def dtype(self) -> DType:
        return DTYPES[f"u{8 * min(self.bytes, 8)}"]

    @property
    def lanes(self) -> int:
        return self.bytes // self.dtype.bytes

    def _place(self, pointer: Value, number: Affine) -> str:
        return f"{pointer.offset((number * self.bytes).value(pointer.f))}, align {self.bytes}"

    def load(self, pointer: Value, number: Affine) -> Value:
        text = f"load {llvm_type(self.dtype, self.lanes)}, {self._place(pointer, number)}"
        return pointer.f.emit(text, self.dtype, self.lanes)

    def store(self, pointer: Value, number: Affine, word: Value) -> None:
        pointer.f.do(f"store {word.spread(self.lanes)}, {self._place(pointer, number)}")

    def move(self, team: Team, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        """All at once, so a target may be another move's source."""

        def one(number: Affine) -> None:
            words = [self.load(source, number) for source in sources]
            for target, word in zip(targets, words, strict=True):
                self.store(target, number, word)

        team.each(self.count, one)


def _copy_task(thunk: t.CopyThunk) -> Task:
    words = Words.of(thunk.target, thunk.source)

    def emit(team: Team) -> None:
        words.move(team, [team.addresses.of(thunk.target)], [team.addresses.of(thunk.source)])

    return Task(f"copy {thunk.instruction.name}", thunk.own_uses(), emit, words.count, origin=thunk)


def _fill_task(thunk: t.FillThunk) -> Task:
    words = Words.of(thunk.target)
    pattern = np.frombuffer(thunk.element.tobytes() * 8, words.dtype.numpy)[0]

    def emit(team: Team) -> None:
        target, word = team.addresses.of(thunk.target), team.f.constant(words.dtype, int(pattern))
        team.each(words.count, lambda number: words.store(target, number, word))

    return Task(f"fill {thunk.instruction.name}", thunk.own_uses(), emit, words.count, origin=thunk)


def serial_task(name: str, uses: list[t.BufferUse], emit: Callable[[Team], None]) -> Task:
    """A task for one thread."""
    return Task(name, uses, lambda team: team.each(1, lambda _: emit(team)))


def handle_task(handle: Handle, buffer: Buffer, read: Callable[[Value], Value]) -> Task:
    """Steers a conditional node by the u32 that `read` makes of the buffer's address."""

    def emit(team: Team) -> None:
        chosen = read(team.addresses.of(buffer))
        team.f.call("cudaGraphSetConditional", team.handle(handle), chosen)

    task = serial_task(f"set {handle.name}", t.buffer_uses([buffer]), emit)
    task.resources = {handle.name}
    return task


def _bind_task(thunk: t.BindThunk) -> Task:
    return serial_task("bind", thunk.own_uses(), lambda team: team.addresses.bind(thunk.pool))


def _rotate_task(thunk: t.RotateThunk) -> Task:
    return serial_task(
        "rotate", thunk.own_uses(), lambda team: team.addresses.rotate(thunk.rotation)
    )


def _settle_task(thunk: t.SettleThunk) -> Task:
    """Nothing uses the pool afterwards, so only the results move, and the cells go stale."""
    results = [member for member in thunk.pool.buffers if member.space is Space.RESULT]
    words = Words.of(*results)

    def emit(team: Team) -> None:
        homes, places = [*map(team.addresses.home, results)], [*map(team.addresses.of, results)]
        any_away = reduce(Value.__or__, map(Value.differs, homes, places))
        team.f.when(any_away, lambda: words.move(team, homes, places))

    return Task("settle", thunk.own_uses(), emit, words.count, len(results))


_MAKERS: dict[type[t.Thunk], Callable[[Any], Task]] = {
    t.CopyThunk: _copy_task,
    t.FillThunk: _fill_task,
    t.BindThunk: _bind_task,
    t.RotateThunk: _rotate_task,
    t.SettleThunk: _settle_task,
}


def task_for(thunk: t.Thunk) -> Task:
    return _MAKERS[type(thunk)](thunk)
