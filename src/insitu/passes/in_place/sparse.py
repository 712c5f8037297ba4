"""Finds arrays that are a constant, or another array, everywhere but at a few places."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np

from insitu import reference
from insitu.analysis.combiners import neutral_number, right_neutral_number
from insitu.hlo import Instruction
from insitu.hlo.shape import Array
from insitu.passes.in_place.chains import since_common_version
from insitu.passes.in_place.editor import Editor, compact, is_elementwise
from insitu.passes.in_place.one_hot import one_hot_mask
from insitu.passes.in_place.places import (
    Place,
    is_few,
    is_update,
    matching_axes,
    padded_place,
    place_of,
    written_size,
)
from insitu.passes.in_place.reading import can_read_through
from insitu.passes.in_place.selectors import Assumed, Selector, evaluate_one

MAX_VISITS = 200
MAX_DEPTH = 24
MAX_PLACES = 12


@dataclass(frozen=True)
class Outline:
    """Outside `places` an array equals `rest`: another array of its size, or one number.

    That holds if each of `provisos`, such as 0 * y, is zero: it is NaN if y is infinite.
    `unmade` are the instructions that lie between the array and its rest.
    """

    rest: Instruction | Array
    places: tuple[Place, ...] = ()
    provisos: tuple[Instruction, ...] = ()
    unmade: frozenset[Instruction] = frozenset()

    def is_number(self, number: float) -> bool:
        return isinstance(self.rest, np.ndarray) and bool(self.rest == number)

    def including(self, inst: Instruction | None, *others: Outline) -> Outline:
        every = (self, *others)
        return Outline(
            self.rest,
            tuple({place: None for outline in every for place in outline.places}),
            tuple({proviso: None for outline in every for proviso in outline.provisos}),
            frozenset([inst] if inst else []).union(*(outline.unmade for outline in every)),
        )


def zero_proviso(b: Editor, inst: Instruction, factor: Instruction) -> list[Instruction] | None:
    """What must be zero for the product or quotient of zero and a factor to be zero."""
    if not inst.shape.dtype.is_float:
        return [] if inst.opcode == "multiply" else None
    source = compact(factor)[0]
    if source.opcode == "constant" and source.shape.size == 1:
        number = float(source.literal.item())
        return [] if np.isfinite(number) and (number or inst.opcode == "multiply") else None
    if source.shape.size > 1 and not is_few(source.shape.size, inst.shape):
        return None
    return [b.op(inst.opcode, b.full(source.shape, 0), source)]


def outline_of(b: Editor, x: Instruction, dense: Container[Instruction] = ()) -> Outline:
    """`dense` are arrays already known to be their own rest."""
    outline = _Outliner(b, dense).of(x, {}, MAX_DEPTH)
    few = is_few(sum(place.size * place.boxes for place in outline.places), x.shape)
    return outline if few and len(outline.places) <= MAX_PLACES else Outline(x)


class _Outliner:
    def __init__(self, b: Editor, dense: Container[Instruction]) -> None:
        self.b, self.dense, self.visits = b, dense, 0

    def of(self, x: Instruction, assumed: Assumed, depth: int) -> Outline:
        self.visits += 1
        if assumed and (selector := Selector.behind(x)) in assumed:
            return Outline(selector.result(x, assumed[selector]))
        if (source := compact(x)[0]).opcode == "constant" and source.shape.size == 1:
            return Outline(source.literal.reshape(()))
        if mask := one_hot_mask(self.b, x):
            return Outline(np.array(mask.elsewhere), (mask.place,), unmade=mask.code)
        if not depth or self.visits > MAX_VISITS or (x in self.dense and not assumed):
            return Outline(x)
        if x.opcode == "broadcast":
            return self.of_broadcast(x, depth - 1)
        if not can_read_through(x):
            return Outline(x)
        if is_elementwise(x):
            return self.of_elementwise(x, assumed, depth - 1) or Outline(x)
        if x.opcode == "pad":
            return self.of_pad(x)
        inner = self.of(x.operands[0], assumed, depth - 1)
        if inner.rest is x.operands[0] or x.opcode == "transpose":
            return Outline(x)
        if x.opcode == "reshape":
            return inner.including(x)
        if not is_few(written_size(x), x.shape):
            return Outline(x)
        return inner.including(x, Outline(x, (place_of(self.b, x),)))

    def of_broadcast(self, x: Instruction, depth: int) -> Outline:
        source, axes = x.operands[0].shape.dims, x.attrs["dimensions"]
        inner, places = self.of(x.operands[0], {}, depth), []
        for place in inner.places:
            matching = matching_axes(place.whole, source) or {}
            moved = matching and place.moved(
                {a: axes[m] for a, m in matching.items()}, x.shape.dims
            )
            places += [moved] if moved else []
        if not isinstance(inner.rest, np.ndarray) or len(places) < len(inner.places):
            return Outline(x)
        return replace(inner, places=tuple(places)).including(x)

    def of_pad(self, pad: Instruction) -> Outline:
        filler, place = pad.operands[1], padded_place(self.b, pad)
        if filler.opcode != "constant" or not place:
            return Outline(pad)
        return Outline(filler.literal, (place,)).including(pad)

    def of_elementwise(self, x: Instruction, assumed: Assumed, depth: int) -> Outline | None:
        if x.opcode == "select":
            test = self.of(x.operands[0], assumed, depth)
            if not isinstance(test.rest, np.ndarray):
                return self.by_cases(x, x.operands[0], assumed, depth)
            chosen, other = x.operands[1:] if test.rest else x.operands[:0:-1]
            unused = Outline(other, unmade=_elementwise_code(other, depth))
            return self.of(chosen, assumed, depth).including(x, test, unused)
        given = [self.of(operand, assumed, depth) for operand in x.operands]
        if known := self.folded(x, given):
            return known
        behind = _a_test_behind(x, assumed, depth) if x.opcode == "add" else None
        return self.by_cases(x, behind, assumed, depth) if behind else None

    def folded(self, x: Instruction, given: list[Outline]) -> Outline | None:
        numbers = [o.rest for o in given if isinstance(o.rest, np.ndarray)]
        if len(numbers) == len(given) and reference.can_evaluate(x):
            return Outline(evaluate_one(x, numbers)).including(x, *given)
        if len(given) != 2:
            return None
        for n, (known, other) in enumerate((given, given[::-1])):
            neutral = (neutral_number, right_neutral_number)[n](x.opcode, x.shape.dtype)
            if neutral is not None and known.is_number(neutral):
                return other.including(x, known)
            if known.is_number(0) and x.opcode in ("multiply", "divide")[: 2 - n]:
                provisos = zero_proviso(self.b, x, x.operands[1 - n])
                if provisos is not None:
                    return known.including(x, Outline(x, provisos=tuple(provisos)))
            if x.shape.dtype.kind == "pred" and x.opcode in ("and", "or"):
                if isinstance(known.rest, np.ndarray):  # It is not neutral, so it absorbs.
                    return known.including(x)
        return None

    def by_cases(
        self, x: Instruction, test: Instruction, assumed: Assumed, depth: int
    ) -> Outline | None:
        """The outline that the array has whatever the selector behind a test is."""
        selector, merged = Selector.behind(test), None
        for number in () if selector in assumed else selector.numbers():
            outline = self.of(x, {**assumed, selector: number}, depth)
            merged = self.either(merged, outline) if merged else outline
            if not merged or outline.rest is x:
                return None
        return merged and merged.including(x)

    def either(self, one: Outline, other: Outline) -> Outline | None:
        if isinstance(one.rest, np.ndarray) or isinstance(other.rest, np.ndarray):
            same = isinstance(other.rest, np.ndarray) and one.is_number(other.rest.item())
            return one.including(None, other) if same else None
        found = since_common_version(one.rest, other.rest, MAX_PLACES)
        if not found:
            return None
        steps = found[1] + found[2]
        places = tuple(place_of(self.b, step) for step in steps if is_update(step))
        return Outline(found[0], places, unmade=frozenset(steps)).including(None, one, other)


def _a_test_behind(x: Instruction, assumed: Assumed, depth: int) -> Instruction | None:
    """A predicate that selects between terms of a sum, as in the gradient of a `select`."""
    pending = [x]
    for _ in range(depth):
        if not pending:
            break
        term = pending.pop()
        if term.opcode == "select" and Selector.behind(term.operands[0]) not in assumed:
            return term.operands[0]
        if term.opcode in ("add", "select"):
            pending += term.operands[-2:]
        elif is_update(term):
            pending.append(term.operands[0])
    return None


def _elementwise_code(x: Instruction, depth: int) -> frozenset[Instruction]:
    found, level = set(), {x}
    for _ in range(depth // 3):
        level = {inst for inst in level if is_elementwise(inst) and inst not in found}
        found |= level
        level = {operand for inst in level for operand in inst.operands}
    return frozenset(found)
