"""Finds the work in a loop body that need not wait for the step before it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from itertools import chain

from insitu.analysis.combiners import is_rounded
from insitu.analysis.cost import terms_of
from insitu.analysis.loops import progressions, state_size, step_of
from insitu.analysis.registers import code_size, is_small, runs_in_registers
from insitu.hlo import OPS, Instruction, Kind, Shape, kind_of
from insitu.hlo.ir import reachable
from insitu.hlo.ops import has_effect
from insitu.hlo.shape import F32, F64
from insitu.passes.blocks.batching import can_batch
from insitu.passes.blocks.outputs import writes_next_row
from insitu.passes.blocks.totals import summed_operands

MIN_SAVING = 8  # in cycles for each step, beyond storing and loading the values
MAX_STEP_BYTES = 16 * 1024  # of an array that is kept for every step of a block
MAX_SEED_ELEMENTS = 4


@dataclass
class Phase:
    """Some elements of the state, which one inner loop carries through a block's steps."""

    state: list[int]
    work: set[Instruction]  # what that loop computes
    imports: set[Instruction] = field(default_factory=set)  # made for the whole block before it
    exports: set[Instruction] = field(default_factory=set)  # which it keeps for every step


@dataclass
class _Batchable:
    """What can be computed for a whole block from the `given` values, and roughly what it saves."""

    given: set[Instruction]
    savings: dict[Instruction, float]

    def __contains__(self, inst: object) -> bool:
        return inst in self.savings


