"""Moves a small array into memory if a loop only reads and writes it at computed places.

Registers cannot be indexed, so there each read would wait for the write before it, wherever that
was. The array becomes the first row of one that is large, which keeps the meaning of every index.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter

from insitu.analysis.loops import has_bodies, passed_operands, result_bodies, state_size, trip_count
from insitu.analysis.registers import SMALL_ELEMENTS, is_large, is_small
from insitu.hlo import Builder, Computation, Instruction, Module, Shape
from insitu.hlo.attributes import Range
from insitu.hlo.indexing import windows_of
from insitu.hlo.ir import callees_first, with_callees
from insitu.hlo.ops import READS, UPDATES, WITH_BODIES, has_effect
from insitu.passes.editor import Editor

MIN_TRIPS = 32  # Shorter loops may be unrolled, and then their places are known.
MAX_GUARDED_UPDATES = 4
MIN_ELEMENTS = 5  # Masks on fewer cost no more than memory does.

Users = dict[Instruction, list[Instruction]]


class _UsedWhole(Exception):
    """Something other than one chain of updates, and reads beside it, uses the array."""


@dataclass
class _Chain:
    """Each version of an array that is written over, and what does that."""

    users: dict[Computation, Users]
    writers: dict[Instruction, Instruction] = field(default_factory=dict)
    updates: list[Instruction] = field(default_factory=list)

    def through(self, control: Instruction, n: int) -> int | None:
        """Which result of a loop or a case its `n`th argument becomes, unless it is only read."""
        ends = {body: self.within(body, body.parameters[n]) for body in control.called}
        results = {ends.pop(body) for body in result_bodies(control)}
        if len(results) > 1 or any(end is not None for end in ends.values()):
            raise _UsedWhole
        if control.opcode == "loop" and results != {n if n < state_size(control) else None}:
            raise _UsedWhole
        return results.pop()

    def within(self, computation: Computation, x: Instruction) -> int | None:
        """Which result the parameter x becomes, unless it is only read."""
        users = self.users[computation]
        while True:
            guard, first = _guard_of(x, users)
            others = [user for user in users[x] if user not in (guard, first)]
            following = [y for user in others if (y := self.after(x, user, users))]
            if guard and first:
                self.writers[x] = guard
                self.updates.append(first)
                following.append(guard)
            if x is computation.root or len(following) > 1:
                raise _UsedWhole
            if not following:
                if x.opcode != "parameter":  # A version that is dropped needs a copy to be made in.
                    raise _UsedWhole
                return None
            if following[0].opcode == "tuple":
                if following[0] is not computation.root:
                    raise _UsedWhole
                return following[0].operands.index(x)
            x = following[0]

    def after(self, x: Instruction, user: Instruction, users: Users) -> Instruction | None:
        """The next version, or the tuple that the last one ends in. A read has neither."""
        if user.opcode == "tuple":
            return user
        if user.operands.count(x) > 1:
            raise _UsedWhole
        if has_bodies(user):
            end = self.through(user, passed_operands(user).index(x))
            if end is None:
                return None
            elements = [y for y in users[user] if y.attrs.get("index", end) == end]
            if [y.opcode for y in elements] != ["get-tuple-element"]:
                raise _UsedWhole
            self.writers[x] = user
            return elements[0]
        is_access = user.opcode in (*READS, *UPDATES) and not user.shape.is_tuple
        if not is_access or user.operands[0] is not x:
            raise _UsedWhole
        if user.opcode not in UPDATES:
            return None
        self.writers[x] = user
        self.updates.append(user)
        return user


def _guard_of(x: Instruction, users: Users) -> tuple[Instruction, Instruction] | tuple[None, None]:
    """A select by a scalar between x and a few updates of it, and the first of those."""
    for select in users[x]:
        test, *sides = select.operands
        if select.opcode != "select" or test.opcode != "broadcast" or test.operands[0].shape.rank:
            continue
        y = sides[sides[0] is x]
        for _ in range(MAX_GUARDED_UPDATES):
            if y.opcode not in UPDATES or len(users[y]) > 1 or x in y.operands[1:]:
                break
            if y.operands[0] is x:
                return select, y
            y = y.operands[0]
    return None, None


def keep_tables_in_memory(module: Module) -> None:
    _edit(module.entry, runs_once=True)


def _edit(computation: Computation, runs_once: bool) -> None:
    """Where a loop is entered often, it must be known to be long, to repay the moves."""
    b = Editor(computation)
    for loop in b.live(["loop"]):
        may_gain = (runs_once or (trip_count(loop) or 0) >= MIN_TRIPS) and not has_effect(loop)
        tables = _tables(loop) if may_gain else []
        if tables:
            operands = [_enlarged(b, x) if n in tables else x for n, x in enumerate(loop.operands)]
            results = b.elements(_adapted(b, loop, operands))
            for n in tables:
                first = b.slice_axis(results[n], 0, 0, 1)
                results[n] = b.reshape(first, loop.operands[n].shape.dims)
            b.replace(loop, b.op("tuple", *results))
    b.finish_edits()
    for control in b.live(WITH_BODIES):
        for body in control.called:
            if any(map(has_bodies, body.instructions)):
                _edit(body, runs_once and control.opcode == "case")


def _tables(loop: Instruction) -> list[int]:
    """The parts of the state that gain by it, and whose updates will need no copy."""
    state = enumerate(loop.operands[: state_size(loop)])
    small = [n for n, x in state if is_small(x.shape) and x.shape.size >= MIN_ELEMENTS]
    if not small:
        return []
    users = {c: c.users() for callee in loop.called for c in callees_first(callee)}
    varying, found = _varying(loop, set()), []
    writers: dict[Instruction, Instruction] = {}
    for n in small:
        chain = _Chain(users)
        try:
            chain.through(loop, n)
        except _UsedWhole:
            continue
        if any(x in varying for update in chain.updates for x in _starts(update)):
            found.append(n)
            writers |= chain.writers
    return found if found and all(_reads_can_go_first(x, writers) for x in users.values()) else []


def _starts(update: Instruction) -> Sequence[Instruction]:
    return update.operands[1:2] if update.opcode == "scatter" else update.operands[2:]


def _varying(control: Instruction, found: set[Instruction]) -> set[Instruction]:
    """Adds what depends on the state of a long loop."""
    trips = trip_count(control) if control.opcode == "loop" else 0
    moving = state_size(control) if trips is None or trips >= MIN_TRIPS else 0
    for body in control.called:
        pairs = enumerate(zip(body.parameters, passed_operands(control), strict=True))
        found.update(parameter for n, (parameter, x) in pairs if n < moving or x in found)
        for inst in body.instructions:
            if has_bodies(inst):
                _varying(inst, found)
            if not found.isdisjoint(inst.operands):
                found.add(inst)
    return found


def _reads_can_go_first(users: Users, writers: dict[Instruction, Instruction]) -> bool:
    order = TopologicalSorter({inst: inst.operands for inst in users})
    for inst in users:
        for x in inst.operands:
            is_overwritten = inst.opcode in UPDATES and x is inst.operands[0] and is_large(x.shape)
            if is_overwritten or writers.get(x) is inst:
                order.add(inst, *(user for user in users[x] if user is not inst))
    try:
        order.prepare()
    except CycleError:
        return False
    return True


def _enlarged(b: Builder, x: Instruction) -> Instruction:
    rows = SMALL_ELEMENTS // x.shape.size + 1
    return b.broadcast(x, (rows, *x.shape.dims), range(1, x.shape.rank + 1))


def _adapted(b: Builder, inst: Instruction, operands: list[Instruction]) -> Instruction:
    """The instruction on operands of which some have been enlarged."""
    x, *rest = operands
    opcode, attrs = inst.opcode, inst.attrs.copy()
    if has_bodies(inst):
        shapes = [operand.shape for operand in operands[opcode == "case" :]]
        attrs = with_callees(attrs, lambda callee: _with_parameters(callee, shapes))
    elif opcode == "select":
        x = b.broadcast(x.operands[0], rest[0].shape.dims)
    elif opcode == "slice":
        attrs["slice"] = (Range(0, 1), *attrs["slice"])
    elif opcode == "dynamic-slice":
        rest.insert(0, b.full(rest[0].shape, 0))
        attrs["dynamic_slice_sizes"] = (1, *attrs["dynamic_slice_sizes"])
    elif opcode == "dynamic-update-slice":
        rest[:1] = b.reshape(rest[0], (1, *rest[0].shape.dims)), b.full(rest[1].shape, 0)
    elif opcode in ("gather", "scatter"):
        w = windows_of(inst)
        dropped, starts, batching = (
            tuple(axis + 1 for axis in axes)
            for axes in (w.dropped_axes, w.start_axes, w.operand_batching)
        )
        w = replace(w, dropped_axes=(0, *dropped), start_axes=starts, operand_batching=batching)
        attrs |= w.attributes(opcode)
        if opcode == "gather":
            attrs["slice_sizes"] = (1, *attrs["slice_sizes"])
    result = b.op(opcode, x, *rest, **attrs)
    return b.reshape(result, inst.shape.dims) if opcode in ("slice", "dynamic-slice") else result


def _with_parameters(old: Computation, shapes: Sequence[Shape]) -> Computation:
    b, values = Builder(), {}
    for parameter, shape in zip(old.parameters, shapes, strict=True):
        b.origin = parameter.origin
        values[parameter] = b.parameter(shape, parameter.name)
    for inst in old.instructions:
        if inst not in values:
            b.origin, operands = inst.origin, [values[x] for x in inst.operands]
            is_same = all(values[x].shape == x.shape for x in inst.operands)
            values[inst] = b.clone(inst, operands) if is_same else _adapted(b, inst, operands)
    return b.finish(values[old.root], old.name)
