"""Makes branches, and passes more values into and out of a loop or a case."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from insitu.analysis.loops import passed_operands, state_size
from insitu.hlo import Builder, Computation, Instruction
from insitu.hlo.builder import Values
from insitu.hlo.ir import in_order
from insitu.hlo.shape import tuple_shape
from insitu.passes.editor import Editor


def choose(
    b: Editor,
    test: Instruction,
    sides: tuple[Values, Values],
    moved: Collection[Instruction] = (),
    fallback: bool = False,
) -> list[Instruction]:
    """The first side's values if the test is true, else the second's.

    What is new, and what is `moved`, is computed only when its side is chosen. A second side that
    is a `fallback` is there for rare inputs, and is left as it is from now on.
    """

    def inside(xs: Values) -> Values:
        return [x for x in xs if x in moved or x not in b.users or x.opcode == "constant"]

    cones = [dict.fromkeys(in_order(inside(xs), lambda x: inside(x.operands))) for xs in sides]
    wanted = (
        x
        for cone, values in zip(cones, sides, strict=True)
        for x in (*(operand for inst in cone for operand in inst.operands), *values)
        if x not in cone
    )
    taken = list(dict.fromkeys(wanted))
    branches: list[Computation] = []
    for cone, values in zip(cones, sides, strict=True):
        c = Builder(b.origin)
        local = {x: c.parameter(x.shape, x.name) for x in taken}
        c.clone_all(cone, local)
        branches.append(c.finish(c.op("tuple", *(local[x] for x in values)), "branch"))
    case = b.op("case", test, *taken, branch_computations=tuple(branches))
    case.attrs["made_for"] = "fallback" if fallback else "choice"
    return b.elements(case)


def parameters_for(control: Instruction, value: Instruction) -> list[int]:
    """The numbers of the parameters through which a loop or a case gets a value."""
    return [n for n, x in enumerate(passed_operands(control)) if x is value]


def pass_in(b: Editor, control: Instruction, value: Instruction) -> int:
    """Let the bodies of a loop or a case read a value. Returns the number of their parameters."""
    count = state_size(control) if control.opcode == "loop" else 0
    if numbers := [n for n in parameters_for(control, value) if n >= count]:
        return numbers[0]
    b.set_operands(control, [*control.operands, value])
    number = len(control.called[0].parameters)
    _insert_parameter(control, number, value)
    return number


def withhold(b: Editor, control: Instruction, value: Instruction) -> None:
    """Stop passing in a value that the bodies no longer read."""
    count = state_size(control) if control.opcode == "loop" else 1
    rest = (b.undefined(x.shape) if x is value else x for x in control.operands[count:])
    b.set_operands(control, [*control.operands[:count], *rest])


def add_state(b: Editor, loop: Instruction, first: Instruction) -> int:
    """Give a loop one more element of state, which its body leaves alone."""
    number, body = state_size(loop), loop.attrs["body"]
    b.set_operands(loop, [*loop.operands[:number], first, *loop.operands[number:]])
    _insert_parameter(loop, number, first)
    body.root.operands.append(body.parameters[number])
    loop.shape = body.root.shape = tuple_shape([*loop.shape.elements, first.shape])
    return number


def add_result(b: Editor, case: Instruction, values: Iterable[Instruction]) -> Instruction:
    """Make a case give one more array, which is one of these in each branch."""
    for branch, x in zip(case.called, values, strict=True):
        with b.inside(branch) as inner:
            inner.set_operands(branch.root, [*branch.root.operands, x])
    case.shape = branch.root.shape
    return b.element(case, len(case.shape.elements) - 1)


def log(
    b: Editor, loop: Instruction, trips: int, values: Iterable[Instruction]
) -> Mapping[Instruction, Instruction]:
    """Make a loop stack some values of its body, with a row for each step."""
    body, counter = loop.attrs["body"], add_state(b, loop, b.index(0))
    blank = {x: b.full(x.shape.with_dims((trips, *x.shape.dims)), 0) for x in values}
    numbers = {x: add_state(b, loop, stack) for x, stack in blank.items()}
    with b.inside(body) as inner:
        row = body.parameters[counter]
        inner.set_operand(body.root, counter, inner.op("add", row, inner.index(1)))
        for x, number in numbers.items():
            inner.set_operand(body.root, number, inner.with_row(body.parameters[number], row, x))
    return {x: b.element(loop, number) for x, number in numbers.items()}


def _insert_parameter(control: Instruction, number: int, like: Instruction) -> None:
    for callee in control.called:
        parameter = Instruction("parameter", like.shape, [], {}, like.name, like.origin)
        callee.parameters.insert(number, parameter)
        callee.instructions.insert(0, parameter)
        for n, each in enumerate(callee.parameters):
            each.attrs["number"] = n
