"""Replaces instructions by cheaper ones with the same result."""

from insitu.hlo import Module
from insitu.options import Options
from insitu.passes.contraction import choose_contractions
from insitu.passes.rewrite import merge_rules, rewrite
from insitu.passes.simplify import (
    arithmetic,
    constants,
    division,
    forwarding,
    inexact,
    movement,
    products,
    slices,
    sorting,
    stacks,
    unroll,
)

_ALWAYS = merge_rules(
    constants.RULES,
    arithmetic.RULES,
    division.RULES,
    movement.RULES,
    slices.RULES,
    products.RULES,
    sorting.RULES,
    unroll.RULES,
    forwarding.RULES,
    stacks.RULES,  # After the other rules for loops, as it leaves its loop as it is.
)
RULES = merge_rules(_ALWAYS, slices.RECOMPUTING)


def settle_rounding(module: Module) -> None:
    """The first simplification, and the only one that may change how a result is rounded.

    Later passes compute some instructions twice, and the copies must agree in every bit.
    """
    if Options.of(module.attrs).rounding == "strict":
        rewrite(module, merge_rules(constants.FUNCTIONS, _ALWAYS))
    else:
        rewrite(module, merge_rules(constants.FUNCTIONS, _ALWAYS, inexact.RULES))
        choose_contractions(module)


def simplify(module: Module) -> None:
    rewrite(module, RULES)
