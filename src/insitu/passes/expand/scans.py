"""`scan`, and a `map` that is not elementwise, as loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from insitu.hlo import Builder, Instruction, Shape
from insitu.hlo.builder import Values
from insitu.hlo.shape import Dims
from insitu.passes.expand.terms import Term
from insitu.passes.patterns import is_scalar_code, map_scalars
from insitu.passes.rewrite import Rewriter, Rules


def along_axis(
    b: Builder,
    inputs: Values,
    carries: Values,
    outputs: Sequence[Shape],
    step: Callable[[Builder, Values], Values],
    axis: int = 0,
    is_reverse: bool = False,
) -> Values:
    """A loop in which `step` takes slices of the inputs, then carries, and gives the same."""
    length, count = inputs[0].shape.dims[axis], len(outputs)
    if not length:
        return [*(b.full(shape, 0) for shape in outputs), *carries]
    kept = 1 + count + len(carries)

    def body(b: Builder, state: Values) -> Values:
        counter = Term(b, state[0])
        at = counter.like(length - 1) - counter if is_reverse else counter

        def place(x: Instruction) -> tuple[Values, Dims]:
            starts = [at.inst if n == axis else at.like(0).inst for n in range(x.shape.rank)]
            return starts, x.shape.resized(axis, 1).dims

        rows = [
            b.reshape(b.dynamic_slice(x, *place(x)), x.shape.without_axis(axis).dims)
            for x in state[kept:]
        ]
        results = step(b, [*rows, *state[1 + count : kept]])
        written = [
            b.with_slice(whole, b.reshape(row, place(whole)[1]), *place(whole)[0])
            for whole, row in zip(state[1:], results[:count], strict=False)
        ]
        return [(counter + 1).inst, *written, *results[count:]]

    first = [b.full(b.index(length).shape, 0), *(b.full(shape, 0) for shape in outputs), *carries]
    return b.loop(first, inputs, lambda b, state: (Term(b, state[0]) < length).inst, body)[1:]


def scan(b: Rewriter, inst: Instruction) -> Instruction:
    attrs, shapes = inst.attrs, [leaf for _, leaf in inst.shape.leaves()]
    split, outputs = len(inst.operands) - attrs["num_carries"], len(shapes) - attrs["num_carries"]
    results = along_axis(
        b,
        inst.operands[:split],
        inst.operands[split:],
        shapes[:outputs],
        lambda b, xs: b.elements(b.inline(attrs["to_apply"], xs)),
        attrs["dimensions"][0],
        attrs["is_reverse"],
    )
    return b.result(inst, results)


def map_elements(b: Rewriter, inst: Instruction) -> Instruction:
    function, flat = inst.attrs["to_apply"], inst.shape.with_dims([inst.shape.size])
    if is_scalar_code(function):
        return map_scalars(b, function, inst.operands)[0]
    inputs = [b.reshape(x, flat.dims) for x in inst.operands]
    (result,) = along_axis(b, inputs, [], [flat], lambda b, xs: [b.inline(function, xs)])
    return b.reshape(result, inst.shape.dims)


RULES: Rules = {"scan": [scan], "map": [map_elements]}
