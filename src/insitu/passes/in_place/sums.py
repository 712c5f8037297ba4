"""Sums of an array and of arrays that are mostly zero, which gradients of reads produce.

x + update(zeros, u, i) is update(x, slice(x, i) + u, i), and likewise for `pad` and `scatter`. A
term that a loop or a branch builds from zeros is built on x instead.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from insitu.analysis.loops import has_bodies, state_size
from insitu.analysis.registers import is_large
from insitu.hlo import Computation, Instruction
from insitu.passes.in_place.chains import can_overwrite, is_needed_after
from insitu.passes.in_place.editor import Editor
from insitu.passes.in_place.places import (
    SET,
    Write,
    is_update,
    padded_place,
    write_of,
    written_size,
)
from insitu.passes.in_place.reading import Reader
from insitu.passes.in_place.sparse import zero_proviso
from insitu.passes.patterns import splat_value

MAX_DEPTH = 32
MAX_TERMS = 64


@dataclass
class _Terms:
    """An array that is zeros with `writes` added, if the provisos are zero."""

    writes: list[Write] = field(default_factory=list)
    provisos: list[Instruction] = field(default_factory=list)
    code: set[Instruction] = field(default_factory=set)  # the instructions that it is made by

    def __add__(self, other: _Terms) -> _Terms:
        return _Terms(
            self.writes + other.writes, self.provisos + other.provisos, self.code | other.code
        )

    def mapped(self, change: Callable[[Write], Instruction]) -> _Terms:
        return replace(self, writes=[replace(w, values=change(w)) for w in self.writes])


def _is_zero(x: Instruction) -> bool:
    return bool(splat_value(x) == 0)


def _terms_of(b: Editor, x: Instruction, depth: int = MAX_DEPTH) -> _Terms | None:
    if _is_zero(x):
        return _Terms(code={x})
    terms = _own_terms(b, x, depth - 1) if depth else None
    return terms + _Terms(code={x}) if terms and len(terms.writes) <= MAX_TERMS else None


def _own_terms(b: Editor, x: Instruction, depth: int) -> _Terms | None:
    opcode, operands = x.opcode, x.operands
    if opcode == "reshape":
        return _terms_of(b, operands[0], depth)
    if opcode == "pad":
        return _padded_term(b, x)
    if is_update(x):
        before = _terms_of(b, operands[0], depth) if written_size(x) < x.shape.size else None
        write = before and write_of(b, x)
        if not before or not write:
            return None
        is_first = write.way == SET and write.place.boxes == 1 and not before.writes
        return (
            before + _Terms([replace(write, way="add")]) if is_first or write.way == "add" else None
        )
    if opcode == "negate":
        return _negated(b, _terms_of(b, operands[0], depth))
    if opcode in ("add", "subtract"):
        right = _terms_of(b, operands[1], depth // 2)
        left = right and _terms_of(b, operands[0], depth)
        right = _negated(b, right) if opcode == "subtract" else right
        return left + right if left and right else None
    if opcode == "select":
        return _selected_terms(b, x, depth // 2)
    return _scaled_terms(b, x, depth) if opcode in ("multiply", "divide") else None


def _negated(b: Editor, terms: _Terms | None) -> _Terms | None:
    return terms and terms.mapped(lambda write: b.map("negate", write.values))


def _padded_term(b: Editor, pad: Instruction) -> _Terms | None:
    (x, filler), place = pad.operands, padded_place(b, pad)
    return _Terms([Write(place, x, "add")]) if place and _is_zero(filler) else None


def _selected_terms(b: Editor, select: Instruction, depth: int) -> _Terms | None:
    def masked(write: Write, order: int) -> Instruction:
        sides = write.values, b.full(write.values.shape, 0)
        return b.map("select", Reader(b, write.place).read(test), *sides[::order])

    test = select.operands[0]
    first, second = (_terms_of(b, side, depth) for side in select.operands[1:])
    if not first or not second or test.shape.dims != select.shape.dims:
        return None
    return first.mapped(lambda w: masked(w, 1)) + second.mapped(lambda w: masked(w, -1))


def _scaled_terms(b: Editor, x: Instruction, depth: int) -> _Terms | None:
    sparse, factor = x.operands
    if x.opcode == "multiply" and sparse.opcode == "broadcast":
        sparse, factor = factor, sparse
    terms = _terms_of(b, sparse, depth)
    provisos = zero_proviso(b, x, factor) if terms else None
    if not terms or provisos is None:
        return None
    scaled = terms.mapped(lambda w: b.map(x.opcode, w.values, Reader(b, w.place).read(factor)))
    return scaled + _Terms(
        provisos=provisos, code={factor} if factor.opcode == "broadcast" else set()
    )


def add_sparse_terms(
    b: Editor, inst: Instruction
) -> tuple[Instruction, list[Instruction], set[Instruction]] | None:
    """The sum as updates, the provisos for that, and the code that it replaces."""
    if inst.opcode not in ("add", "subtract") or inst.shape.dtype.kind == "pred":
        return None
    orders = [inst.operands, inst.operands[::-1]][: 1 + (inst.opcode == "add")]
    for total, sparse in orders:
        terms = _terms_of(b, sparse) if can_overwrite(b, total) else None
        terms = _negated(b, terms) if inst.opcode == "subtract" else terms
        if not terms or _terms_of(b, total) or is_needed_after(b, total, inst):
            continue
        for write in terms.writes:
            total = write.onto(b, b.reshape(total, write.place.whole))
        return b.reshape(total, inst.shape.dims), terms.provisos, terms.code
    return None


def accumulate_inside(b: Editor) -> None:
    """Hand the running total to each loop or case whose mostly zero result is added to it."""
    for inst in b.live(["add"], backwards=True):
        if not is_large(inst.shape) or inst.shape.dtype.kind == "pred":
            continue
        addends = _addends(b, inst)
        inner = [x for x in addends if _is_built_on_zeros(x) and len(b.users[x]) == 1]
        if not inner:
            continue
        sparse = [x for x in addends if x not in inner and _terms_of(b, x)]
        dense = [x for x in addends if x not in inner and x not in sparse]
        if len(dense) != 1 or not can_overwrite(b, dense[0]) or is_needed_after(b, dense[0], inst):
            continue
        chain = dense + sorted(inner, key=lambda x: b.position.get(x.operands[0], 0))
        pairs = ((x, y) for n, y in enumerate(chain) for x in chain[:n])
        if any(b.depends(x, y.operands[0]) for x, y in pairs):
            continue
        total = chain[0]
        for result in chain[1:]:
            _start_from(b, result, total)
            total = result
        for term in sparse:
            total = b.op("add", total, term)
        b.replace(inst, total)


def _addends(b: Editor, top: Instruction) -> list[Instruction]:
    found, pending = list[Instruction](), list(top.operands)
    while pending and len(found) + len(pending) <= MAX_TERMS:
        x = pending.pop()
        if x.opcode == "add" and len(b.users[x]) == 1:
            pending += x.operands
        else:
            found.append(x)
    return found + pending


def _is_built_on_zeros(x: Instruction) -> bool:
    """Whether it is a result of a loop or a case that does nothing but add sparse terms to it."""
    control = x.operands[0] if x.opcode == "get-tuple-element" else x
    if control is x or not has_bodies(control):
        return False
    index = x.attrs["index"]
    if control.opcode == "case":
        return all(_adds_sparse_terms(branch, index, None) for branch in control.called)
    condition, body = control.attrs["condition"], control.attrs["body"]
    assert index < state_size(control)
    if not _is_zero(control.operands[index]) or condition.users()[condition.parameters[index]]:
        return False
    return _adds_sparse_terms(body, index, body.parameters[index])


def _adds_sparse_terms(body: Computation, index: int, total: Instruction | None) -> bool:
    b, result = Editor(body), body.root.operands[index]
    addends = _addends(b, result) if result.opcode == "add" else [result]
    if total and (total not in addends or len(b.users[total]) > 1 or len(b.users[result]) > 1):
        return False
    return all(x is total or _terms_of(b, x) or _is_built_on_zeros(x) for x in addends)


def _start_from(b: Editor, result: Instruction, total: Instruction) -> None:
    control, index = result.operands[0], result.attrs["index"]
    if control.opcode == "loop":
        b.set_operand(control, index, total)
        return
    number = b.pass_in(control, total)
    for branch in control.called:
        inner = Editor(branch)
        inner.origin, term = result.origin, branch.root.operands[index]
        given = branch.parameters[number]
        inner.set_operand(
            branch.root, index, given if _is_zero(term) else inner.op("add", given, term)
        )
        inner.finish_edits()
