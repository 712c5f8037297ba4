"""A slice that is taken, updated and put back is a small update of the array that it is from."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate, combinations

from insitu.analysis.access import window_of
from insitu.analysis.registers import is_large
from insitu.hlo import Instruction
from insitu.hlo.shape import Dims
from insitu.passes.in_place.chains import (
    can_overwrite,
    first_version,
    is_needed_after,
    kept_arrays,
    versions,
)
from insitu.passes.in_place.editor import Editor, compact
from insitu.passes.in_place.places import (
    Place,
    Write,
    box,
    is_few,
    is_update,
    matching_axes,
    place_of,
    write_of,
    written_size,
)
from insitu.passes.in_place.views import pass_whole_array
from insitu.passes.patterns import real_axes, without_reshapes

MAX_SLICES = 256


@dataclass(frozen=True)
class Round:
    """A slice, the steps that change it (earliest first), and the update that puts it back."""

    taken: Instruction
    steps: list[Instruction]
    back: Instruction


def round_of(back: Instruction) -> Round | None:
    """The slice need not be from the array that it is put into."""
    if back.opcode != "dynamic-update-slice" or not is_large(back.operands[1].shape):
        return None
    *later, taken = versions(back.operands[1])
    if taken.opcode not in ("slice", "dynamic-slice") or taken.operands[0].shape != back.shape:
        return None
    steps = [step for step in reversed(later) if step.opcode != "reshape"]
    if window_of(taken) != window_of(back):
        return None
    if not all(is_few(written_size(step), step.shape) for step in steps if is_update(step)):
        return None
    return Round(taken, steps, back)


def update_through_slices(b: Editor) -> None:
    for inst in b.live(["dynamic-update-slice"], backwards=True):
        rounds = _rounds_ending_in(b, inst)
        source = rounds[0].taken.operands[0] if rounds else inst
        if not rounds or not can_overwrite(b, source):
            continue
        steps = [(step, each) for each in rounds for step in each.steps]
        makers = [step if is_update(step) else step.operands[0] for step, _ in steps]
        if len(set(makers)) < len(makers) or not all(maker in b.position for maker in makers):
            continue
        if not all(_can_widen(b, step, each) for step, each in steps):
            continue
        places = {each.back: place_of(b, each.back) for each in rounds}
        for n in sorted(range(len(steps)), key=lambda n: b.position[makers[n]]):
            step, each = steps[n]
            source = _widen(b, step, places[each.back], source)
        b.replace(inst, source)


def _rounds_ending_in(b: Editor, last: Instruction) -> list[Round]:
    """Rounds that take disjoint slices from one array, and put them back one after another."""
    rounds: list[Round] = []
    while len(rounds) < MAX_SLICES and (found := round_of(last)):
        rounds.append(found)
        last = last.operands[0]
        if found.taken.operands[0] is not rounds[0].taken.operands[0]:
            break
        if last is found.taken.operands[0]:
            return (
                rounds
                if all(_are_apart(x.back, y.back) for x, y in combinations(rounds, 2))
                else []
            )
        if len(b.users[last]) > 1:
            break
    return []


def _are_apart(one: Instruction, other: Instruction) -> bool:
    first, second = window_of(one), window_of(other)
    assert first
    assert second
    return any(
        isinstance(x, int) and isinstance(y, int) and (x + m <= y or y + n <= x)
        for x, m, y, n in zip(*first, *second, strict=True)
    )


def _seen_as(window: Place, dims: Dims) -> tuple[Place, dict[int, int]] | None:
    """The window of a reshaped array in which a slice has these dimensions, and where they go."""
    if (axes := matching_axes(dims, window.sizes)) is not None:
        return window, axes
    outer = real_axes(window.sizes)[0]
    if window.sizes[outer:] != window.whole[outer:]:
        return None
    seen = box(
        window.whole[:outer] + dims, (1,) * outer + dims, dict(enumerate(window.starts[:outer]))
    )
    return seen, {axis: outer + axis for axis in real_axes(dims)}


def _can_widen(b: Editor, step: Instruction, each: Round) -> bool:
    if not is_update(step):
        return True
    found = _seen_as(place_of(b, each.back), step.shape.dims)
    if not found:
        return False
    window, axes = found
    return not any(window.greatest(axes[a]) for a in place_of(b, step).batching if a in axes)


def _widen(b: Editor, step: Instruction, window: Place, array: Instruction) -> Instruction:
    """Do to the whole array what a step does to its slice. Returns the array after that."""
    b.origin = step.origin
    if not is_update(step):
        return pass_whole_array(b, step, window, array)
    write = _widened(b, write_of(b, step), window)
    array = b.reshape(write.onto(b, b.reshape(array, write.place.whole)), window.whole)
    b.replace(step, b.reshape(window.take(b, array), step.shape.dims))
    return array


def _widened(b: Editor, write: Write, window: Place) -> Write:
    inner, found = write.place, _seen_as(window, write.place.whole)
    assert found
    window, axes = found
    sizes = [1] * len(window.whole)
    starts = [window.start(b, axis) for axis in range(len(sizes))]
    starts = [start and b.broadcast(start, inner.batch) for start in starts]
    for axis, outer in axes.items():
        sizes[outer], offset, start = inner.sizes[axis], starts[outer], inner.start(b, axis)
        starts[outer] = b.map("add", offset, start) if offset and start else offset or start
    # A batching axis of size 1 has no axis in the whole array to run in step with.
    batch = (
        *(n for a, n in zip(inner.batching, inner.batch, strict=False) if a in axes),
        inner.boxes,
    )
    batch = batch if inner.batch else ()
    given = tuple(start and b.reshape(start, batch) for start in starts)
    batching = tuple(axes[axis] for axis in inner.batching if axis in axes)
    place = Place(window.whole, tuple(sizes), given, batch, batching, inner.drops)
    moving = [axis for axis, start in enumerate(inner.starts) if start]
    if inner.drops and any(a not in axes or window.greatest(axes[a]) for a in moving):
        place = place.only_where(b, b.reshape(inner.fits(b), batch))
    return replace(write, place=place, values=b.reshape(write.values, place.dims))


def restack_in_place(b: Editor) -> None:
    """A concatenation of an array's own slices, each changed a little, puts them back.

    A few new elements may lie between them, such as a boundary.
    """
    kept = None
    for inst in b.live(["concatenate"]):
        source = _restacked_array(inst) if is_large(inst.shape) else None
        if not source or not can_overwrite(b, source) or is_needed_after(b, source, inst):
            continue
        kept = kept or kept_arrays(b)
        if inst in kept:
            (axis,), array = inst.attrs["dimensions"], source
            for part, offset in zip(inst.operands, _offsets(inst), strict=False):
                place = box(inst.shape.dims, part.shape.dims, {axis: b.index(offset)})
                if part.opcode != "slice" or _array_sliced(inst, part, offset) is not source:
                    array = place.put(b, array, part)
            b.replace(inst, array)


def _offsets(concatenation: Instruction) -> list[int]:
    (axis,) = concatenation.attrs["dimensions"]
    return [0, *accumulate(part.shape.dims[axis] for part in concatenation.operands)]


def _array_sliced(whole: Instruction, part: Instruction, offset: int) -> Instruction | None:
    """The array from whose same place a part of a concatenation was taken."""
    taken, (axis,) = first_version(part), whole.attrs["dimensions"]
    starts = tuple(offset * (a == axis) for a in range(whole.shape.rank))
    is_same = taken.opcode == "slice" and window_of(taken) == (starts, part.shape.dims)
    return taken.operands[0] if is_same and taken.operands[0].shape == whole.shape else None


def _restacked_array(inst: Instruction) -> Instruction | None:
    sizes = Counter[Instruction | None]()
    for part, offset in zip(inst.operands, _offsets(inst), strict=False):
        sizes[_array_sliced(inst, part, offset)] += part.shape.size
    ((source, size),) = sizes.most_common(1)
    return source if is_few(inst.shape.size - size, inst.shape) else None


def back_up_if_dropped(b: Editor) -> None:
    """JAX puts a slice back only if its index is in range. Save the slice only when it is not."""
    for back in b.live(["dynamic-update-slice"]):
        select = without_reshapes(back.operands[1])
        if select.opcode != "select" or not is_large(select.shape):
            continue
        (test, axes), (changed, kept) = compact(select.operands[0]), select.operands[1:]
        taken, place = without_reshapes(kept), place_of(b, back)
        hopeful = place.put(b, back.operands[0], b.reshape(changed, place.dims))
        found = None if axes else round_of(hopeful)
        if not found or found.taken is not taken or taken.operands[0] is not back.operands[0]:
            continue
        makers = [step if is_update(step) else step.operands[0] for step in found.steps]
        if not makers or b.depends(test, makers[0]):
            continue
        (saved,) = b.choose(test, ([b.op("undefined", shape=taken.shape)], [taken]), [taken], True)
        b.attach(hopeful, saved)
        b.replace(
            back, b.choose(test, ([hopeful], [place.put(b, hopeful, saved)]), fallback=True)[0]
        )
