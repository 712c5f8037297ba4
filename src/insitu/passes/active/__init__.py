"""Runs only the active members of a batch.

`vmap` makes every member take every step of a loop and both sides of a branch, and drops what it
should not have done. Such work is compiled twice: for the whole batch, and for a chunk of it.
"""

from insitu.hlo import Module
from insitu.passes.active.branches import run_sides_for_their_takers
from insitu.passes.active.loops import finish_stragglers_apart
from insitu.passes.active.narrowing import state_axes
from insitu.passes.rewrite import merge_rules, rewrite
from insitu.passes.simplify import movement


def run_active_members(module: Module) -> None:
    instructions = (inst for each in module.computations for inst in each.instructions)
    bodies = {x.attrs["body"] for x in instructions if x.opcode == "loop" and state_axes(x)}
    changed = [run_sides_for_their_takers(x) for x in module.computations if x not in bodies]
    if bodies or any(changed):
        rewrite(module, merge_rules(movement.RULES, {"loop": [finish_stragglers_apart]}))
