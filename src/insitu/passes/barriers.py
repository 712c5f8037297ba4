"""Honours `opt-barrier`, with which `jax.checkpoint` asks for work to be done twice.

A barrier hides a large array from the passes that would merge the two. It is dropped when the
kernels are settled, and the schedule keeps the second computation where the program has it.
"""

from __future__ import annotations

from collections.abc import Callable

from insitu.analysis.registers import is_small
from insitu.hlo import Computation, Instruction, Module
from insitu.passes.editor import Editor
from insitu.passes.simplify import simplify


def drop_needless_barriers(module: Module) -> None:
    """One that hides an array from nothing would only stand in the way of other rewrites."""
    if _drop(module, _needless):
        simplify(module)


def drop_barriers(module: Module) -> None:
    _drop(module, lambda _, barriers: barriers)


def _needless(computation: Computation, barriers: list[Instruction]) -> list[Instruction]:
    others = (x for x in computation.instructions if x.opcode not in ("opt-barrier", "tuple"))
    used = {operand for inst in others for operand in inst.operands}
    wanted = {x for x in used if not is_small(x.shape) and x.opcode != "broadcast"}
    return [x for x in barriers if x.operands[0] not in wanted]


def _drop(
    module: Module, choose: Callable[[Computation, list[Instruction]], list[Instruction]]
) -> bool:
    has_dropped = False
    for computation in module.computations:
        with Editor(computation) as b:
            barriers = list(b.live(["opt-barrier"]))
            for barrier in choose(computation, barriers) if barriers else ():
                b.replace(barrier, barrier.operands[0])
        has_dropped |= b.has_edited
    return has_dropped
