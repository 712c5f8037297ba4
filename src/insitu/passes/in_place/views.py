"""A loop or a case that works on a view of an array, or makes one, is given the array itself."""

from __future__ import annotations

from insitu.analysis.access import common_dims, reads_what_is_replaced, window_of
from insitu.analysis.loops import control_of, result_bodies, state_size
from insitu.analysis.registers import is_large
from insitu.analysis.stacks import stacked_outputs
from insitu.analysis.summaries import whole_array
from insitu.analysis.updates import first_version, operand_behind, versions
from insitu.hlo import Instruction
from insitu.hlo import algebra as a
from insitu.hlo.shape import row_major_strides
from insitu.passes.control import add_result, add_state, choose, parameters_for, pass_in, withhold
from insitu.passes.editor import Editor
from insitu.passes.in_place.chains import can_take_over, kept_arrays
from insitu.passes.in_place.hidden import HiddenUpdate, each_hidden_update, hopeful_summaries
from insitu.passes.in_place.places import place_of
from insitu.passes.in_place.reading import Reader
from insitu.passes.in_place.sinking import keeps_runs
from insitu.passes.patterns import splat_value, without_reshapes
from insitu.passes.tidy import compact


def work_on_whole_arrays(b: Editor) -> None:
    each_hidden_update(b, _widen_one)


def _widen_one(b: Editor, update: HiddenUpdate) -> bool:
    hopeful, root, hidden, base = update
    first, wholes = whole_array(hopeful.of(base).base, base.shape.dims), [base]
    for result in hidden:
        view, control = hopeful.of(result).base, result.operands[0]
        if whole_array(view, result.shape.dims) is first:
            wholes.append(result)
        elif view.build is a.load and view.args[0] is first:
            *_, array = (x for x in wholes if x is base or b.depends(control, x))
            place, stored = view.args[1], without_reshapes(array)
            is_known = not any(b.depends(x, control) for x in place.arrays)
            if not is_known or not _is_view(place, result, array):
                return False
            later = {x for x, *_ in hopeful.visits(root, base) if not b.depends(control, x)}
            kept = {user for user, _ in b.uses(stored)} - later
            b.hand_on(stored, _pass_whole_array(b, result, place, array), kept)
            return True
    return False


def _is_view(place: a.Expr, view: Instruction, array: Instruction) -> bool:
    """Whether it has a stride for each axis, and no element twice."""
    reach, index = 0, [x for x in a.any_index(view.shape.dims) if x.variables]
    for x in sorted(index, key=lambda x: abs(place.terms.get(x, 0))):
        if (stride := abs(place.terms.get(x, 0))) <= reach:
            return False
        reach += stride * x.high
    is_linear = not any(x.variables for x in place.terms if x not in index)
    return is_linear and place.low >= 0 and place.high < array.shape.size


