"""Keeps in a register what one step of a loop writes and the next reads back."""

from __future__ import annotations

from insitu.analysis.access import window_of
from insitu.analysis.loops import integer_value, state_size, step_of
from insitu.analysis.registers import is_small
from insitu.hlo import Builder, Computation, Instruction
from insitu.hlo.ops import writes_slice
from insitu.passes.rewrite import Rewriter, Rules


def carry_last_write(b: Rewriter, inst: Instruction) -> Instruction | None:
    """As in `x[i] = f(x[i - 1])`, where the read would wait for the write to reach the cache."""
    body, count = inst.attrs["body"], state_size(inst)
    writes = dict(zip(body.parameters, body.root.operands, strict=False))
    reads = [
        read
        for read in body.instructions
        if read.opcode == "dynamic-slice" and is_small(read.shape)
        if (write := writes.get(read.operands[0])) and not is_small(write.shape)
        if _is_read_in_next_step(inst, write, read)
    ]
    if not reads:
        return None
    given = dict(zip(body.parameters, inst.operands, strict=True))

    def before_the_loop(x: Instruction) -> Instruction:
        return given.get(x) or b.clone(x, map(before_the_loop, x.operands))

    operands = [*inst.operands[:count], *map(before_the_loop, reads), *inst.operands[count:]]
    written = [writes[read.operands[0]].operands[1] for read in reads]
    test = _with_state(inst.attrs["condition"], count, reads, [])
    loop = b.op("loop", *operands, condition=test, body=_with_state(body, count, reads, written))
    return b.op("tuple", *b.elements(loop)[:count])


def _is_read_in_next_step(loop: Instruction, write: Instruction, read: Instruction) -> bool:
    if not writes_slice(write) or write.operands[1].shape != read.shape:
        return False
    written, wanted = window_of(write), window_of(read)
    assert written and wanted
    for now, later in zip(written[0], wanted[0], strict=True):
        if isinstance(now, int) or isinstance(later, int):
            if now != later:
                return False
            continue
        (base, offset), (other, later_offset) = _split_offset(now), _split_offset(later)
        if base is not other or base.opcode != "parameter":
            return False
        number = base.attrs["number"]
        if offset - later_offset != (step_of(loop, number) if number < state_size(loop) else 0):
            return False
    return True


def _split_offset(x: Instruction) -> tuple[Instruction, int]:
    offset = integer_value(x.operands[1]) if x.opcode == "add" else None
    return (x, 0) if offset is None else (x.operands[0], offset)


def _with_state(
    old: Computation, count: int, reads: list[Instruction], results: list[Instruction]
) -> Computation:
    """A copy in which the reads are parameters that follow the state, with more results."""
    b = Builder(old.root.origin)
    order = (*old.parameters[:count], *reads, *old.parameters[count:])
    values = {x: b.parameter(x.shape, x.name) for x in order}
    for inst in old.instructions:
        if inst not in values:
            values[inst] = b.clone(inst, [values[operand] for operand in inst.operands])
    root = b.op("tuple", *map(values.__getitem__, old.root.operands + results)) if results else None
    return b.finish(root or values[old.root], old.name)


RULES: Rules = {"loop": [carry_last_write]}
