"""Which instructions touch a few elements of a large array, and the *versions* that they make."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import zip_longest

from insitu.analysis.combiners import identity_of, overwrites, plain_opcode
from insitu.analysis.loops import control_of, result_bodies, trip_count, usual_bodies
from insitu.analysis.registers import is_large, written_parts
from insitu.analysis.subsets import FRACTION
from insitu.hlo import Instruction, Shape
from insitu.hlo.indexing import windows_of
from insitu.hlo.ops import READS, UPDATES

SET = "set"  # the way of combining in which the new element replaces the old
Versions = list[Instruction]


def is_few(elements: float, whole: Shape) -> bool:
    return elements * FRACTION <= whole.size


def way_of(scatter: Instruction) -> str | None:
    """SET, or the one opcode that combines the old and the new."""
    combine = scatter.attrs["to_apply"]
    if overwrites(combine):
        return SET
    return None if identity_of(combine) is None else plain_opcode(combine)


def is_update(inst: Instruction) -> bool:
    if inst.opcode not in UPDATES or not is_large(inst.shape):
        return False
    return inst.opcode != "scatter" or bool(way_of(inst) and windows_of(inst).start_axes)


def reads_little(user: Instruction, x: Instruction) -> bool:
    """Whether it takes a few boxes of a large array."""
    if user.opcode not in READS or not is_large(x.shape) or x in user.operands[1:]:
        return False
    if user.opcode == "slice" and any(r.stride != 1 for r in user.attrs["slice"]):
        return False
    if user.opcode == "gather" and not windows_of(user).start_axes:
        return False
    return is_few(user.shape.size, x.shape)


def operand_behind(result: Instruction, usually: bool = False) -> int | None:
    """The operand of which a result of a loop or a case is a version, whatever its selects choose.

    `usually` leaves out the branches that only rare inputs take.
    """
    control, index, firsts = result.operands[0], result.attrs["index"], set[int | None]()
    bodies = (x for x in result_bodies(control) if not usually or x in usual_bodies(control))
    seen = dict.fromkeys(pending := [body.root.operands[index] for body in bodies])
    for x in pending:
        before = previous_version(x, usually=usually)
        earlier = x.operands[1:] if x.opcode == "select" else [before] if before else []
        if not earlier:
            firsts.add(x.attrs["number"] if x.opcode == "parameter" else None)
        pending += (version for version in earlier if version not in seen)
        seen.update(dict.fromkeys(earlier))
    if (number := firsts.pop()) is None or firsts:
        return None
    return number + 1 if control.opcode == "case" else index if number == index else None


def previous_version(x: Instruction, usually: bool = False) -> Instruction | None:
    if x.opcode == "reshape" or is_update(x):
        return x.operands[0]
    number = operand_behind(x, usually) if control_of(x) else None
    return None if number is None else x.operands[0].operands[number]


def target_of(step: Instruction) -> tuple[Instruction, int]:
    """The instruction that makes a version, and the number of the operand that it changes."""
    return (step.operands[0], operand_behind(step) or 0) if control_of(step) else (step, 0)


def versions(
    x: Instruction, through_control: bool = True, usually: bool = False
) -> Iterator[Instruction]:
    """The array, then what it was before each update or reshape, latest first."""
    version: Instruction | None = x
    while version:
        yield version
        is_last = not through_control and control_of(version)
        version = None if is_last else previous_version(version, usually)


def first_version(x: Instruction, usually: bool = False) -> Instruction:
    *_, first = versions(x, usually=usually)
    return first


def versions_inside(result: Instruction) -> list[Versions]:
    """For each body that gives a result of a loop or a case."""
    bodies = result_bodies(result.operands[0])
    return [list(versions(body.root.operands[result.attrs["index"]])) for body in bodies]


def since_common_version(
    *arrays: Instruction, through_control: bool = True
) -> tuple[Instruction, Versions, Versions] | None:
    """The latest version that two arrays share, and each one's later versions, earliest first."""
    sides: tuple[dict[Instruction, int], ...] = {}, {}
    for pair in zip_longest(*(versions(x, through_control) for x in arrays)):
        for version, own, other in zip(pair, sides, sides[::-1], strict=True):
            if version:
                own[version] = len(own)
            if version in other:
                xs, ys = (list(side)[: side[version]][::-1] for side in sides)
                return version, xs, ys
    return None


def elements_written(*steps: Instruction) -> float:
    """The most that making these versions writes. It is infinite if that is not known."""
    total = 0.0
    for step in steps:
        if control := control_of(step):
            runs = trip_count(control) if control.opcode == "loop" else 1
            chains = versions_inside(step)
            if runs is None or any(chain[-1].opcode != "parameter" for chain in chains):
                return math.inf
            total += max(runs, 1) * max(elements_written(*chain) for chain in chains)
        elif is_update(step):
            total += written_parts(step)[0].shape.size
    return total
