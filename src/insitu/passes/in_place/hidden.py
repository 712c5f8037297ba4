"""Sparse steps that run inside a loop or a case: on a view, on zeros, or beside the old array.

A *hopeful* summary takes each such result for what the control was given. Where that makes an array
a version of an earlier one, the control is changed so that the true summary does too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from insitu.analysis.elements import value_of
from insitu.analysis.loops import control_of, state_size
from insitu.analysis.registers import is_large
from insitu.analysis.summaries import Summaries
from insitu.analysis.updates import (
    elements_written,
    is_few,
    previous_version,
    target_of,
    versions,
    versions_inside,
)
from insitu.hlo import Instruction
from insitu.hlo.ir import reachable
from insitu.passes.control import pass_in
from insitu.passes.editor import Editor
from insitu.passes.fallbacks import can_test_first, test_first
from insitu.passes.in_place.chains import alike_descendants, can_take_over, kept_arrays
from insitu.passes.in_place.hoisting import hoist_writes
from insitu.passes.in_place.patches import dying, latest_version
from insitu.passes.in_place.undoing import late_uses, read_undone
from insitu.passes.patterns import splat_value, without_reshapes


class HiddenUpdate(NamedTuple):
    """`root` is a version of `base`, if some controls' `results` are versions of their inputs."""

    hopeful: Summaries
    root: Instruction
    results: list[Instruction]  # earliest first
    base: Instruction


def hopeful_summaries(b: Editor, usually: bool = False) -> Summaries:
    hopeful = Summaries(b.summaries.ranges)
    hopeful.exact = b.summaries.exact
    for x in b.live(["get-tuple-element"]):
        if is_large(x.shape) and (control := control_of(x)):
            if before := previous_version(x, usually):
                hopeful.entered[x] = before
            elif control.opcode == "case" and is_mostly_zero(x):
                hopeful.entered[x] = b.full(x.shape, 0)
    return hopeful if hopeful.entered else b.summaries


def is_mostly_zero(result: Instruction) -> bool:
    """Of a case."""
    pairs = zip(result.operands[0].called, versions_inside(result), strict=True)
    return all(
        any(splat_value(x) == 0 for x in reachable([last]))
        and value_of(hopeful_summaries(Editor(branch)).of(last).base) == 0
        for branch, (last, *_) in pairs
    )


def each_hidden_update(b: Editor, change: Callable[[Editor, HiddenUpdate], bool]) -> None:
    hopeful, tried = hopeful_summaries(b, usually=True), set[Instruction]()
    while hopeful.entered:
        kept = kept_arrays(b)
        for root in (x for x in alike_descendants(b, hopeful.entered) if x in kept - tried):
            tried.add(root)
            if not (base := latest_version(hopeful, root)):
                continue
            cone = {visit.array for visit in hopeful.visits(root, base)}
            hidden = sorted(cone & hopeful.entered.keys(), key=hopeful.number)
            unmade = {*cone, *dying(b, root, base), *(x.operands[0] for x in hidden)}
            if hidden and can_take_over(b, base, root, unmade):
                if change(b, HiddenUpdate(hopeful, root, hidden, base)):
                    b.finish_edits()
                    tried.remove(root)
                    hopeful = hopeful_summaries(b, usually=True)
                    break
        else:
            return


def expose_updates(b: Editor) -> None:
    for result in b.live(["get-tuple-element"]):  # A loop that reads the array as it was at first
        if is_large(result.shape) and (old := previous_version(result)) and b.can_overwrite(old):
            loop, is_sparse = result.operands[0], is_few(elements_written(result), old.shape)
            is_read = loop.opcode == "loop" and old in loop.operands[state_size(loop) :]
            if is_read and is_sparse and can_take_over(b, old, result):
                hoist_writes(b, result)
    b.finish_edits()
    each_hidden_update(b, _expose)


def _expose(b: Editor, update: HiddenUpdate) -> bool:
    """One line of steps stays on the base, and is undone for the rest. Others become updates."""
    hopeful, root, hidden, base = update
    if terms := [x for x in hidden if not previous_version(x, usually=True)]:
        for x in terms:
            _start_from(b, x, hopeful.entered[x])
        return True
    lines, first = (list(versions(x, usually=True)) for x in hidden[::-1]), without_reshapes(base)
    chain = next((line[: line.index(first) + 1] for line in lines if first in line), [first])
    apart, earlier = [x for x in hidden if x not in chain], reachable(chain[:1])
    later = [x for x in reachable([root], earlier) if x not in earlier and is_large(x.shape)]
    if not apart and not late_uses(b, later, chain):
        return False
    if controls := [x.operands[0] for x in hidden if can_test_first(x.operands[0])]:
        test_first(b, root, base, controls)
        return root not in b.users
    if not is_few(elements_written(*apart, *chain[:-1]), root.shape):
        return False
    is_hoisted = any(hoist_writes(b, x, first) for x in apart[::-1])
    return is_hoisted if apart else read_undone(b, later, chain)


def _start_from(b: Editor, result: Instruction, zeros: Instruction) -> None:
    """Make each branch of a case start from these zeros, or else add its result to them."""
    case, index = result.operands[0], result.attrs["index"]
    number = pass_in(b, case, zeros)
    for branch, (*steps, start) in zip(case.called, versions_inside(result), strict=True):
        with b.inside(branch) as inner:
            given, term = branch.parameters[number], branch.root.operands[index]
            if steps and splat_value(start) == 0:
                inner.set_operand(*target_of(steps[-1]), inner.reshape(given, start.shape.dims))
            else:
                new = given if splat_value(term) == 0 else inner.op("add", given, term)
                inner.set_operand(branch.root, index, new)
