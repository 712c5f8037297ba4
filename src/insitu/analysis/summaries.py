"""Finds where an array can differ from a known one.

A *summary* gives an array's element at any index as an expression, its *base*, but for a few
places. Those are where its own `exceptions` hold, or those of the operands that matter to it. The
rules go by the kind of an operation, and where none applies an array is its own base.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from insitu.analysis.combiners import identity_of, overwrites
from insitu.analysis.elements import Operation, constant, element_of, is_zero, rounded, value_of
from insitu.analysis.ranges import wrapped_index
from insitu.analysis.registers import is_large
from insitu.analysis.subsets import FRACTION, rare_form
from insitu.hlo import OPS, Instruction, Kind, kind_of
from insitu.hlo.algebra import (
    UNBOUNDED,
    Bounds,
    Expr,
    Index,
    any_index,
    both,
    either,
    flattened,
    holds,
    inside,
    is_indexed,
    is_predicate,
    linear,
    load,
    maximum,
    number,
    select,
    substituted,
    unflattened,
    variable,
)
from insitu.hlo.index_rules import Read
from insitu.hlo.ir import in_order
from insitu.hlo.shape import F32, F64, PRED, Dims

MAX_BASE_SIZE = 600  # A larger base is not going to become a plain array again.
MAX_USUAL_VALUES = 8
MAX_INDEX_PARTS = 4  # of a concatenation. More are a table of indices, and not a vector of them.
MAX_DEPTH = 48  # of operands that have no summary yet
MAX_ARITHMETIC_CONSTANT = 2**22


@dataclass(frozen=True)
class Summary:
    base: Expr
    exceptions: tuple[Expr, ...] = ()
    reads: Sequence[Read] = ()
    factor: Instruction | None = None  # that must not make a NaN of the zeros that it scales
    modest: tuple[Instruction, ...] = ()  # integers that must be far from wrapping around


class Visit(NamedTuple):
    """An element that another comes from, if a condition holds."""

    array: Instruction
    at: Index
    when: Expr


def at(x: Expr, dims: Dims, index: Index) -> Expr:
    """An expression for any element of an array, at one index."""
    if index is any_index(dims) or not x.variables:
        return x
    pairs = zip(any_index(dims), index, strict=True)
    return substituted(x, {old: new for old, new in pairs if old != new and old.variables})


def has_index_rule(inst: Instruction) -> bool:
    """One from which its elements can be computed, and not just traced."""
    if inst.shape.is_tuple or not OPS[inst.opcode].reads or not inst.shape.size:
        return False
    if kind_of(inst) in (Kind.REDUCTION, Kind.WHOLE):
        return inst.opcode in ("reduce", "dot")
    return inst.opcode != "bitcast-convert" or inst.shape.dims == inst.operands[0].shape.dims


def whole_array(base: Expr, dims: Dims) -> Instruction | None:
    """The array that a base is, with each element in its place."""
    if base.build is not load or base.args[1] != flattened(any_index(dims), dims):
        return None
    array: Instruction = base.args[0]
    return array if array.shape.size == np.prod(dims) else None


class Summaries:
    """Of one computation. Those that are `exact` have no exceptions."""

    def __init__(self, ranges: Mapping[Instruction, Bounds], is_exact: bool = False) -> None:
        self.ranges, self.is_exact, self.depth = ranges, is_exact, 0
        self.known: dict[Instruction, Summary] = {}
        self.numbers: dict[Instruction, int] = {}
        self.entered: dict[Instruction, Instruction] = {}  # what results of controls are taken for
        self.exact = self if is_exact else Summaries(ranges, True)

    def of(self, inst: Instruction) -> Summary:
        if not self.is_exact and not is_large(inst.shape):
            return self.exact.of(inst)
        if inst not in self.known and not self.is_exact:
            for x in in_order([inst], self._unknown_operands)[:-1]:
                self.of(x)
        if inst not in self.known:
            self.depth += 1
            found = self._derive(inst) if self.depth <= MAX_DEPTH else None
            self.depth -= 1
            is_of_use = found and found.base.size <= MAX_BASE_SIZE
            self.known[inst] = found if found and is_of_use else Summary(self.own(inst))
            self.numbers[inst] = len(self.known)
        return self.known[inst]

    def operands(self, inst: Instruction) -> Sequence[Instruction]:
        return [self.entered[inst]] if inst in self.entered else inst.operands

    def _unknown_operands(self, inst: Instruction) -> list[Instruction]:
        operands = self.operands(inst) if inst in self.entered or has_index_rule(inst) else ()
        return [x for x in operands if x not in self.known and is_large(x.shape)]

    def number(self, inst: Instruction) -> int:
        """Greater than those of its large operands."""
        return self.numbers[inst]

    def element(self, inst: Instruction, index: Index) -> Expr:
        return at(self.of(inst).base, inst.shape.dims, index)

    def own(self, inst: Instruction, index: Index | None = None) -> Expr:
        dims, dtype = inst.shape.dims, inst.shape.dtype
        bounds = dtype.limits if dtype.is_integer or dtype is PRED else UNBOUNDED
        place = flattened(any_index(dims) if index is None else index, dims)
        return load(inst, place, self.ranges.get(inst, bounds))

    def reads(self, inst: Instruction, index: Index) -> list[Read]:
        rule = OPS[inst.opcode].reads
        assert rule
        return rule(inst, index, self.exact.element)

    def _derive(self, inst: Instruction) -> Summary | None:
        index = any_index(inst.shape.dims)
        if inst in self.entered:
            source = self.entered[inst]
            at = unflattened(flattened(index, inst.shape.dims), source.shape.dims)
            return Summary(self.element(source, at), (), [Read(0, at)])
        if inst.opcode == "iota" and inst.shape.dtype.is_integer:
            count = index[inst.attrs["iota_dimension"]]
            return Summary(count) if count.high <= inst.shape.dtype.limits[1] else None
        if inst.opcode == "iota" and inst.shape.dtype in (F32, F64) and not self.is_exact:
            return Summary(rounded(index[inst.attrs["iota_dimension"]], inst.shape.dtype))
        if inst.opcode == "constant":
            base = constant(inst.literal) if inst.shape.size == 1 else _progression(inst, index)
            return Summary(base) if base else None
        if not has_index_rule(inst) or not self._is_worth_following(inst):
            return None
        reads, exceptions, modest = self.reads(inst, index), list[Expr](), list[Instruction]()

        def is_exception(test: Expr) -> bool:
            found = None if self.is_exact else rare_form(test, index)
            exceptions.extend(found[:1] if found else ())
            modest.extend(found[1] if found else ())
            return found is not None

        if kind_of(inst) not in (Kind.ELEMENTWISE, Kind.REDUCTION):
            if (joined := self._rejoined(inst, reads)) is not None:
                return joined
            reads = _taken(inst, reads, None if self.is_exact else exceptions)
        given = [self.element(inst.operands[read.operand], read.at) for read in reads]
        base = _combined(inst, reads, given, self)
        factor = None if base or self.is_exact else _scaling_zeros(inst, given)
        if factor:
            base = constant(np.zeros((), inst.shape.dtype.numpy))
        if not base:
            return None
        index_from_end = wrapped_index(inst) if base.build is select else None
        if index_from_end and not is_indexed(base):  # The program has computed it already.
            return Summary(load(inst, flattened(index, inst.shape.dims), (base.low, base.high)))
        if not self.is_exact and len(reads) > 1 and is_indexed(base):
            base = next((x for x, differs in _usual_values(base) if is_exception(differs)), base)
        base = _as_whole_array(base, inst.shape.dims)
        return Summary(base, tuple(exceptions), reads, factor, tuple(modest))

    def _rejoined(self, inst: Instruction, reads: list[Read]) -> Summary | None:
        """Pieces of one array that are put together again are no exceptions, however small."""
        parts = [inst.operands[read.operand] for read in reads]
        if self.is_exact or sum(is_large(x.shape) for x in parts) < 2:
            return None
        bases = [self.of(x).base for x in parts]
        counts = Counter(x for base in bases for x in base.arrays if is_large(x.shape))
        shared = [x for x, count in counts.items() if count > 1]
        kept, exceptions = [], []
        for read, base in zip(reads, bases, strict=True) if shared else ():
            if shared[0] in base.arrays and not read.over:
                kept.append(read)
            elif _is_few(inst, read):
                exceptions.append(read.when)
            else:
                return None
        given = [self.element(inst.operands[read.operand], read.at) for read in kept]
        whole = _combined(inst, kept, given, self)
        whole = whole and _as_whole_array(whole, inst.shape.dims)
        return Summary(whole, tuple(exceptions), kept) if whole and whole.build is load else None

    def _is_worth_following(self, inst: Instruction) -> bool:
        """Only integers say where something is, and only large arrays are updated in place."""
        is_whole = inst.shape.dtype.is_integer or inst.shape.dtype is PRED
        if not self.is_exact:  # A fold says something only of terms that are one number.
            is_fold = kind_of(inst) is Kind.REDUCTION
            terms = inst.operands[: 1 + (inst.opcode == "dot")]
            return not is_fold or any(value_of(self.of(x).base) is not None for x in terms)
        if kind_of(inst) is Kind.MOVEMENT:
            return len(inst.operands) == 1 or (is_whole and len(inst.operands) <= MAX_INDEX_PARTS)
        is_whole |= inst.opcode == "convert" and inst.operands[0].shape.dtype.is_integer
        return is_whole and kind_of(inst) is Kind.ELEMENTWISE and Operation.of(inst).is_arithmetic

    def mattering(self, inst: Instruction) -> list[Read]:
        """The reads of large operands without which the base would be another."""
        summary = self.of(inst)
        if inst in self.entered:
            return list(summary.reads)
        reads = [read for read in summary.reads if is_large(inst.operands[read.operand].shape)]
        if kind_of(inst) is not Kind.ELEMENTWISE or len(reads) < 2 or summary.factor:
            return [read for read in reads if inst.operands[read.operand] is not summary.factor]
        given = [self.of(x).base for x in inst.operands]
        base = _combined(inst, summary.reads, given, self)
        for read in list(reads):
            trial = [*given]
            trial[read.operand] = load(
                inst, number(read.operand), self.own(inst.operands[read.operand]).args[2]
            )
            if _combined(inst, summary.reads, trial, self) == base:
                given = trial
                reads.remove(read)
        return reads

    def visits(self, top: Instruction, stop: Instruction | None) -> Iterator[Visit]:
        """Each array that matters to an element of one, down to one that is taken as given."""
        seen = dict.fromkeys(pending := [Visit(top, any_index(top.shape.dims), number(1))])
        for visit in pending:
            yield visit
            inst, dims = visit.array, visit.array.shape.dims
            for read in self.mattering(inst):
                here = tuple(at(x, dims, visit.at) for x in read.at)
                when = both(visit.when, at(read.when, dims, visit.at))
                found = Visit(self.operands(inst)[read.operand], here, when)
                if found.array is not stop and when.number != 0 and found not in seen:
                    seen[found] = None
                    pending.append(found)

    def exceptions(self, visit: Visit) -> list[Expr]:
        dims, tests = visit.array.shape.dims, self.of(visit.array).exceptions
        return [both(visit.when, inside(visit.at, dims), at(x, dims, visit.at)) for x in tests]


def _progression(inst: Instruction, index: Index) -> Expr | None:
    """Of a constant whose integers are evenly spaced along each axis."""
    values = inst.literal
    if not inst.shape.dtype.is_integer or not 0 < values.size <= MAX_ARITHMETIC_CONSTANT:
        return None
    first, terms = int(values.flat[0]), dict[Expr, int]()
    for axis, x in enumerate(index):
        steps = np.diff(values.astype(np.float64), axis=axis)
        if steps.size and ((steps != steps.flat[0]).any() or abs(values).max() > 2**52):
            return None
        terms |= {x: int(steps.flat[0])} if steps.size and steps.flat[0] else {}
    return linear(first, terms)


def _usual_values(base: Expr) -> Iterator[tuple[Expr, Expr]]:
    """What an element might nearly always be, each with a test that holds where it is not."""

    def leaves(x: Expr) -> list[Expr]:
        return (
            [*leaves(x.args[1]), *leaves(x.args[2])]
            if x.build is select and is_indexed(x.args[0])
            else [x]
        )

    def differs(x: Expr, usual: Expr) -> Expr:
        if x.build is select and is_indexed(x.args[0]):
            return select(x.args[0], differs(x.args[1], usual), differs(x.args[2], usual))
        return number(int(x != usual))

    if is_predicate(base):
        yield from ((number(0), base), (number(1), ~base))
    elif base.build is select:
        yield from (
            (x, differs(base, x)) for x in list(dict.fromkeys(leaves(base)))[:MAX_USUAL_VALUES]
        )
    elif base.low <= 0 <= base.high and any(
        x.build is maximum or is_predicate(x) for x in base.terms
    ):
        yield number(0), either(holds(base - 1), holds(-1 - base))


def _is_few(inst: Instruction, read: Read) -> bool:
    """Whether a read of a move gives only a few of its elements."""
    size = inst.operands[read.operand].shape.size
    return read.when.number is None and FRACTION * size <= inst.shape.size


def _taken(inst: Instruction, reads: list[Read], exceptions: list[Expr] | None) -> list[Read]:
    """Those of a move that give more than a few elements. The others become exceptions."""
    reads = [read for read in reads if read.when.number != 0]
    reads = reads[: next((n for n, x in enumerate(reads) if x.when.number == 1), len(reads)) + 1]
    if exceptions is None or len(reads) == 1:
        return reads
    rest = inst.shape.size - inst.operands[0].shape.size
    if inst.opcode == "pad" and FRACTION * abs(rest) <= inst.shape.size:
        if not any(p.interior for p in inst.attrs["padding"]):
            exceptions.append(~reads[0].when)
            return reads[:1]
    exceptions += (read.when for read in reads if _is_few(inst, read))
    return [read for read in reads if not _is_few(inst, read)]


def _combined(
    inst: Instruction, reads: Sequence[Read], given: list[Expr], summaries: Summaries
) -> Expr | None:
    """An element, from those that it reads."""
    if kind_of(inst) is Kind.ELEMENTWISE:
        return element_of(inst, given, summaries.exact.element)
    if inst.opcode == "dot":
        is_absorbed = any(map(is_zero, given)) and not inst.shape.dtype.is_float
        return number(0) if is_absorbed else None
    if inst.opcode == "reduce":
        neutral, start = identity_of(inst.called[0]), summaries.element(inst.operands[1], ())
        if neutral is None or given[0] != constant(np.array(neutral, inst.shape.dtype.numpy)):
            return None
        return start
    if not reads or any(read.over for read in reads):
        return None
    if inst.opcode == "scatter" and reads[0].operand and not overwrites(inst.called[0]):
        return None
    pieces = list(zip(reads, given, strict=True))[-2::-1]
    return reduce(lambda rest, piece: _chosen(piece[0].when, piece[1], rest), pieces, given[-1])


def _scaling_zeros(inst: Instruction, given: list[Expr]) -> Instruction | None:
    """The other factor of a product with zeros, if it has few elements to be tested."""
    sides = {"multiply": (0, 1), "dot": (0, 1), "divide": (0,)}.get(inst.opcode, ())
    for side in sides if inst.shape.dtype.is_float else ():
        factor = inst.operands[1 - side]
        source = factor.operands[0] if factor.opcode == "broadcast" else factor
        is_apart = factor is not inst.operands[side]  # The exceptions of a square still matter.
        if is_apart and is_zero(given[side]) and FRACTION * source.shape.size <= inst.shape.size:
            return factor
    return None


def _chosen(test: Expr, x: Expr, y: Expr) -> Expr:
    """The two pieces of a rotated array are one read, at a remainder."""
    tests = test.args if test.build is both else [test]
    if (
        len(tests) == 1
        and test.build is holds
        and x.build is load is y.build
        and x.args[0] is y.args[0]
    ):
        margin, jump = test.args[0], (x.args[1] - y.args[1]).number
        strides = (abs(x.args[1].terms.get(v, 0)) for v in margin.terms)
        for period in (abs(jump) // stride for stride in strides if jump and stride):
            if jump and period and -period <= margin.low and margin.high < period:
                return load(x.args[0], y.args[1] + (margin // period + 1) * jump, x.args[2])
    return select(test, x, y)


def pieces_of(
    base: Expr, other: Expr, zeros: Sequence[Expr] = ()
) -> Iterator[tuple[Expr, Expr, Sequence[Expr]]]:
    """For each choice in a base: it and another expression there, and what is known to be zero."""
    if base.build is not select:
        yield base, other, zeros
        return
    for test, side in ((base.args[0], base.args[1]), (~base.args[0], base.args[2])):
        known = {test: number(1), ~test: number(0)}
        facts = [
            x.args[0] for x in (test.args if test.build is both else [test]) if x.build is holds
        ]
        bounds: dict[Expr, Bounds] = {}
        for fact in facts:
            (x, k), *more = fact.terms.items()
            if x.build is variable and not more:
                low, high = bounds.get(x, (x.low, x.high))
                bounds[x] = (-fact.offset, high) if k > 0 else (low, fact.offset)
        narrowed = {x: variable(x.args[0], *span) for x, span in bounds.items()}
        equal = [x for x in facts if -x in facts or x.high == 0]
        here, there, *nothing = (
            substituted(substituted(x, known), narrowed) for x in (side, other, *zeros, *equal)
        )
        yield from pieces_of(here, there, nothing)


def _as_whole_array(base: Expr, dims: Dims) -> Expr:
    """Pieces that are each an array's own elements, in their places, are that array."""
    if base.build is not select:
        return base
    own, first = flattened(any_index(dims), dims), None
    for piece, place, zeros in pieces_of(base, own):
        first = first or piece
        if piece.build is not load or piece.args[0] is not first.args[0]:
            return base
        gap = piece.args[1] - place
        for zero in zeros:
            shared = [x for x, k in zero.terms.items() if x in gap.terms and gap.terms[x] % k == 0]
            gap -= zero * (gap.terms[shared[0]] // zero.terms[shared[0]]) if shared else 0
        if gap.number != 0:
            return base
    assert first
    return load(first.args[0], own, first.args[2])
