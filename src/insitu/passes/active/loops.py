"""A batched loop runs whole until few members are left. Those then finish a few at a time."""

from __future__ import annotations

from dataclasses import replace

from insitu.analysis.cost import LANES, cycles_of
from insitu.analysis.loops import state_size
from insitu.hlo import Builder, Instruction
from insitu.hlo.builder import Values, build, copy_computation
from insitu.hlo.ops import has_effect
from insitu.passes.active.chunks import MIN_MEMBERS, chunk_size, exceeds, in_chunks
from insitu.passes.active.narrowing import Entangled, Members, state_axes
from insitu.passes.rewrite import Rewriter

STRAGGLERS = 8  # One member in so many: in a chunk, each step costs it more.
MAX_MOVED_STEPS = 2  # Taking a member's arrays may cost as much as so many of its steps.


def finish_stragglers_apart(b: Rewriter, loop: Instruction) -> Instruction | None:
    condition, body = loop.attrs["condition"], loop.attrs["body"]
    if not (along := state_axes(loop)) or has_effect(loop):
        return None
    going = replace(condition, root=condition.root.operands[0])
    count, members = going.root.shape.size, Members()
    if count < MIN_MEMBERS:
        return None
    try:
        for each in (body, condition):
            members.follow(each.parameters[: len(along)], along)
        members.follow([*body.root.operands, going.root], [*along, 0])
        for pair in zip(body.parameters, condition.parameters, strict=True):
            axis = next((members.axes[x] for x in pair if x in members.axes), None)
            members.follow(pair, [axis] * 2)
    except Entangled:
        return None
    axes = [members.axes[x] for x in body.parameters]
    moved = sum(x.shape.size for x in body.parameters if members.axes[x] is not None)
    if moved / LANES > MAX_MOVED_STEPS * cycles_of(*body.instructions):
        return None

    def has_many(b: Builder, xs: Values) -> Instruction:
        return exceeds(b, b.inline(going, xs), count // STRAGGLERS)

    def finish(b: Builder, xs: Values) -> Values:
        test, step = (members.narrowed(x, chunk_size(count)) for x in (condition, body))
        return b.elements(b.op("loop", *xs, condition=test, body=step))

    test = build((x.shape for x in loop.operands), has_many, condition.name, loop.origin)
    first = b.op("loop", *loop.operands, condition=test, body=copy_computation(body))
    arrays = [*b.elements(first), *loop.operands[state_size(loop) :]]
    return b.op("tuple", *in_chunks(b, b.inline(going, arrays), arrays, axes, len(along), finish))
