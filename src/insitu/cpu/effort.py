"""Chooses the code that is not worth optimising. LLVM compiles that three times as fast.

Such code also runs several times as slowly, so it may be only a small share of the work around it.
Work is counted in cycles, from the thunks alone: LLVM's level decides which products and sums
are rounded once, and that must not depend on the number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from insitu.analysis.cost import LANES, PRODUCTS_PER_CYCLE, terms_of
from insitu.analysis.loops import trip_count
from insitu.hlo import OPS, Instruction, Kind, kind_of
from insitu.runtime import thunks as t

QUICK_SHARE = 0.005
CALL_ALLOWANCE = 400  # lost in the cost of a call from Python
_FEWEST_LANES, _CALLING = 8, 8
_SEEN_THROUGH = ("broadcast", "reshape", "constant", "iota")


@dataclass
class Effort:
    """The thunks whose own code is left unoptimised, and those whose calls are."""

    quick: set[t.Thunk] = field(default_factory=set)
    quick_calls: set[t.Thunk] = field(default_factory=set)

    @staticmethod
    def of(thunks: Sequence[t.Thunk]) -> Effort:
        effort = Effort()
        effort._share_out(thunks, CALL_ALLOWANCE)
        return effort

    def _share_out(self, thunks: Sequence[t.Thunk], allowance: float) -> float:
        """Among thunks that run equally often. Gives the least work that they do."""
        least = sum(map(self._least_work, thunks))
        spare = allowance + QUICK_SHARE * least - _CALLING * len(thunks)
        if spare >= 0:
            self.quick_calls.update(thunks)
            for work, number in sorted((_most_work(x), n) for n, x in enumerate(thunks)):
                if (spare := spare - work) < 0:
                    break
                self.quick.add(thunks[number])
        return least

    def _least_work(self, thunk: t.Thunk) -> float:
        match thunk:
            case t.WhileThunk():
                step = self._share_out([*thunk.condition, *thunk.body], 0)
                return step * (thunk.trip_count or 0)
            case t.ConditionalThunk():
                return min(self._share_out(branch, 0) for branch in thunk.branches)
            case t.RegionThunk():
                return sum(map(_least_in_registers, thunk.instructions))
            case t.OperationThunk():
                return sum(map(_least_on_arrays, _body_of(thunk.instruction)))
        return 0


def _body_of(inst: Instruction) -> Sequence[Instruction]:
    return inst.called[0].instructions if inst.opcode == "fusion" else [inst]


def _least_on_arrays(inst: Instruction) -> float:
    if kind_of(inst) is Kind.ELEMENTWISE:
        return inst.shape.size / (2 * LANES)
    return inst.shape.size * terms_of(inst) / (PRODUCTS_PER_CYCLE * LANES)


def _least_in_registers(inst: Instruction) -> float:
    if inst.opcode != "loop":
        return 0
    return (trip_count(inst) or 0) * len(inst.called[-1].instructions) / 4


def _most_work(thunk: t.Thunk) -> float:
    if isinstance(thunk, t.RegionThunk):
        return sum(_most_of(inst, _FEWEST_LANES) for inst in thunk.instructions)
    if isinstance(thunk, t.CopyThunk | t.FillThunk):
        return thunk.target.size / (2 * LANES)
    if not isinstance(thunk, t.KernelThunk):
        return math.inf
    body = [x for x in _body_of(thunk.instruction) if kind_of(x) is not Kind.STRUCTURE]
    is_flat = all(kind_of(x) is Kind.ELEMENTWISE or x.opcode in _SEEN_THROUGH for x in body)
    return sum(_most_of(inst, _FEWEST_LANES if is_flat else 1) for inst in body)


def _most_of(inst: Instruction, lanes: int) -> float:
    if kind_of(inst) is Kind.CONTROL:
        return math.inf
    if kind_of(inst) is Kind.STRUCTURE:
        return 0
    read = inst.operands if kind_of(inst) is not Kind.ELEMENTWISE else []
    sizes = (leaf.size for x in (inst, *read) for _, leaf in x.shape.leaves())
    each = OPS[inst.opcode].cycles + sum(len(callee.instructions) for callee in inst.called)
    return 2 * inst.shape.size * terms_of(inst) + each * math.ceil(max(sizes, default=0) / lanes)
