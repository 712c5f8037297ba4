"""Solves a condition on an index for a few boxes outside which it is false.

A subset may hold more than the condition does. That costs time, and never correctness.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, product

from insitu.hlo import DType, Instruction
from insitu.hlo.algebra import (
    Bounds,
    Expr,
    Index,
    both,
    holds,
    indexing_variables,
    is_indexed,
    linear,
    load,
    loads_in,
    maximum,
    number,
    quotient,
    select,
    substituted,
    variable,
    weighted,
    wrapped,
)

FRACTION = 4  # A part of an array is worth treating on its own if it is this many times smaller.
MIN_CHOICES = 32  # of index that a mask must tell apart. Among fewer, vectors are as fast.
MAX_CASES = 32  # of one conjunction. Past that, it is solved without some of its terms.


def variables_of(index: Sequence[Expr]) -> list[Expr]:
    return sorted(frozenset().union(*(x.variables for x in index)), key=lambda x: str(x.args[0]))


def size_of(subset: Index) -> int:
    """A subset is an index in terms of variables of its own."""
    return math.prod(x.count for x in variables_of(subset))


def subsets_where(test: Expr, index: Index, whole: Sequence[Expr] = ()) -> list[Index]:
    """The variables that are `whole` keep all their values."""
    found = (_solved(case, index, whole) for case in _cases(test))
    return list(dict.fromkeys(subset for subset in found if subset is not None))


def rare_form(test: Expr, index: Index) -> tuple[Expr, list[Instruction]] | None:
    """If a test holds in few places: the test, and the integers that must be modest for that."""
    if math.prod(x.count for x in indexing_variables(test)) < MIN_CHOICES:
        return None
    wide = [
        x
        for x in loads_in(test)
        if _may_wrap(test) and x.count > 2**31 and FRACTION * x.args[0].shape.size <= size_of(index)
    ]
    narrow = {x: load(x.args[0], x.args[1], modest_bounds(x.args[0].shape.dtype)) for x in wide}
    for values in ({}, narrow) if narrow else ({},):
        form = substituted(test, values)
        solved = (_solved(case, index, ()) for case in _cases(form))
        sizes = accumulate(size_of(subset) for subset in solved if subset is not None)
        if all(FRACTION * size <= size_of(index) for size in sizes):
            return form, [x.args[0] for x in values]
    return None


def _may_wrap(x: Expr) -> bool:
    return x.build is wrapped or abs(x.offset) >= 2**30 or any(map(_may_wrap, x.parts))


def modest_bounds(dtype: DType) -> Bounds:
    """Arithmetic on indices does not wrap around within these."""
    low, high = dtype.limits
    return low // 2**7, high // 2**7


def _cases(test: Expr) -> list[Expr]:
    """Conjunctions of bounds, of which one holds wherever the test does."""
    if test.build is both:
        flags = {x: number(int(x is y)) for y in test.args for x in (y, ~y) if x.build is load}
        if flags:  # They hold in the other parts too.
            return _cases(substituted(test, flags))
        cases = [number(1)]
        for options in sorted(map(_cases, test.args), key=len):
            joined = [x for pair in product(cases, options) if (x := both(*pair)).number != 0]
            cases = joined if len(joined) <= MAX_CASES or len(options) == 1 else cases
        return cases
    if test.build is linear and (~test).build is both:
        return [case for part in (~test).args for case in _cases(~part)]
    is_usable = test.number is not None or (test.build is holds and is_arithmetic(test))
    return [test if is_usable else number(1)]


def is_arithmetic(x: Expr) -> bool:
    return x.build in _ARITHMETIC and all(map(is_arithmetic, x.parts))


_ARITHMETIC = (linear, variable, load, quotient, maximum, wrapped, holds, both, select)


def _solved(case: Expr, index: Index, whole: Sequence[Expr]) -> Index | None:
    if case.number == 0:
        return None
    facts = [x.args[0] for x in (case.args if case.build is both else [case]) if x.build is holds]
    unknowns = [x for x in variables_of([*index, case]) if x not in whole]
    while atom := next(
        (x for f in facts for x in f.terms if x.build is quotient and is_indexed(x)), None
    ):
        unknowns.append(rounded := variable(("quotient", len(unknowns)), atom.low, atom.high))
        rest = atom.args[0] - rounded * atom.args[1]
        facts = [substituted(f, {atom: rounded}) for f in facts]
        facts += [rest, atom.args[1] - 1 - rest]
    orders = (False, True)[: 1 + any(x.args[0][0] == "quotient" for x in unknowns)]
    found = [_eliminated(facts, index, list(unknowns), order) for order in orders]
    return None if None in found else min((x for x in found if x is not None), key=size_of)


def _eliminated(
    facts: list[Expr], index: Index, unknowns: list[Expr], is_greedy: bool
) -> Index | None:
    """Each unknown in turn becomes a start and a new variable, the narrowest first.

    Unless `is_greedy`, one that the facts do not narrow waits, as the others may yet narrow it.
    """
    while unknowns:
        hidden = {v for f in facts for x in f.terms if x.build is not variable for v in x.variables}
        spans = {x: min(_spans(x, facts, unknowns), key=lambda span: span[1]) for x in unknowns}
        ripe = [x for x in spans if is_greedy or x in hidden or spans[x][1] * FRACTION <= x.count]
        x = min(ripe or spans, key=lambda x: spans[x][1])
        start, count = spans[x]
        if count < 1:
            return None
        unknowns.remove(x)
        value = {x: start + variable(("box", x.args[0]), 0, count - 1)}
        facts = [substituted(f, value) for f in facts]
        index = tuple(substituted(a, value) for a in index)
        if any(f.high < 0 for f in facts):
            return None
    return index


def _spans(x: Expr, facts: list[Expr], unknowns: list[Expr]) -> Iterator[tuple[Expr, int]]:
    """Starts for a variable, each with how many values from there on it can have."""
    lower, upper = [(number(-x.low), 1)], [(number(x.high), 1)]  # k * x + rest >= 0, and the like
    for fact in facts:
        others = {atom: k for atom, k in fact.terms.items() if atom != x}
        if x in fact.terms and all(
            a in unknowns or a.variables.isdisjoint(unknowns) for a in others
        ):
            best = (
                ((a.high if k > 0 else a.low) if a in unknowns else a, k) for a, k in others.items()
            )
            k = fact.terms[x]
            (lower if k > 0 else upper).append((weighted(best, fact.offset), abs(k)))
    for (below, m), (above, n) in product(lower, upper):
        gap = (above // n + below // m).high
        yield -(below // m), 1 + (min(gap, _greatest(above + below) // n) if m == n else gap)


def _greatest(gap: Expr) -> int:
    """Of two numbers that differ by a few before they wrap, the greater can only fall behind."""
    signs = sorted(gap.terms.values())
    types = {x.args[1] for x in gap.terms if x.build is wrapped}
    if signs != [-1, 1] or len(types) != 1:
        return gap.high
    low, high = types.pop().limits
    ideal = weighted((x.args[0] if x.build is wrapped else x, k) for x, k in gap.terms.items())
    is_alike = all(low <= x.low and x.high <= high for x in gap.terms)
    return gap.offset + ideal.high if is_alike and ideal.low >= 0 else gap.high
