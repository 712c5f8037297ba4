"""State that a loop need not be given, and stacks of one value, such as a gradient's weights."""

from __future__ import annotations

from insitu.analysis.loops import bounding_counters, integer_value, state_size
from insitu.analysis.registers import is_large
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


def forget_unread_start(b: Rewriter, inst: Instruction) -> Instruction | None:
    """A loop that surely runs needs no first value for an array that it only ever replaces."""
    counters = bounding_counters(inst)
    for counter in counters:
        limit = integer_value(counter.limit) if counter else None
        if not counter or limit is None or b.ranges.of(inst.operands[counter.index])[1] >= limit:
            return None
    read = {x for each in inst.called for step in each.instructions for x in step.operands}
    operands = list(inst.operands)
    for n, x in enumerate(operands[: state_size(inst)]):
        if is_large(x.shape) and read.isdisjoint(each.parameters[n] for each in inst.called):
            operands[n] = b.op("undefined", shape=x.shape)
    return b.amended(inst, operands) if counters and operands != inst.operands else None


RULES: Rules = {"loop": [forget_unread_start, broadcast_equal_rows]}