class Phases:
    """A loop's work in three phases, any of which may be empty, then sums and outputs by the block.

    The *seeds*, such as a random key or a time, depend on nothing else. The *sinks*, such as
    outputs, are read by nothing else. The rest is the *recurrence*.
    """

    def __init__(self, loop: Instruction, trips: int, vector_bytes: int, reorders: bool) -> None:
        self.reorders = reorders  # whether a block may sum its terms before the total has them
        self.body, self.vector_bytes = loop.attrs["body"], vector_bytes
        count, self.positions = state_size(loop), progressions(loop, trips)
        self.parameters, self.following = self.body.parameters[:count], self.body.root.operands
        self.effects = set(filter(has_effect, self.body.instructions))
        self.counters = [n for n in range(count) if step_of(loop, n) is not None]
        self.reads = self._state_read_by_each()
        self.fixed = {x for x, mask in self.reads.items() if not mask and x.opcode != "tuple"}
        carried = [n for n in range(count) if n not in self.counters]
        sinks = self._sinks(carried)
        seeds = self._seeds([n for n in carried if n not in sinks])
        self._divide(carried, seeds, sinks)
        useful = list(filter(self._feeds_a_batch, seeds))
        if useful != seeds:
            self._divide(carried, useful, sinks)

    @property
    def is_worthwhile(self) -> bool:
        """Not if nothing is batched, or if an inner loop dwarfs what is."""
        if self._folds_twice():
            return False
        nested = sum(code_size(x) for x in self.recurrence.work if x.opcode == "loop")
        return bool(self.sums or sum(map(self._saving, self.batched)) > nested)

    def _folds_twice(self) -> bool:
        """A block adds the terms of a sum in another order than a step does."""
        inner = [phase.work for phase in (self.seeds, self.recurrence, self.sinks)]
        places = Counter(chain(*inner, self.batched - self.recurrence.exports))
        return any(
            count > 1 and kind_of(x) is Kind.REDUCTION and is_rounded(x) and x not in self.fixed
            for x, count in places.items()
        )

    def _state_read_by_each(self) -> dict[Instruction, int]:
        """A bit for each element of the state, and one after those for effects."""
        reads = {parameter: 1 << n for n, parameter in enumerate(self.parameters)}
        for inst in self.body.instructions:
            mask = reads.get(inst, 0) | (inst in self.effects) << len(self.parameters)
            for operand in inst.operands:
                mask |= reads[operand]
            reads[inst] = mask
        return reads

    def _sinks(self, carried: list[int]) -> list[int]:
        by_others = 0
        for n in carried:
            by_others |= self.reads[self.following[n]] & ~(1 << n)
        for effect in self.effects:
            by_others |= self.reads[effect]
        return [n for n in carried if not by_others >> n & 1]

    def _seeds(self, recurrent: list[int]) -> list[int]:
        seeds, counters = [], sum(1 << n for n in self.counters)
        ahead = self._batchable({self.parameters[n] for n in self.counters})
        for n in recurrent:
            is_alone = not self.reads[self.following[n]] & ~counters & ~(1 << n)
            if is_alone and 0 < self.parameters[n].shape.size <= MAX_SEED_ELEMENTS:
                alone = self._phase([n], [], ahead)
                seeds += (
                    [n] if not alone.imports and all(map(runs_in_registers, alone.work)) else []
                )
        return seeds if len(seeds) < len(recurrent) else []

    def _feeds_a_batch(self, seed: int) -> bool:
        return any(self.reads[x] >> seed & 1 for x in self.recurrence.imports if x.operands)

    def _divide(self, carried: list[int], seeds: list[int], sinks: list[int]) -> None:
        known = {self.parameters[n] for n in (*self.counters, *seeds)}
        ahead = self._batchable(known)
        core = [self.following[n] for n in carried if n not in seeds and n not in sinks]
        late = sinks
        while True:
            held = self._held(late, [*core, *(self.following[n] for n in sinks if n not in late)])
            behind = self._batchable(known | {x for x in held if x not in ahead and self._fits(x)})
            self.sums = {n: term for n in late if (term := self._summed_term(n, behind))}
            paying = [n for n in late if n in self.sums or self._pays(n, ahead, behind)]
            if paying == late:
                break
            late = paying
        self.seeds = self._phase(seeds, [], _Batchable(set(), {}))
        self.outputs = [n for n in late if self._is_output(n, behind)]
        serial = [n for n in late if n not in self.sums and n not in self.outputs]
        self.sinks = self._phase(serial, [], behind)
        last = [x for term in self.sums.values() for x in summed_operands(term) or ()]
        for n in self.outputs:
            _, row, *starts = self.following[n].operands
            last += [row, *(start for start in starts if start in self.fixed)]
        stored = behind.given - known
        exports = reachable([*self.sinks.imports, *last], stored) & stored
        main = [n for n in carried if n not in seeds and n not in late]
        self.recurrence = self._phase(main, [*self.effects, *exports], ahead)
        self.recurrence.exports = exports
        wanted = [*self.recurrence.imports, *self.sinks.imports, *last]
        needed = reachable(wanted, known | exports)
        self.batched, self.needed_before_steps = needed - self.fixed, needed & self.fixed
        self.seeds.exports = {self.parameters[n] for n in seeds} & self.batched

    def _held(self, late: list[int], roots: list[Instruction]) -> set[Instruction]:
        """What the recurrence's loop computes, if these sinks come after it."""
        own = sum(1 << n for n in late)
        serial = [
            inst
            for inst in self.body.instructions
            if not self.reads[inst] & own and inst is not self.body.root and not self._batches(inst)
        ]
        return reachable([*roots, *serial]) - self.fixed

    def _fits(self, inst: Instruction) -> bool:
        return not inst.shape.is_tuple and 0 < inst.shape.bytes <= MAX_STEP_BYTES

    def _batches(self, inst: Instruction) -> bool:
        varying = (x for x in inst.operands if x not in self.fixed)
        return can_batch(inst, self.fixed.__contains__) and all(map(self._fits, varying))

    def _batchable(self, known: set[Instruction]) -> _Batchable:
        savings = dict.fromkeys(known, 0.0)
        for inst in self.body.instructions:
            if inst in known or inst in self.fixed or not self._fits(inst):
                continue
            given = [savings.get(x) for x in inst.operands if x not in self.fixed]
            if None not in given and self._batches(inst):
                savings[inst] = min(self._saving(inst) + sum(filter(None, given)), 1e6)
        return _Batchable(known, savings)

    def _vectors(self, shape: Shape) -> float:
        return shape.size * max(shape.dtype.bytes, 4) / self.vector_bytes

    def _saving(self, inst: Instruction) -> float:
        vectors = self._vectors(inst.shape)
        if inst.opcode == "dot":
            depth = terms_of(inst)
            rows = min(x.shape.size // depth for x in inst.operands)
            shares_weights = not self.fixed.isdisjoint(inst.operands)
            return depth * max(vectors, 1) / rows if shares_weights or vectors < 1 else 0
        if kind_of(inst) is Kind.ELEMENTWISE:
            return OPS[inst.opcode].cycles * max(1 - vectors, 0)
        return 0

    def _phase(self, state: list[int], roots: list[Instruction], batchable: _Batchable) -> Phase:
        loaded = batchable.given - {self.parameters[n] for n in self.counters}
        for inst, saving in batchable.savings.items():
            is_larger = inst.opcode in ("broadcast", "pad")
            if not is_larger and saving >= MIN_SAVING + 2 * self._vectors(inst.shape):
                loaded.add(inst)
        work = reachable([*(self.following[n] for n in state), *roots], loaded)
        return Phase(state, work - loaded, work & loaded)

    def _pays(self, sink: int, ahead: _Batchable, behind: _Batchable) -> bool:
        """Whether a sink can follow the recurrence, and enough is batched if it does."""
        phase, given = self._phase([sink], [], behind), behind.given
        others = (x for x in phase.work - self.fixed if not self.reads[x] >> sink & 1)
        if not all(x in behind for x in others) or not phase.work.isdisjoint(self.effects):
            return False
        batched = reachable(phase.imports, given) - self.fixed - ahead.savings.keys()
        traffic = sum(2 * max(self._vectors(x.shape), 1) for x in batched & given | phase.imports)
        return sum(map(self._saving, batched - given)) >= MIN_SAVING + traffic

    def _is_output(self, sink: int, behind: Container[Instruction]) -> bool:
        update = self.following[sink]
        if not writes_next_row(update, self.fixed.__contains__, self.positions):
            return False
        return update.operands[0] is self.parameters[sink] and update.operands[1] in behind

    def _summed_term(self, sink: int, behind: Container[Instruction]) -> Instruction | None:
        following, parameter = self.following[sink], self.parameters[sink]
        if following.opcode != "add" or parameter not in following.operands:
            return None
        dtype = following.shape.dtype
        if dtype.is_float and not (self.reorders and dtype in (F32, F64)):
            return None
        term = following.operands[following.operands[0] is parameter]
        factors = summed_operands(term) if not is_small(term.shape) else None
        return term if factors and all(x in behind for x in factors) else None