def _pass_whole_array(
    b: Editor, result: Instruction, place: a.Expr, array: Instruction
) -> Instruction:
    """Each body takes the view and puts it back, which is for the next round to improve.

    Returns what the array was, as the array after the control with the view put back.
    """
    control, index, size = result.operands[0], result.attrs["index"], array.shape.size
    strides = [abs(k) for x, k in place.terms.items() if x.variables]
    strides += row_major_strides(array.shape.dims)
    dims = all(size % n == 0 for n in strides) and common_dims((size // n, n) for n in strides)
    array = b.reshape(array, dims := dims or array.shape.dims)  # In which the view is a box.
    number, is_loop = operand_behind(result, True), control.opcode == "loop"
    assert number is not None
    variables, at = a.any_index(result.shape.dims), a.unflattened(place, dims)
    outer, news, b.origin = Reader(b, variables), [], result.origin
    start = outer.put(array, at, b.reshape(control.operands[number], result.shape.dims))
    whole = (add_state if is_loop else pass_in)(b, control, start)
    loads = {x: pass_in(b, control, x.args[0]) for x in a.loads_in(place)}
    for callee in control.called:
        with b.inside(callee) as inner:
            given, reader = callee.parameters, Reader(inner, variables)
            local = {x: a.load(given[n], *x.args[1:]) for x, n in loads.items()}
            here, part = tuple(a.substituted(x, local) for x in at), given[number - (not is_loop)]
            if inner.users[part]:
                inner.replace(part, inner.reshape(reader.take(given[whole], here), part.shape.dims))
            if callee in result_bodies(control):
                inner.attach(new := reader.put(given[whole], here, callee.root.operands[index]))
                unused = part if is_loop else inner.undefined(result.shape)
                inner.set_operand(callee.root, index, unused)
                if is_loop:
                    inner.set_operand(callee.root, whole, new)
                news.append(new)
    after = b.element(control, whole) if is_loop else add_result(b, control, news)
    b.replace(result, outer.take(after, at))
    b.set_operand(control, number, b.undefined(control.operands[number].shape))
    return outer.put(after, at, outer.take(array, at))


def write_outputs_transposed(b: Editor) -> None:
    """A loop writes its outputs in the order in which they are returned, as under `vmap`."""
    for inst in filter(keeps_runs, b.live(["transpose"])):
        (x,), (*steps, blank) = inst.operands, versions(inst.operands[0])
        is_blank = blank.opcode == "undefined" or splat_value(blank) is not None
        if is_blank and steps == [x] and control_of(x) and is_large(x.shape):
            if len(b.users[x]) == 1 and inst in kept_arrays(b):
                index = [a.any_index(x.shape.dims)[axis] for axis in inst.attrs["dimensions"]]
                blank = b.op(blank.opcode, *blank.operands, shape=inst.shape)
                _pass_whole_array(b, x, a.flattened(index, inst.shape.dims), blank)


def write_over_inputs(b: Editor) -> None:
    """A scan whose outputs are its inputs, changed a little, updates the inputs where they are."""
    for loop in b.live(["loop"]):
        for output in list(stacked_outputs(loop)):
            body, condition = loop.attrs["body"], loop.attrs["condition"]
            if not (rows := _rows_behind(inner := b.inside(body), output.update)):
                continue
            inputs = loop.operands[number := without_reshapes(rows).attrs["number"]]
            is_read_once = parameters_for(loop, inputs) == [number] and number >= state_size(loop)
            if is_read_once and not condition.users()[condition.parameters[number]]:
                if can_take_over(b, inputs, loop):
                    with inner:
                        inner.replace(rows, body.parameters[output.index])
                    b.set_operand(loop, output.index, b.reshape(inputs, rows.shape.dims))
                    withhold(b, loop, inputs)


def _rows_behind(b: Editor, update: Instruction) -> Instruction | None:
    """A parameter that is read only where an update writes, and gives it all but a few elements."""
    row, window = update.operands[1], window_of(update)
    for read in b.live(["dynamic-slice"]) if is_large(row.shape) else ():
        rows, given = read.operands[0], without_reshapes(read.operands[0])
        if rows.shape == update.shape and given.opcode == "parameter":
            uses = ((x.opcode, view, window_of(x)) for x, view in b.uses(given))
            if all(use == (read.opcode, rows, window) for use in uses):
                hopeful = hopeful_summaries(b)
                if hopeful.of(read).base == hopeful.of(row).base:
                    return rows
    return None


def back_up_if_dropped(b: Editor) -> None:
    """JAX puts a slice back only if its index is in range. Save the slice only when it is not."""
    for back in b.live(["dynamic-update-slice"]):
        select = without_reshapes(back.operands[1])
        if select.opcode != "select" or not is_large(select.shape):
            continue
        (test, axes), (changed, kept) = compact(select.operands[0]), select.operands[1:]
        taken, controls = without_reshapes(kept), map(control_of, reversed([*versions(changed)]))
        control = next(filter(None, controls), None)
        if axes or not control or first_version(changed) is not taken or b.depends(test, control):
            continue
        if reads_what_is_replaced(taken, back):
            place = place_of(b, back)
            hopeful = place.put(b, back.operands[0], b.reshape(changed, place.dims))
            (saved,) = choose(b, test, ([b.undefined(taken.shape)], [taken]), [taken], True)
            b.attach(hopeful, saved)
            restored = place.put(b, hopeful, saved)
            b.replace(back, choose(b, test, ([hopeful], [restored]), fallback=True)[0])
