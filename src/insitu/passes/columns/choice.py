"""Which instructions, and which of a loop's state, are better held in planes."""

from __future__ import annotations

import math
from collections.abc import Iterator

from insitu.analysis.cost import terms_of
from insitu.analysis.registers import SMALL_ELEMENTS, code_size, is_small
from insitu.hlo import Computation, Instruction
from insitu.passes.columns.planes import long_rank, plane_rank

MAX_ADDED_SIZE = 800  # of the code, for one group
Ranks = dict[Instruction, int]  # of each one's planes


class Choice:
    """The computation's first `state` parameters are a loop's state."""

    def __init__(self, computation: Computation, state: int) -> None:
        self.computation, self.users = computation, computation.users()
        possible = {
            x: rank for x in computation.instructions if (rank := plane_rank(x)) is not None
        }
        results = dict(enumerate(computation.root.operands[:state]))
        self.carried = {x for n, x in results.items() if self._is_read_in_planes(n, possible)}
        self.ranks: Ranks = {}
        for group in filter(self._pays, self._groups(possible)):
            self.ranks |= group
        self.state = {
            n: rank
            for n, x in results.items()
            if (rank := self.ranks.get(x)) and rank == long_rank(x.shape.dims)
            if _plane_count(x, rank) > 1 and self._is_read_in_planes(n, self.ranks)
        }

    def _is_read_in_planes(self, number: int, ranks: Ranks) -> bool:
        return all(user in ranks for user in self.users[self.computation.parameters[number]])

    def _groups(self, ranks: Ranks) -> Iterator[Ranks]:
        """The instructions that hand planes to one another."""
        left = dict(ranks)
        while left:
            members = [left.popitem()[0]]
            for inst in members:
                near = (*inst.operands, *self.users[inst])
                members += [x for x in near if left.pop(x, None) is not None]
            yield {inst: ranks[inst] for inst in members}

    def _pays(self, group: Ranks) -> bool:
        """Whether it saves more kernels than it takes to put its results together again."""
        saved = added = 0
        for inst, rank in group.items():
            outside = [user for user in self.users[inst] if user not in group]
            is_carried = inst in self.carried and outside == [self.computation.root]
            if is_carried or len(outside) < len(self.users[inst]):
                saved += _cuts_a_kernel(inst, group)
            if outside and not is_carried and not is_small(inst.shape):
                saved -= _plane_count(inst, rank) > 1
            added += _added_size(inst, rank)
        return saved > 0 and added <= MAX_ADDED_SIZE


def _plane_count(inst: Instruction, rank: int | None = None) -> int:
    dims = inst.shape.dims
    return math.prod(dims[(long_rank(dims) or len(dims)) if rank is None else rank :])


def _cuts_a_kernel(inst: Instruction, group: Ranks) -> bool:
    first = inst.operands[0]
    growth = _plane_count(inst, group[inst]) - _plane_count(first)
    if is_small(inst.shape) and is_small(first.shape):
        return False
    if inst.opcode in ("concatenate", "broadcast"):
        return first in group and growth > 0
    return inst.opcode == "dot" or (inst.opcode == "reduce" and growth < 0)


def _added_size(inst: Instruction, rank: int) -> int:
    count, terms = _plane_count(inst, rank), _plane_count(inst.operands[0])
    if inst.opcode == "dot":
        terms = count * terms_of(inst)
    plane = inst.shape.size // count
    vectors = -(-plane // 8) if plane <= SMALL_ELEMENTS else 1
    return (max(count, terms) - 1) * vectors if code_size(inst) else 0
