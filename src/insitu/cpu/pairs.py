"""Lays out the points of a pairwise sum, such as a distance, so that vectors run across the pairs.

Along the short summed axis, each result would have to be gathered from the lanes of a vector.
"""

from __future__ import annotations

from insitu.analysis.cost import cycles_per_vector
from insitu.analysis.registers import is_small
from insitu.hlo import Instruction, Kind, Module, kind_of
from insitu.hlo.ir import in_order
from insitu.passes.editor import Editor
from insitu.passes.fuse import scheduled_computations

MAX_TERMS = 64
MAX_REPEATED_CYCLES = 8
MIN_REPEATS = 8  # of each point, and of points along the vectors


def transpose_summed_points(module: Module) -> None:
    for computation in scheduled_computations(module):
        with Editor(computation) as b:
            for fold in filter(_sums_short_rows, b.live(["reduce"])):
                _transpose_points(b, fold)


def _sums_short_rows(inst: Instruction) -> bool:
    if inst.opcode != "reduce" or inst.shape.is_tuple or is_small(inst.shape):
        return False
    *kept, terms = inst.operands[0].shape.dims
    is_last = inst.attrs["dimensions"] == (len(kept),)
    return is_last and len(kept) > 1 and kept[-1] >= MIN_REPEATS and terms <= MAX_TERMS


def _transpose_points(b: Editor, fold: Instruction) -> None:
    made = in_order(fold.operands[:1], lambda x: x.operands * (kind_of(x) is Kind.ELEMENTWISE))
    steps = [x for x in made if kind_of(x) is Kind.ELEMENTWISE]
    sources = [x for x in made if x not in steps]
    is_shared = any(user is not fold and user not in steps for x in steps for user in b.users[x])
    is_costly = cycles_per_vector(steps) > MAX_REPEATED_CYCLES
    if (is_shared and is_costly) or not all(map(_is_repeated, sources)):
        return
    local = {x: _turned(b, x) for x in sources}
    if any(x is not y for x, y in local.items()):
        b.clone_all(steps, local)
        b.set_operand(fold, 0, local[fold.operands[0]])


def _turned(b: Editor, x: Instruction) -> Instruction:
    (points,), axes, rank = x.operands, x.attrs["dimensions"], x.shape.rank
    if axes[-2:] != (rank - 2, rank - 1):
        return x
    turned = b.transpose(points, [*range(len(axes) - 2), len(axes) - 1, len(axes) - 2])
    return b.op("broadcast", turned, shape=x.shape, dimensions=(*axes[:-2], rank - 1, rank - 2))


def _is_repeated(x: Instruction) -> bool:
    return x.opcode == "broadcast" and MIN_REPEATS * x.operands[0].shape.size <= x.shape.size
