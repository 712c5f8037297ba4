"""What a kernel has that a CPU function has not: threads, barriers, shuffles and shared memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from insitu.codegen.addresses import Addresses
from insitu.codegen.function import Function
from insitu.codegen.index import Affine
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER, Value, integer_like
from insitu.cuda.commands import Handle
from insitu.hlo.ops import FUNCTION_CYCLES
from insitu.hlo.shape import PRED, S32, S64, U32, U64, DType

WARP = 32
MAX_SHARED_BYTES = 99 * 1024  # what every GPU since compute capability 8.0 gives a block
EXCHANGE_SLOTS = 4
WORD_BYTES = 16  # the widest load or store


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def power_of_two_below(count: int) -> int:
    """The greatest that is not above `count`, and at least 1."""
    return 1 << max(count.bit_length() - 1, 0)


def power_of_two_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


class KernelFunction(Function):
    """The code of each thread, in `blocks` blocks of `block` threads."""

    def __init__(self, unit: Unit, blocks: int, block: int) -> None:
        super().__init__(unit)
        self.blocks, self.block = blocks, block
        self.attributes += f' convergent "nvvm.maxntid"="{block}" "nvvm.minctasm"="1"'
        self.shared_bytes = 0
        self.thread = self._special_register("tid.x", block)
        self.rank = self._special_register("ctaid.x", blocks) * block + self.thread
        self._sections: list[str] = []
        self._private: set[str] = set()
        self._lockstep_lane: Affine | None = None
        self._last_access = "", ""  # its kind, and the label of its block
        self._exchanges: dict[int, int] = {}

    def _special_register(self, name: str, limit: int) -> Affine:
        if limit == 1:
            return Affine()
        value = self.call_pure(f"llvm.nvvm.read.ptx.sreg.{name}", U32, 1)
        return Affine.of(value.resize(S64), limit - 1)

    def warp(self) -> Affine:
        """The number of this warp. A shuffle shows ptxas that a branch on it splits no warp."""
        if self.block <= WARP:
            return Affine()
        number = self.shuffle(self.thread.value(self, U32) / WARP, "idx", 0)
        return Affine.of(number.resize(S64), self.block // WARP - 1)

    def parameter(self, dtype: DType, is_read_only: bool = False) -> Value:
        """Add a parameter. Loads through a read-only pointer may be moved past any store."""
        ref = f"%p{len(self.parameters)}"
        promise = "noalias readonly " * is_read_only
        self.parameters.append(Value(self, promise + ref, dtype, 1, self.scopes[0]))
        return Value(self, ref, dtype, 1, self.scopes[0])

    def call_pure(self, name: str, dtype: DType, lanes: int, *arguments: Value) -> Value:
        if name.startswith(self.target.math_prefix):
            self.cycles += self.scopes[-1].runs * FUNCTION_CYCLES
        return super().call_pure(name, dtype, lanes, *arguments)

    def shared(self, size: int) -> Value:
        """Memory that the threads of a block have in common, for the whole kernel."""
        start, self.shared_bytes = self.shared_bytes, self.shared_bytes + round_up(size, WORD_BYTES)
        return self._shared_base().offset(start)

    def exchange(self, slot: int) -> Value:
        """Shared memory with 8 bytes for each thread, which one task after another may use."""
        assert slot < EXCHANGE_SLOTS
        if slot not in self._exchanges:
            self._exchanges[slot] = self.shared_bytes
            self.shared(8 * self.block)
        return self._shared_base().offset(self._exchanges[slot])

    def _shared_base(self) -> Value:
        declaration = f"@shared = external addrspace(3) global [0 x i8], align {WORD_BYTES}"
        self.unit.declarations["shared"] = declaration
        generic = "addrspacecast (ptr addrspace(3) @shared to ptr)"
        return Value(self, generic, POINTER, 1, self.scopes[0])

    def barrier(self) -> None:
        """Every thread of the block must come here. Each then sees what the others wrote."""
        if self.block > WARP:
            self.call("llvm.nvvm.barrier.cta.sync.aligned.all", self.constant(S32, 0))
        elif self.block > 1:
            self.warp_barrier()

    def warp_barrier(self) -> None:
        self.call("llvm.nvvm.bar.warp.sync", self.constant(S32, -1))

    def shuffle(self, value: Value, mode: str, lane: Value | int, is_pure: bool = False) -> Value:
        """The value in another lane of the warp: `lane` itself ("idx"), or ours xor it ("bfly").

        The whole warp must come here. Only if it never diverges may the shuffle be pure.
        """
        source = self.constant(S32, 0).like(lane)

        def word(bits: Value) -> Value:
            name, last = f"llvm.nvvm.shfl.sync.{mode}.i32", self.constant(S32, WARP - 1)
            arguments = self.constant(S32, -1), bits.resize(U32), source, last
            if is_pure:
                return self.call_pure(name, U32, 1, *arguments)
            return self.call_for(U32, name, *arguments)

        if value.dtype is PRED:
            return word(value).differs(0)
        bits = value.bitcast(integer_like(value.dtype, signed=False))
        moved = word(bits).resize(bits.dtype)
        if bits.dtype is U64:
            moved |= word(bits >> 32).resize(U64) << 32
        return moved.bitcast(value.dtype)

    @contextmanager
    def in_lockstep(self, lane: Affine) -> Iterator[None]:
        """Let a warp run code written for one thread: every lane loads, and the first stores."""
        self._lockstep_lane = lane
        yield
        self._lockstep_lane = None

    def allocate(self, size: int) -> Value:
        pointer = super().allocate(size)
        self._private.add(pointer.ref)
        return pointer

    def pure(self, text: str, dtype: DType, lanes: int, *operands: Value) -> Value:
        value = super().pure(text, dtype, lanes, *operands)
        if dtype is POINTER and operands and self.is_private(operands[0]):
            self._private.add(value.ref)
        return value

    def is_private(self, pointer: Value) -> bool:
        """Whether it points into the thread's own stack."""
        return pointer.ref in self._private

    def load(self, pointer: Value, dtype: DType, lanes: int = 1, fixed: bool = False) -> Value:
        if self._lockstep_lane and not fixed and not self.is_private(pointer):
            self._keep_in_step("load")
        return super().load(pointer, dtype, lanes, fixed)

    def store(self, pointer: Value, value: Value) -> None:
        if self._lockstep_lane and not self.is_private(pointer):
            self.store_from_lanes(pointer, value, 1)
        else:
            super().store(pointer, value)

    def store_from_lanes(self, pointer: Value, value: Value, count: int) -> None:
        """In lockstep, the first `count` lanes store, each through its own pointer."""
        assert self._lockstep_lane
        kind = "store" if count == 1 else f"store {pointer.ref}"
        self._keep_in_step(kind)
        self.when(self._lockstep_lane.within(self, count), partial(super().store, pointer, value))
        self._last_access = kind, self.scopes[-1].label

    def _keep_in_step(self, kind: str) -> None:
        """No lane may get ahead between accesses of different kinds. A warp's barrier is cheap."""
        if self._last_access != (kind, self.scopes[-1].label):
            self._last_access = kind, self.scopes[-1].label
            self.warp_barrier()

    @contextmanager
    def section(self) -> Iterator[None]:
        """Code that shares no loads with what surrounds it, and that a thread may leave early."""
        scope = self._open(is_branch=True, runs=1)
        start = scope.label
        self._sections.append(f"{start}.end")
        yield
        self.scopes.pop()
        end = self._sections.pop()
        self.scopes[-1].lines += [f"br label %{start}", f"{start}:", *scope.lines]
        self.do(f"br label %{end}")
        self._continue_at(end)

    def leave_unless(self, test: Value) -> None:
        """Go to the end of the section, which must be the innermost scope."""
        rest = f"b{next(self._numbers)}"
        self.do(f"br {test}, label %{rest}, label %{self._sections[-1]}")
        self._continue_at(rest)


@dataclass(frozen=True)
class Team:
    """The threads that do one task: a whole grid, or some warps of a single block."""

    f: KernelFunction
    addresses: Addresses
    handle: Callable[[Handle], Value]  # the driver's number for it
    rank: Affine
    size: int
    in_shares: bool = False  # whether each block of a grid takes one unbroken run of the numbers

    @property
    def has_whole_blocks(self) -> bool:
        """Whether it may use barriers."""
        return self.size % self.f.block == 0

    def each(self, count: int, body: Callable[[Affine], None]) -> None:
        """Share out the numbers below `count`, neighbours to neighbouring threads."""
        f, rounds = self.f, -(-count // self.size)
        if self.in_shares:
            assert count % f.blocks == 0
            first = self.rank.divide(f, f.block)[0] * (count // f.blocks)
            block = replace(self, rank=f.thread, size=f.block, in_shares=False)
            return block.each(count // f.blocks, lambda number: body(first + number))
        if not count:
            return
        with f.loop(0, rounds) as loop:
            number = Affine.of(loop.index, rounds - 1) * self.size + self.rank
            if count % self.size == 0:
                body(number)
            else:
                f.when(number.within(f, count), lambda: body(Affine.of(number.value(f), count - 1)))
