"""Replaces instructions by cheaper ones with the same result."""

from insitu.hlo import Module
from insitu.passes.rewrite import merge_rules, rewrite
from insitu.passes.simplify import (
    arithmetic,
    constants,
    division,
    forwarding,
    movement,
    products,
    slices,
    sorting,
    stacks,
    unroll,
)

RULES = merge_rules(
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


def simplify(module: Module) -> None:
    rewrite(module, RULES)
