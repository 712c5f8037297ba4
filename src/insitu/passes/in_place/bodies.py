"""Sparse steps that run inside a loop or a case: on a view, on zeros, or beside the old array.

A *hopeful* summary takes each such result for what the control was given. Where that makes an array
a version of an earlier one, the control is changed so that the true summary does too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from insitu.analysis.access import common_dims, window_of
from insitu.analysis.elements import value_of
from insitu.analysis.loops import has_bodies, result_bodies
from insitu.analysis.registers import is_large
from insitu.analysis.summaries import Summaries, whole_array
from insitu.hlo import Instruction
from insitu.hlo import algebra as a
from insitu.hlo.algebra import Expr
from insitu.hlo.ir import reachable
from insitu.hlo.shape import row_major_strides, tuple_shape
from insitu.passes.editor import Editor, compact
from insitu.passes.in_place.chains import (
    alike_descendants,
    can_overwrite,
    elements_written,
    first_version,
    is_needed_after,
    kept_arrays,
    operand_behind,
    reads_little,
    uses,
    versions,
)
from insitu.passes.in_place.patches import latest_version, patch_in_place, patched
from insitu.passes.in_place.places import as_result_of, is_few, is_update, place_of
from insitu.passes.in_place.reading import Reader, Scratch, read_at
from insitu.passes.in_place.replays import Confined, can_replay, read_from, replayed, undone
from insitu.passes.patterns import splat_value, without_reshapes

MIN_RUN_BYTES = 32  # of neighbouring elements, for a transpose to be as fast in place as stored


def hopeful_summaries(b: Editor, usually: bool = False) -> Summaries | None:
    """None if no control gives a version of an array."""
    hopeful = Summaries(b.summaries.ranges)
    hopeful.exact = b.summaries.exact
    for x in b.live(["get-tuple-element"]):
        control, index = x.operands[0], x.attrs["index"]
        if is_large(x.shape) and has_bodies(control):
            if (number := operand_behind(control, index, usually)) is not None:
                hopeful.enter(x, control.operands[number])
            elif control.opcode == "case" and _is_mostly_zero(x):
                hopeful.enter(x, b.full(x.shape, 0))
    return hopeful if hopeful.entered else None


def _is_mostly_zero(result: Instruction) -> bool:
    for branch in result.operands[0].called:
        given = branch.root.operands[result.attrs["index"]]
        if not any(splat_value(x) == 0 for x in reachable([given])):
            return False
        b = Editor(branch)
        summaries = hopeful_summaries(b) or b.summaries
        if value_of(summaries.of(given).base) != 0:
            return False
    return True


def work_on_whole_arrays(b: Editor) -> None:
    """A loop or a case on a view of an array, which is then put back, gets the array instead."""
    _each_hidden_update(b, _widen_one, usually=True)


def replay_hidden_updates(b: Editor) -> None:
    _each_hidden_update(b, _expose)


def _each_hidden_update(
    b: Editor,
    change: Callable[[Editor, Summaries, Sequence[Instruction], Instruction], bool],
    usually: bool = False,
) -> None:
    """`change` gets the arrays that an array comes from, itself first, and their common base."""
    hopeful, kept, tried = hopeful_summaries(b, usually), kept_arrays(b), set[Instruction]()
    while hopeful:
        roots = (x for x in alike_descendants(b, hopeful.entered) if x in kept)
        for root in (x for x in roots if x not in tried and x.opcode != "reshape"):
            tried.add(root)
            base = latest_version(hopeful, root)
            visits = hopeful.visits(root, base) if base else ()
            cone = list(dict.fromkeys(visit.array for visit in visits))
            if base and any(x in hopeful.entered for x in cone) and can_overwrite(b, base):
                makers = [x.operands[0] for x in cone if x in hopeful.entered]
                before, is_free = set(b.users), not is_needed_after(b, base, root, [*cone, *makers])
                if is_free and change(b, hopeful, cone, base):
                    b.finish_edits()
                    tried.remove(root)
                    if root not in b.users:  # What replaced it would be replaced without end.
                        tried |= b.users.keys() - before
                    hopeful, kept = hopeful_summaries(b, usually), kept_arrays(b)
                    break
        else:
            return


def _widen_one(
    b: Editor, hopeful: Summaries, cone: Sequence[Instruction], base: Instruction
) -> bool:
    first = whole_array(hopeful.of(base).base, base.shape.dims)
    wholes = [base]
    for result in sorted((x for x in cone if x in hopeful.entered), key=hopeful.number):
        view, control = hopeful.of(result).base, result.operands[0]
        if view.build is not a.load or view.args[0] is not first:
            continue
        if whole_array(view, result.shape.dims):
            wholes.append(result)
            continue
        place, array = view.args[1], [x for x in wholes if x is base or b.depends(control, x)][-1]
        steered = any(b.depends(x, control) for x in place.arrays)
        if steered or not _is_one_to_one(place, result, array):
            return False
        later = [x for x in cone if not b.depends(control, x)]
        read_from(b, later, {array: _pass_whole_array(b, result, place, array)})
        return True
    return False


def _is_one_to_one(place: Expr, view: Instruction, array: Instruction) -> bool:
    reach, index = 0, [x for x in a.any_index(view.shape.dims) if x.variables]
    for x in sorted(index, key=lambda x: abs(place.terms.get(x, 0))):
        if (stride := abs(place.terms.get(x, 0))) <= reach:
            return False
        reach += stride * x.high
    is_linear = not any(x.variables for x in place.terms if x not in index)
    return is_linear and place.low >= 0 and place.high < array.shape.size


def _pass_whole_array(
    b: Editor, result: Instruction, place: Expr, array: Instruction
) -> Instruction:
    """Each body takes the view and puts it back, which is for the next round to improve.

    Returns what the array was, as the array after the control with the view put back.
    """
    control, index = result.operands[0], result.attrs["index"]
    strides = {abs(k) for x, k in place.terms.items() if x.variables} | {
        *row_major_strides(array.shape.dims)
    }
    views = [
        (array.shape.size // n, n) for n in strides
    ]  # In their common dimensions, it is a box.
    dims = all(array.shape.size % n == 0 for n in strides) and common_dims(views)
    array = b.reshape(array, dims := dims or array.shape.dims)
    number, is_loop = operand_behind(control, index, True), control.opcode == "loop"
    assert number is not None
    variables, at = a.any_index(result.shape.dims), a.unflattened(place, dims)
    outer = Reader(b, variables)
    start = outer.put(array, at, b.reshape(control.operands[number], result.shape.dims))
    whole = b.add_state(control, start) if is_loop else b.pass_in(control, start)
    new_index = whole if is_loop else len(control.shape.elements)
    control.shape = tuple_shape([*control.shape.elements[:new_index], array.shape])
    loads = {x: b.pass_in(control, x.args[0]) for x in a.loads_in(place)}
    for callee in control.called:
        inner, given = Editor(callee, origin=result.origin), callee.parameters
        local = {x: a.load(given[n], *x.args[1:]) for x, n in loads.items()}
        here, reader = tuple(a.substituted(x, local) for x in at), Reader(inner, variables)
        if inner.users[part := given[number - (not is_loop)]]:
            inner.replace(part, inner.reshape(reader.take(given[whole], here), part.shape.dims))
        if callee in result_bodies(control):
            results = callee.root.operands[:new_index]
            results.append(reader.put(given[whole], here, results[index]))
            results[index] = part if is_loop else inner.op("undefined", shape=result.shape)
            inner.set_operands(callee.root, results)
            callee.root.shape = control.shape
        inner.finish_edits()
    after = b.element(control, new_index)
    b.replace(result, outer.take(after, at))
    b.set_operand(control, number, b.op("undefined", shape=control.operands[number].shape))
    return outer.put(after, at, outer.take(array, at))


def write_outputs_transposed(b: Editor) -> None:
    """A loop writes its outputs in the order in which they are returned, as under `vmap`."""
    for inst in b.live(["transpose"]):
        (x,), order = inst.operands, inst.attrs["dimensions"]
        steps = list(versions(x))
        is_blank = steps[-1].opcode == "undefined" or splat_value(steps[-1]) is not None
        if (
            not (is_blank and x.opcode == "get-tuple-element" and keeps_runs(inst))
            or len(steps) != 2
        ):
            continue
        if len(b.users[x]) == 1 and is_large(x.shape) and inst in kept_arrays(b):
            index, blank = (
                a.any_index(x.shape.dims),
                b.op(steps[-1].opcode, *steps[-1].operands, shape=inst.shape),
            )
            _pass_whole_array(
                b, x, a.flattened([index[axis] for axis in order], inst.shape.dims), blank
            )


def keeps_runs(transpose: Instruction) -> bool:
    """Whether a transpose moves only whole runs of neighbouring elements."""
    shape, last = transpose.shape, transpose.shape.rank - 1
    is_long = shape.dims[last] * shape.dtype.bytes >= MIN_RUN_BYTES
    return is_long and transpose.attrs["dimensions"][last] == last


def _expose(b: Editor, hopeful: Summaries, cone: Sequence[Instruction], base: Instruction) -> bool:
    root, confined = cone[0], Confined()
    hidden = sorted((x for x in cone if x in hopeful.entered), key=hopeful.number)
    terms = [x for x in hidden if value_of(hopeful.of(x).base) is not None]
    steps = [x for x in hidden if x not in terms]
    chain = list(versions(steps[-1])) if steps else [base]
    if base not in chain or not set(steps) <= set(chain):
        return False
    chain = chain[: chain.index(base) + 1]
    for x in terms:
        if operand_behind(x.operands[0], x.attrs["index"]) is None:
            start_from(b, x, hopeful.entered[x][0])
            for branch in x.operands[0].called:
                patch_in_place(inner := Editor(branch, branch.parameters[-1:]))
                inner.finish_edits()
                replay_hidden_updates(inner)
                inner.finish_edits()
    if any(operand_behind(x.operands[0], x.attrs["index"]) is None for x in terms):
        return False
    counts = [elements_written(x) for x in (*terms, *chain[:-1])]
    if (
        None in counts
        or not is_few(sum(filter(None, counts)), root.shape)
        or not all(map(can_replay, terms))
    ):
        return False
    earlier = reachable(chain[:1])
    later = [x for x in reachable([root], earlier) if x not in earlier and is_large(x.shape)]
    if not terms and is_update(root) and without_reshapes(root.operands[0]) is base:
        return False  # It is an update of the base already, and would become the same one again.
    older = dict(zip(chain[1:], undone(b, chain[:-1], chain[0], confined), strict=True))
    read_from(b, later, older)
    for x in terms:
        replayed(b, x, confined)
    b.finish_edits()
    for result, places in confined.items():
        b.summaries.enter(
            result, result.operands[0].operands[1], [p.holds(b, result) for p in places]
        )
    if new := patched(b, root, confined):
        b.replace(root, new)
        for result in confined:
            reads = (
                [x for x, view in uses(b, result) if reads_little(x, view)]
                if result in b.users
                else []
            )
            for read in (x for x in reads if x in b.users):
                values = read_at(
                    b, place_of(b, read), result, [result], Scratch(base, (), confined)
                )
                b.replace(read, as_result_of(b, read, values))
    return new is not None


def add_inside(b: Editor) -> None:
    """Hand an array to the case whose result is added to it, or to the loop that counts in it."""
    for inst in b.live(["add"]):
        for total, result in (inst.operands, inst.operands[::-1]) if is_large(inst.shape) else ():
            if result.opcode != "get-tuple-element" or len(b.users[result]) > 1:
                continue
            control = result.operands[0]
            is_exact = _is_mostly_zero(result) if control.opcode == "case" else _only_counts(result)
            if (
                is_exact
                and can_overwrite(b, total)
                and value_of(b.summaries.of(total).base) is None
            ):
                is_term = (
                    total.opcode == "get-tuple-element"
                    and total.operands[0].opcode == "case"
                    and _is_mostly_zero(total)
                )
                if not (is_term or is_needed_after(b, total, inst) or b.depends(total, control)):
                    start_from(b, result, total)
                    b.replace(inst, result)
                    break


def _only_counts(result: Instruction) -> bool:
    """Whether a loop does nothing to an array of integers but add to it, from zero."""
    loop, index = result.operands[0], result.attrs["index"]
    if (
        loop.opcode != "loop"
        or not result.shape.dtype.is_integer
        or splat_value(loop.operands[index]) != 0
    ):
        return False
    body, condition = loop.attrs["body"], loop.attrs["condition"]
    users, x = body.users(), body.parameters[index]
    while len(users[x]) == 1 and users[x][0].opcode == "add":
        x = users[x][0]
    is_private = users[x] == [body.root] and not condition.users()[condition.parameters[index]]
    return is_private and body.root.operands[index] is x


def start_from(b: Editor, result: Instruction, total: Instruction) -> None:
    control, index = result.operands[0], result.attrs["index"]
    if control.opcode == "loop":
        b.set_operand(control, index, total)
        return
    number = b.pass_in(control, total)
    for branch in control.called:
        inner, term = Editor(branch, origin=result.origin), branch.root.operands[index]
        given = branch.parameters[number]
        inner.set_operand(
            branch.root, index, given if splat_value(term) == 0 else inner.op("add", given, term)
        )
        inner.finish_edits()


def back_up_if_dropped(b: Editor) -> None:
    """JAX puts a slice back only if its index is in range. Save the slice only when it is not."""
    for back in b.live(["dynamic-update-slice"]):
        select = without_reshapes(back.operands[1])
        if select.opcode != "select" or not is_large(select.shape):
            continue
        (test, axes), (changed, kept) = compact(select.operands[0]), select.operands[1:]
        taken, place = without_reshapes(kept), place_of(b, back)
        controls = [x.operands[0] for x in versions(changed) if x.opcode == "get-tuple-element"]
        if (
            axes
            or not controls
            or first_version(changed) is not taken
            or b.depends(test, controls[-1])
        ):
            continue
        if taken.operands[:1] != back.operands[:1] or window_of(taken) != window_of(back):
            continue
        hopeful = place.put(b, back.operands[0], b.reshape(changed, place.dims))
        (saved,) = b.choose(test, ([b.op("undefined", shape=taken.shape)], [taken]), [taken], True)
        b.attach(hopeful, saved)
        restored = place.put(b, hopeful, saved)
        b.replace(back, b.choose(test, ([hopeful], [restored]), fallback=True)[0])
