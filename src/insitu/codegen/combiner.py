"""The function with which a fold combines its terms, and the orders in which it can do that."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from insitu.analysis.combiners import identity_of, rounds
from insitu.codegen.elementwise import apply_scalar_code
from insitu.codegen.function import Values
from insitu.codegen.values import Value
from insitu.hlo import Computation, DType, Instruction
from insitu.hlo.shape import PRED

ACCUMULATORS = 4  # vectors in flight, to hide the latency of an addition
MAX_WAIT = 3  # in instructions
# Each addition to a total can cost it 2.1e-8 in f32, so a sum adds at most this many terms to one,
# and then this many totals to the next. All the chains on the way to a result stay under 1e-5.
MAX_CHAIN, MAX_LATER_CHAIN = 128, 32


@dataclass(frozen=True)
class Combiner:
    """An associative and commutative function of two lists of values."""

    dtypes: Sequence[DType]
    combine: Callable[[Values, Values], Values]
    identity: tuple[Any, ...] | None = None  # if it is known
    accumulators: int = ACCUMULATORS
    rounds: bool = False  # so a long chain of its steps would drift
    has_cheap_terms: bool = False  # so a chain of its own steps is what a loop would wait for

    @staticmethod
    def of(computation: Computation) -> Combiner:
        dtypes = [leaf.dtype for _, leaf in computation.root.shape.leaves()]
        identity = identity_of(computation)
        known = None if identity is None else (identity,)

        def combine(xs: Values, ys: Values) -> Values:
            return apply_scalar_code(computation, [*xs, *ys])

        in_flight = vectors_in_flight(computation.instructions)
        return Combiner(dtypes, combine, known, in_flight, rounds(computation))

    @staticmethod
    def joint(parts: Sequence[Combiner]) -> Combiner:
        """Several side by side. If there is more than one, each takes one value."""
        if len(parts) == 1:
            return parts[0]

        def combine(xs: Values, ys: Values) -> Values:
            return [p.combine([x], [y])[0] for p, x, y in zip(parts, xs, ys, strict=True)]

        known = tuple(part.identity[0] for part in parts if part.identity)
        dtypes = [part.dtypes[0] for part in parts]
        identity = known if len(known) == len(parts) else None
        return Combiner(dtypes, combine, identity, rounds=any(part.rounds for part in parts))

    @staticmethod
    def sum(dtype: DType) -> Combiner:
        def add(xs: Values, ys: Values) -> Values:
            return [xs[0] | ys[0] if dtype is PRED else xs[0] + ys[0]]

        return Combiner([dtype], add, (0,), rounds=dtype.is_float)

    def is_identity(self, *initial: Any) -> bool:
        """As in XLA, a sum that starts at +0 need not add it."""
        return initial == self.identity

    def of_terms(self, terms: Values) -> Value:
        """In a few chains, so that most additions fuse with a product and none waits long.

        Terms that arrive well after the others are added to their total.
        """
        needed = [x for x in terms if not self.is_identity(x.constant)] or terms[:1]
        waves: list[list[Value]] = []
        for term in sorted(needed, key=lambda x: x.ready):
            if not waves or term.ready > waves[-1][-1].ready + MAX_WAIT:
                waves.append([])
            waves[-1].append(term)
        chains: list[Value] = []
        for wave in waves:
            wave = chains + wave
            chains = wave[: math.isqrt(len(wave))]
            for n, term in enumerate(wave[len(chains) :]):
                chains[n % len(chains)] = self.combine([chains[n % len(chains)]], [term])[0]
            while len(chains) > 1:
                chains.append(self.combine([chains.pop(0)], [chains.pop(0)])[0])
        return chains[0]

    def in_pairs(self, terms: Sequence[Values]) -> Values:
        half = len(terms) // 2
        return (
            self.combine(self.in_pairs(terms[:half]), self.in_pairs(terms[half:]))
            if half
            else terms[0]
        )

    def across_lanes(self, values: Values, lanes: int, down_to: int = 1) -> Values:
        values = [value.spread(lanes) for value in values]
        odd = []
        while lanes > down_to:
            odd += [[x.lane(lanes - 1) for x in values]] if lanes % 2 else []
            lanes //= 2
            halves = ([x.shuffle(range(n, n + lanes)) for x in values] for n in (0, lanes))
            values = [value.spread(lanes) for value in self.combine(*halves)]
        for extra in odd:
            values = self.combine(values, extra)
        return values


def vectors_in_flight(instructions: Iterable[Instruction]) -> int:
    """LLVM packs and unpacks masks that span several registers whenever it combines them."""
    for inst in instructions:
        if inst.opcode in ("and", "or", "xor") and inst.shape.dtype is PRED:
            return 1
        if any(vectors_in_flight(callee.instructions) == 1 for callee in inst.called):
            return 1
    return ACCUMULATORS
