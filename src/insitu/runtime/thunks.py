"""The steps of a running program. A back end records them into its command buffer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from insitu.hlo import Computation, Instruction
from insitu.hlo.ops import has_effect
from insitu.hlo.shape import Array
from insitu.memory.buffers import Buffer, Pool, Rotation

EFFECTS = "effects"  # the resource that keeps side effects in the program's order
COMMUNICATOR = "communicator"  # every rank must use it in the same order


class BufferUse(NamedTuple):
    buffer: Buffer
    writes: bool


def buffer_uses(reads: Iterable[Buffer] = (), writes: Iterable[Buffer] = ()) -> list[BufferUse]:
    """A pooled buffer may be in any of its pool's homes, and is found through the cells."""
    found = []
    for buffers, is_write in ((reads, False), (writes, True)):
        for buffer in buffers:
            homes = buffer.pool.buffers if buffer.pool else [buffer]
            found += [BufferUse(home, is_write) for home in homes]
            found += [BufferUse(buffer.pool.cells, False)] if buffer.pool else []
    return list(dict.fromkeys(found))


def _pool_uses(pools: Iterable[Pool | None]) -> list[BufferUse]:
    return [
        use for pool in pools if pool for use in buffer_uses(writes=[*pool.buffers, pool.cells])
    ]


def _rotation_uses(rotation: Rotation) -> list[BufferUse]:
    return _pool_uses(dict.fromkeys(target.pool for target, _ in rotation.moves))


class Thunk:
    def buffer_uses(self) -> list[BufferUse]:
        """All the memory that the thunk, or one inside it, may read or write."""
        return [*self.own_uses(), *(use for inner in self.inner() for use in inner.buffer_uses())]

    def resource_uses(self) -> set[str]:
        """What else it needs to itself, for order that memory does not show."""
        return {resource for inner in self.inner() for resource in inner.resource_uses()}

    def own_uses(self) -> list[BufferUse]:
        raise NotImplementedError

    @property
    def sequences(self) -> Sequence[list[Thunk]]:
        return ()

    def inner(self) -> Iterator[Thunk]:
        return (thunk for sequence in self.sequences for thunk in sequence)


def walk(thunks: Iterable[Thunk]) -> Iterator[Thunk]:
    """Each thunk, followed by those inside it."""
    for thunk in thunks:
        yield thunk
        yield from walk(thunk.inner())


@dataclass(eq=False)
class OperationThunk(Thunk):
    """One instruction, with a buffer for each operand and each result.

    A result that takes over an operand already holds that operand's contents.
    """

    instruction: Instruction
    operands: list[Buffer]
    results: list[Buffer]
    scratch: Buffer | None = None

    def own_uses(self) -> list[BufferUse]:
        return buffer_uses(self.operands, [*self.results, *filter(None, [self.scratch])])

    def resource_uses(self) -> set[str]:
        return {EFFECTS} if has_effect(self.instruction) else set()


class KernelThunk(OperationThunk):
    """A fusion of kind kLoop or kUpdate."""


class DotThunk(OperationThunk):
    """A fusion of kind kOutput: a dot or a convolution, and what it absorbed."""


class RoutineThunk(OperationThunk):
    """An operation on whole arrays, such as a sort, an FFT or a custom call.

    A fusion of kind kCustom is one that reads or writes slices of larger arrays.
    """


class CollectiveThunk(OperationThunk):
    """An operation among devices. If a `StartThunk` has begun it, this is its done."""

    def resource_uses(self) -> set[str]:
        return {EFFECTS, COMMUNICATOR}


@dataclass(eq=False)
class StartThunk(Thunk):
    """From here to the done, the collective's buffers belong to the library."""

    done: CollectiveThunk

    @property
    def instruction(self) -> Instruction:
        return self.done.instruction

    def own_uses(self) -> list[BufferUse]:
        return self.done.own_uses()

    def resource_uses(self) -> set[str]:
        return self.done.resource_uses()


@dataclass(eq=False)
class RegionThunk(Thunk):
    """Instructions that run in registers, as one kernel. It stores its outputs last."""

    instructions: list[Instruction] = field(default_factory=list)
    inputs: dict[Instruction, Buffer] = field(default_factory=dict)  # small, and made elsewhere
    outputs: list[tuple[Instruction, Buffer]] = field(default_factory=list)  # small
    arrays: dict[Instruction, Buffer] = field(default_factory=dict)  # large, read in slices
    updated: list[Buffer] = field(default_factory=list)  # large, written in slices
    rotations: dict[Computation, Rotation] = field(default_factory=dict)

    def own_uses(self) -> list[BufferUse]:
        reads = [*self.inputs.values(), *self.arrays.values()]
        uses = buffer_uses(reads, [*self.updated, *(buffer for _, buffer in self.outputs)])
        return uses + [use for r in self.rotations.values() for use in _rotation_uses(r)]

    def resource_uses(self) -> set[str]:
        return {EFFECTS} if any(map(has_effect, self.instructions)) else set()


@dataclass(eq=False)
class CopyThunk(Thunk):
    instruction: Instruction
    source: Buffer
    target: Buffer

    def own_uses(self) -> list[BufferUse]:
        return buffer_uses([self.source], [self.target])


@dataclass(eq=False)
class FillThunk(Thunk):
    instruction: Instruction
    element: Array
    target: Buffer

    def own_uses(self) -> list[BufferUse]:
        return buffer_uses(writes=[self.target])


@dataclass(eq=False)
class Sharing:
    """Threads take a loop's steps. Each has its own count, and its own copy of some buffers."""

    copies: int
    own: list[Buffer]  # as they lie in the first copy
    block: Buffer = field(
        default_factory=lambda: Buffer(0, "tiles")
    )  # Each copy starts with a count.


@dataclass(eq=False)
class WhileThunk(Thunk):
    """`condition` leaves a predicate in `predicate`. The body runs while that is true."""

    instruction: Instruction
    condition: list[Thunk]
    predicate: Buffer
    body: list[Thunk]
    state: list[Buffer]
    trip_count: int | None  # if set, the condition need not run
    sharing: Sharing | None = None

    def own_uses(self) -> list[BufferUse]:
        return buffer_uses(
            [self.predicate, *self.state], [self.sharing.block] if self.sharing else []
        )

    @property
    def sequences(self) -> Sequence[list[Thunk]]:
        return self.condition, self.body


@dataclass(eq=False)
class ConditionalThunk(Thunk):
    """A true predicate picks branch 0. An index out of range picks the last branch."""

    instruction: Instruction
    selector: Buffer
    branches: list[list[Thunk]]

    def own_uses(self) -> list[BufferUse]:
        return buffer_uses([self.selector])

    @property
    def sequences(self) -> Sequence[list[Thunk]]:
        return self.branches


@dataclass(eq=False)
class BindThunk(Thunk):
    """Points each cell of a pool at its member's home."""

    pool: Pool

    def own_uses(self) -> list[BufferUse]:
        return _pool_uses([self.pool])


@dataclass(eq=False)
class RotateThunk(Thunk):
    rotation: Rotation

    def own_uses(self) -> list[BufferUse]:
        return _rotation_uses(self.rotation)


@dataclass(eq=False)
class SettleThunk(Thunk):
    """Brings home the contents of the results in a pool, if rotation left them elsewhere."""

    pool: Pool

    def own_uses(self) -> list[BufferUse]:
        return _pool_uses([self.pool])
