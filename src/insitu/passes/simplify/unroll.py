"""Unrolls short loops, such as the rounds of a random-number generator."""

from __future__ import annotations

from insitu.analysis.loops import Counter, bounding_counters, integer_value, state_size
from insitu.analysis.registers import is_small
from insitu.hlo import Computation, Instruction, Kind, kind_of
from insitu.hlo.builder import build
from insitu.hlo.ops import has_effect
from insitu.passes.rewrite import Rewriter, Rules

MAX_TRIPS = 8
MAX_UNROLLED_INSTRUCTIONS = 600
MAX_UNROLLED_IN_ALL = 4000  # with movement and reducers, which nested loops would multiply too


def unroll_short_loop(b: Rewriter, inst: Instruction) -> Instruction | None:
    """Its first step may be optional, as in a Runge-Kutta method that can reuse a stage."""
    body, found = inst.attrs["body"], _deciding_counter(b, inst)
    if not found or any(map(has_effect, inst.attrs["condition"].instructions)):
        return None
    counter, fewest, most = found
    if most > 1 and not _is_short(body, most):
        return None
    state, invariants = inst.operands[: state_size(inst)], inst.operands[state_size(inst) :]
    if fewest < most:
        start = state[counter.index]
        low, high = b.ranges.of(start)
        if (high - low, counter.step) != (1, 1):
            return None
        state[counter.index] = b.full(start.shape, low)
        is_taken, count = b.compare("EQ", start, state[counter.index]), len(state)
        shapes = [x.shape for x in inst.operands]
        skip = build(shapes, lambda inner, xs: inner.op("tuple", *xs[:count]), "skip", inst.origin)
        first = b.op("case", is_taken, *state, *invariants, branch_computations=(body, skip))
        state = b.elements(first)
        state[counter.index] = b.full(start.shape, high)
    for _ in range(fewest):
        state = b.rebuild(body, state + invariants).operands
    return b.op("tuple", *state)


def _deciding_counter(b: Rewriter, loop: Instruction) -> tuple[Counter, int, int] | None:
    """The counter that always ends the loop, and its fewest and most trips."""
    spans = []
    for counter in bounding_counters(loop):
        limit = integer_value(counter.limit) if counter else None
        if counter is None or limit is None:
            return None
        low, high = b.ranges.of(loop.operands[counter.index])
        spans.append((counter, counter.trips(high, limit), counter.trips(low, limit)))
    first, *others = sorted(spans, key=lambda span: (span[2], span[1]))
    return first if all(fewest >= first[2] for _, fewest, _ in others) else None


def _is_short(body: Computation, trips: int) -> bool:
    work = [step for step in body.instructions if kind_of(step) is not Kind.STRUCTURE]
    size = sum(kind_of(step) is not Kind.MOVEMENT for step in work)
    is_small_enough = trips <= MAX_TRIPS and trips * size <= MAX_UNROLLED_INSTRUCTIONS
    in_all = len(work) + sum(len(each.instructions) for step in work for each in step.called)
    is_small_enough &= trips * in_all <= MAX_UNROLLED_IN_ALL
    return is_small_enough and all(map(_fuses_when_unrolled, work))


def _fuses_when_unrolled(inst: Instruction) -> bool:
    kind = kind_of(inst)
    if kind in (Kind.UPDATE, Kind.REDUCTION):
        return all(is_small(operand.shape) for operand in inst.operands)
    return kind not in (Kind.CONTROL, Kind.WHOLE)


RULES: Rules = {"loop": [unroll_short_loop]}
