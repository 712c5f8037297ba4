"""Follows an array back through the instructions that change it in place."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import islice, zip_longest

from insitu.analysis.loops import has_bodies, result_bodies, trip_count, usual_bodies
from insitu.analysis.registers import is_large
from insitu.analysis.summaries import has_index_rule
from insitu.hlo import Instruction, Kind, kind_of
from insitu.hlo.ir import in_order
from insitu.hlo.ops import FILLS
from insitu.passes.editor import Editor
from insitu.passes.in_place.places import is_few, is_read, is_update, written_size
from insitu.passes.patterns import splat_value, without_reshapes


def operand_behind(control: Instruction, index: int, usually: bool = False) -> int | None:
    """The operand that a result of a loop or a case is, but for the updates made to it.

    `usually` leaves out the branches that only rare inputs take.
    """
    bodies = (x for x in result_bodies(control) if not usually or x in usual_bodies(control))
    firsts = (x for body in bodies for x in _sources(body.root.operands[index], usually))
    numbers = {x.attrs["number"] if x.opcode == "parameter" else None for x in firsts}
    number = numbers.pop()
    if numbers or number is None:
        return None
    if control.opcode == "loop":
        return index if number == index else None
    return int(number) + 1


def _sources(top: Instruction, usually: bool) -> Iterator[Instruction]:
    """The arrays that it is a version of, whichever side each select on the way takes."""
    pending, seen = [top], {top}
    while pending:
        x = pending.pop()
        before = previous_version(x, True, usually)
        earlier = x.operands[1:] if x.opcode == "select" else [before] if before else []
        if not earlier:
            yield x
        pending += (version for version in earlier if version not in seen)
        seen.update(earlier)


def previous_version(
    x: Instruction, through_control: bool = True, usually: bool = False
) -> Instruction | None:
    if x.opcode == "reshape" or is_update(x):
        return x.operands[0]
    if through_control and x.opcode == "get-tuple-element":
        control = x.operands[0]
        if has_bodies(control):
            number = operand_behind(control, x.attrs["index"], usually)
            return None if number is None else control.operands[number]
    return None


def versions(x: Instruction, through_control: bool = True) -> Iterator[Instruction]:
    """The array, then what it was before each update or reshape, latest first."""
    version: Instruction | None = x
    while version:
        yield version
        version = previous_version(version, through_control)


def first_version(x: Instruction) -> Instruction:
    *_, first = versions(x)
    return first


def is_sparse_step(old: Instruction, new: Instruction) -> bool:
    *steps, first = versions(new)
    return first is old and all(is_few(written_size(x), x.shape) for x in steps if is_update(x))


def is_built_on_zeros(x: Instruction) -> bool:
    """Whether a loop or a case makes it from zeros. More terms would hide that it is sparse."""
    for each in in_order([x], _terms_of):
        if each.opcode == "get-tuple-element" and has_bodies(control := each.operands[0]):
            starts = (
                [body.root for body in control.called] if control.opcode == "case" else [control]
            )
            if any(
                splat_value(first_version(y.operands[each.attrs["index"]])) == 0 for y in starts
            ):
                return True
    return False


def _terms_of(x: Instruction) -> list[Instruction]:
    return (
        x.operands
        if x.opcode in ("add", "subtract")
        else [*filter(None, [previous_version(x, False)])]
    )


def elements_written(version: Instruction) -> int | None:
    """The most that making it from the previous version writes, if that is known in advance."""
    if version.opcode != "get-tuple-element":
        return written_size(version) if is_update(version) else 0
    control, most = version.operands[0], 0
    runs = trip_count(control) if control.opcode == "loop" else 1
    for body in result_bodies(control):
        *steps, first = versions(body.root.operands[version.attrs["index"]])
        counts = list(map(elements_written, steps))
        if runs is None or None in counts or first.opcode != "parameter":
            return None
        most = max(most, runs * sum(filter(None, counts)))
    return most


def since_common_version(
    x: Instruction, y: Instruction, limit: int, through_control: bool = False
) -> tuple[Instruction, list[Instruction], list[Instruction]] | None:
    """The latest version that two arrays share, and each one's later versions, earliest first."""
    xs: list[Instruction] = []
    ys: list[Instruction] = []
    pairs = zip_longest(versions(x, through_control), versions(y, through_control))
    for one, other in islice(pairs, limit):
        xs += [one] if one else []
        ys += [other] if other else []
        if common := one if one in ys else other if other in xs else None:
            return common, xs[: xs.index(common)][::-1], ys[: ys.index(common)][::-1]
    return None


def uses(b: Editor, x: Instruction) -> list[tuple[Instruction, Instruction]]:
    """Each user of an array or of a reshape of it, with the one of those that it uses."""
    found, views = [], [x]
    while views:
        view = views.pop()
        for user in dict.fromkeys(b.users[view]):
            if user.opcode == "reshape":
                views.append(user)
            else:
                found.append((user, view))
    return found


def reads_little(user: Instruction, x: Instruction) -> bool:
    return is_read(user) and x not in user.operands[1:]


def can_overwrite(b: Editor, x: Instruction) -> bool:
    """Whether the array's memory is the computation's own. Other uses may still need it."""
    x = without_reshapes(x)
    if x.opcode == "parameter":
        return x in b.owned
    return x.opcode not in FILLS


def is_needed_after(
    b: Editor, x: Instruction, write: Instruction, ignored: Collection[Instruction] = ()
) -> bool:
    """Whether something else wants the whole array once `write` has run, or to overwrite it."""
    for user, view in uses(b, without_reshapes(x)):
        if user is write or user in ignored or reads_little(user, view) or user.opcode == "select":
            continue
        is_rival = kind_of(user) is Kind.UPDATE and user.operands[0] is view
        if is_rival or user is b.computation.root or b.depends(user, write):
            return True
    return False


def alike_descendants(b: Editor, sources: Collection[Instruction]) -> Iterator[Instruction]:
    """What is made from some arrays without a fold, and is as large as one that is stored."""
    stored = (
        x
        for x in b.live()
        if x in b.owned or kind_of(x) is Kind.UPDATE or x.opcode == "get-tuple-element"
    )
    sizes = {(x.shape.size, x.shape.dtype) for x in stored if is_large(x.shape)}
    found = set(sources)
    for inst in b.computation.instructions:
        if is_large(inst.shape) and has_index_rule(inst) and not found.isdisjoint(inst.operands):
            if kind_of(inst) is not Kind.REDUCTION and not is_read(inst):
                found.add(inst)
    alike = (x for x in b.live() if x in found and (x.shape.size, x.shape.dtype) in sizes)
    return (x for x in alike if x.opcode != "reshape" and has_index_rule(x))


def kept_arrays(b: Editor) -> set[Instruction]:
    """The large arrays whose elements go on to be the computation's results."""
    kept = {b.computation.root}
    for inst in b.live(backwards=True):
        if inst in kept and kind_of(inst) not in (Kind.REDUCTION, Kind.WHOLE) and not is_read(inst):
            kept.update(x for x in inst.operands if is_large(x.shape) or x.shape.is_tuple)
    return kept
