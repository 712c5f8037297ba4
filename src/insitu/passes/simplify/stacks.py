"""A scan that stacks one value again and again, as a gradient's does its weights, need not."""

from __future__ import annotations

from insitu.analysis.loops import state_size
from insitu.analysis.stacks import stacked_outputs
from insitu.hlo import Instruction, Kind, kind_of
from insitu.hlo.ops import FILLS
from insitu.passes.rewrite import Rewriter, Rules


def broadcast_equal_rows(b: Rewriter, inst: Instruction) -> Instruction | None:
    """A loop that reads the broadcast by rows then finds that what it reads is invariant too."""
    body, count = inst.attrs["body"], state_size(inst)
    outside = dict(zip(body.parameters[count:], inst.operands[count:], strict=True))
    invariant = set(outside)
    for x in body.instructions:  # All other invariant work has left the body already.
        if x.opcode in FILLS or kind_of(x) is Kind.MOVEMENT:
            if invariant.issuperset(x.operands):
                invariant.add(x)
    repeating = [
        output
        for output in stacked_outputs(inst)
        if (row := output.update.operands[1]) in invariant and row.shape.dims[output.axis] == 1
    ]
    if not repeating:
        return None
    for x in body.instructions:
        if x in invariant and x not in outside:
            outside[x] = b.clone(x, [outside[operand] for operand in x.operands])
    results = b.elements(b.append(inst))
    for output in repeating:
        dims = output.update.shape.dims
        axes = [axis for axis in range(len(dims)) if axis != output.axis]
        row = b.reshape(outside[output.update.operands[1]], [dims[axis] for axis in axes])
        results[output.index] = b.broadcast(row, dims, axes)
    return b.op("tuple", *results)


RULES: Rules = {"loop": [broadcast_equal_rows]}
