"""Spells out, in simpler operations, those that no back end has code for."""

from insitu.hlo import Module
from insitu.passes.expand import (
    annotations,
    arg_extremes,
    callouts,
    composites,
    cumulative,
    finite,
    gamma,
    linear_algebra,
    narrow_types,
    ragged,
    random_bits,
    scalar_functions,
    scans,
    sorting,
    sparse,
    windows,
)
from insitu.passes.rewrite import merge_rules, rewrite

RULES = merge_rules(
    finite.RULES,
    scalar_functions.RULES,
    narrow_types.RULES,
    annotations.RULES,
    arg_extremes.RULES,
    gamma.RULES,
    linear_algebra.RULES,
    callouts.RULES,
    sorting.RULES,
    sparse.RULES,
    composites.RULES,
    ragged.RULES,
    scans.RULES,
    cumulative.RULES,
    random_bits.RULES,
    windows.RULES,
)


def expand(module: Module) -> None:
    """Also finds the invariants of loops, as every rewrite does."""
    rewrite(module, RULES)
