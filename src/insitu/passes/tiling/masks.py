"""Skips the columns of a tile that a mask rules out, as in causal attention.

A tile looks at its mask, and works on the narrowest of a few windows that holds all that is
visible. The other columns all have the same values, so one column, the *rest*, stands for them. If
it is zero where it meets a sum, and what it multiplies is finite, they add nothing. The tile tests
that too, and is done again in full if the test fails.
"""

from __future__ import annotations

import math
from functools import cache, partial, reduce

from insitu.analysis.axes import Split
from insitu.analysis.combiners import plain_opcode
from insitu.analysis.reads import dims_of
from insitu.hlo import Builder, Computation, Instruction, Kind, kind_of
from insitu.hlo.builder import build
from insitu.hlo.indexing import dot_sides
from insitu.hlo.ir import reachable
from insitu.hlo.shape import F32, F64, PRED, S32, array_shape, other_axes
from insitu.passes.editor import Editor
from insitu.passes.patterns import real_axes, splat_value
from insitu.passes.tiling.chains import REPEATABLE, Graph, Part, operand_parts
from insitu.passes.tiling.loops import Values, part_of, resized

SHARES = 1 / 32, 1 / 8, 2 / 8, 3 / 8, 4 / 8, 5 / 8, 6 / 8  # of the columns. Each has its own code.
MIN_COLUMNS, MIN_COLUMNS_PER_ROW, LANES = 512, 2, 16
MAX_WHOLE = 0.9  # of the tile's size, for an array that is made at its full width all the same
VANISHING = -1000  # The exponential of a score this far below the others is zero.
_ABSORBING = {"multiply": 0, "dot": 0, "add": -math.inf}  # whatever finite number it meets
_BOUNDS = {"add": "add", "subtract": "add", "negate": "", "multiply": "multiply", "dot": "multiply"}
_SIGN_BLIND = ("add", "subtract", "multiply", "negate", "convert", "reduce", "dot")


def skip_masked_columns(tile: Computation) -> None:
    graph = Graph(tile, set())
    for select in (x for x in tile.instructions if x.opcode == "select" and _fill_of(x)):
        for axis in real_axes(select.shape.dims)[::-1]:
            mask, count = _unspread(select.operands[0], axis)[0], select.shape.dims[axis]
            if count >= MIN_COLUMNS and count <= mask.shape.size <= count**2 / MIN_COLUMNS_PER_ROW:
                if (columns := _Columns(graph, select, axis)).pays():
                    return columns.rewrite()


def _fill_of(select: Instruction) -> int | None:
    """The operand that hides the other, if it is a number that is likely to add nothing."""
    values = {n: splat_value(select.operands[n]) for n in (2, 1) if select.shape.dtype.is_float}
    return next((n for n, x in values.items() if x is not None and (x == 0 or x < VANISHING)), None)


def _unspread(mask: Instruction, axis: int) -> tuple[Instruction, int]:
    is_spread = mask.opcode == "broadcast" and axis in mask.attrs["dimensions"]
    return (mask.operands[0], mask.attrs["dimensions"].index(axis)) if is_spread else (mask, axis)


def _is_flat(inst: Instruction, axis: int | None) -> bool:
    return inst.opcode == "broadcast" and axis not in inst.attrs["dimensions"]


class _Columns:
    """What follows from a `select` whose fill takes up whole columns along this axis."""

    def __init__(self, graph: Graph, select: Instruction, axis: int) -> None:
        self.graph, self.select, self.axis = graph, select, axis
        self.count, self.fill = select.shape.dims[axis], _fill_of(select) or 0
        self.even: dict[Instruction, Split] = {}  # the same in all those columns, or a fold of such
        self.masked: set[Instruction] = set()  # the selects among them that have this mask
        self.absorbing: dict[Instruction, int] = {}  # by the operand that absorbs an uneven one
        self.unsigned: set[Instruction] = set()  # The sign of a zero in them is not known.
        self.after: set[Instruction] = set()
        for inst in graph.computation.instructions:
            if split := self._as_masked(inst) or self._as_following(inst):
                self.even[inst] = split
            if split or not self.after.isdisjoint(inst.operands):
                self.after.add(inst)
        self.narrowed: dict[Part, Split] = {}  # other work that only the window needs
        self.plain: set[Instruction] = set()  # what lies between even ones, and is needed whole
        self.leaves: list[Instruction] = []
        for inst, split in self.even.items():
            for part in operand_parts(inst, split):
                self._supply(*part)
        bounded = [operand_parts(x, self.even[x])[1 - n] for x, n in self.absorbing.items()]
        for part in bounded:
            if not (sources := self.bounding_parts(*part)):
                self._supply(part[0], None)
            bounded += (source for source in sources if source not in bounded)
        inside = {*self.even, *self.plain}
        wanted = [graph.computation.root, select.operands[0], *self.leaves]
        self.outside = reachable(wanted, inside)
        self.results = [x for x in self.outside if x in inside]

    def axis_of(self, inst: Instruction) -> int | None:
        return self.even[inst].axis if inst in self.even else None

    def _splits(self, inst: Instruction) -> list[Split]:
        """Those that take one column to one column."""

        def is_in_step(split: Split) -> bool:
            parts = (inst, split.axis), *operand_parts(inst, split)
            return {split.parts, *(dims_of(x)[n] for x, n in parts if n is not None)} == {
                self.count
            }

        return [] if inst.shape.is_tuple else list(filter(is_in_step, self.graph.splits(inst)))

    def _making(self, inst: Instruction, axis: int | None) -> Split | None:
        return next((split for split in self._splits(inst) if split.axis == axis), None)

    def _as_masked(self, inst: Instruction) -> Split | None:
        if inst.opcode != "select" or inst.operands[0] is not self.select.operands[0]:
            return None
        is_across = any(self.axis_of(x) not in (None, self.axis) for x in inst.operands)
        if is_across or _fill_of(inst) != self.fill:
            return None
        self.masked.add(inst)
        return self._making(inst, self.axis)

    def _as_following(self, inst: Instruction) -> Split | None:
        given = [x for x in inst.operands if self.axis_of(x) is not None]
        is_moved, is_unsigned = kind_of(inst) is Kind.MOVEMENT, not self.unsigned.isdisjoint(given)
        is_free = kind_of(inst) is Kind.ELEMENTWISE and not is_unsigned
        if not given or not (is_moved or is_free or inst.opcode in _SIGN_BLIND):
            return None
        for split in self._splits(inst):
            parts = operand_parts(inst, split)
            if any(x in given and self.axis_of(x) != axis for x, axis in parts):
                continue
            others = [(x, axis) for x, axis in parts if x not in given and axis is not None]
            if inst.opcode == "dot" or not all(_is_flat(*part) for part in others):
                if len(given) > 1 or not self._can_absorb(inst, given[0]):
                    return None
                self.absorbing[inst] = inst.operands.index(given[0])
            elif inst.called and plain_opcode(inst.called[0]) not in ("add", "maximum", "minimum"):
                return None
            if is_unsigned or (_ABSORBING.get(inst.opcode) == 0 and inst in self.absorbing):
                self.unsigned.add(inst)
            return split
        return None

    def _can_absorb(self, inst: Instruction, given: Instruction) -> bool:
        if inst.opcode not in _ABSORBING or inst.shape.dtype not in (F32, F64):
            return False
        while kind_of(given) is Kind.MOVEMENT:
            given = given.operands[0]
        is_bias = given in self.masked and splat_value(given.operands[self.fill]) == -math.inf
        return inst.opcode != "add" or is_bias

    def _supply(self, inst: Instruction, axis: int | None) -> None:
        if inst in self.even or (inst, axis) in self.narrowed:
            return
        split = None if axis is None else self._making(inst, axis)
        if split and (kind_of(inst) in REPEATABLE or inst.opcode == "dot"):
            self.narrowed[inst, axis] = split
            for part in operand_parts(inst, split):
                self._supply(*part)
        elif inst in self.after and inst not in self.plain:
            self.plain.add(inst)
            for operand in inst.operands:
                self._supply(operand, None)
        elif inst not in self.after and inst not in self.leaves:
            self.leaves.append(inst)

    def bounding_parts(self, x: Instruction, axis: int | None) -> list[Part]:
        """The operands, if their magnitudes bound its own. A divisor is read as it is stored."""
        is_moved = kind_of(x) is Kind.MOVEMENT and len(x.operands) == 1
        if not (split := self.narrowed.get((x, axis))):
            return []
        if x.opcode == "divide" and x.operands[1].opcode == "broadcast":
            return [operand_parts(x, split)[0], (x.operands[1].operands[0], None)]
        return operand_parts(x, split) if is_moved or x.opcode in _BOUNDS else []

    def pays(self) -> bool:
        """It spares a product, computes none twice, and keeps nothing of the tile's size."""
        products = [x for x, _ in self.narrowed if x.opcode == "dot"]
        if len(set(products)) < len(products) or set(products) & {*self.outside, *self.plain}:
            return False
        whole = [*self.results, *self.leaves, *(x for y in self.plain for x in (y, *y.operands))]
        if any(x.shape.is_tuple for x in whole) or self.select not in self.even:
            return False
        is_light = all(
            x.shape.size <= MAX_WHOLE * self.select.shape.size for x in whole if x.operands
        )
        is_mask_known = self.select.operands[0] not in self.after
        return is_light and is_mask_known and any(x.opcode == "dot" for x in self.absorbing)

    def _visible(self, b: Builder) -> tuple[Instruction, Instruction]:
        """The first column that is not all fill, and how many there are from it to the last."""
        mask, axis = _unspread(self.select.operands[0], self.axis)
        mask = mask if self.fill == 2 else b.op("not", mask)
        is_seen = b.reduce("or", mask, other_axes(mask.shape.rank, [axis]), False)
        places = b.iota(array_shape(S32, (self.count,)), 0)
        first, last = (
            b.reduce(opcode, b.select(is_seen, places, b.full(places.shape, other)), [0], other)
            for opcode, other in (("minimum", self.count), ("maximum", 0))
        )
        return first, b.op("add", b.op("subtract", last, first), b.index(1))

    def rewrite(self) -> None:
        body, b = self.graph.computation, Builder(self.select.origin)
        rounded = {math.ceil(share * self.count / LANES) * LANES for share in SHARES}
        narrow = sorted(width for width in rounded if width < self.count)
        first, extent = self._visible(b)
        too_narrow = (b.convert(b.compare("GT", extent, b.index(n)), S32) for n in narrow)
        choice = reduce(partial(b.op, "add"), too_narrow, b.index(0))

        def attempt(width: int, b: Builder, given: Values) -> Instruction:
            start = b.op("minimum", given[0], b.index(self.count - width))
            start = start if width < self.count else b.index(0)
            window = _Window(self, b, dict(zip(self.leaves, given[1:], strict=True)), start, width)
            return b.op("tuple", *window.run())

        def step(b: Builder, given: Values) -> Values:
            passed = given[2 + len(self.results) :]
            shapes, widths = [x.shape for x in passed], (*narrow, self.count)
            branches = (build(shapes, partial(attempt, n), "columns", b.origin) for n in widths)
            case = b.op("case", given[0], *passed, branch_computations=tuple(branches))
            return [b.index(len(narrow)), *b.elements(case)]

        blank = [b.op("undefined", shape=x.shape) for x in self.results]
        state = [choice, b.full(array_shape(PRED), False), *blank]
        final = b.loop(state, [first, *self.leaves], lambda b, xs: b.op("not", xs[1]), step)
        with Editor(body) as editor:
            editor.substitute(self.outside, dict(zip(self.results, final[2:], strict=True)))


class _Window:
    """Writes the work for some of the columns."""

    def __init__(
        self,
        columns: _Columns,
        b: Builder,
        given: dict[Instruction, Instruction],
        start: Instruction,
        width: int,
    ) -> None:
        self.columns, self.b, self.values, self.start, self.width = columns, b, given, start, width
        self.made: dict[Part, Instruction] = {}
        self.rests: dict[Instruction, Instruction] = {}
        self.tests: list[Instruction] = []
        self.magnitude = cache(self._magnitude)

    def run(self) -> list[Instruction]:
        """Whether the results are right, and then those."""
        columns, b = self.columns, self.b
        for inst, split in columns.even.items():
            operands = [self.live(*part) for part in operand_parts(inst, split)]
            b.origin = inst.origin
            self.made[inst, split.axis] = resized(b, inst, split, operands, self.start, self.width)
            if self.width < columns.count:
                self.add_rest(inst, split)
        is_right = reduce(partial(b.op, "and"), self.tests, b.full(array_shape(PRED), True))
        return [is_right, *map(self.whole, columns.results)]

    def live(self, x: Instruction, axis: int | None) -> Instruction:
        if axis is None:
            return self.whole(x)
        if (x, axis) not in self.made:
            if split := self.columns.narrowed.get((x, axis)):
                operands = [self.live(*part) for part in operand_parts(x, split)]
                self.b.origin = x.origin
                self.made[x, axis] = resized(self.b, x, split, operands, self.start, self.width)
            else:
                self.made[x, axis] = part_of(self.b, self.whole(x), axis, self.start, self.width)
        return self.made[x, axis]

    def whole(self, x: Instruction) -> Instruction:
        if x in self.columns.plain and x not in self.values:
            self.values[x] = self.b.clone(x, [self.whole(operand) for operand in x.operands])
        if x in self.values:
            return self.values[x]
        b, axis = self.b, self.columns.axis_of(x)
        if axis is None or x not in self.rests:
            return self.made[x, axis]
        corner = [self.start if n == axis else b.index(0) for n in range(x.shape.rank)]
        others = [n for n in range(x.shape.rank) if n != axis]
        rest = b.reshape(self.rests[x], (x.shape.dims[n] for n in others))
        rest = b.broadcast(rest, x.shape.dims, others)
        return b.with_slice(rest, self.made[x, axis], *corner)

    def add_rest(self, inst: Instruction, split: Split) -> None:
        columns, b = self.columns, self.b

        def rest_of(x: Instruction, axis: int | None) -> Instruction:
            if axis is None or x in self.rests:
                return self.whole(x) if axis is None else self.rests[x]
            return b.slice_axis(self.live(x, axis), axis, 0, 1)

        parts, live = operand_parts(inst, split), self.made[inst, split.axis]
        if inst in columns.masked:
            self.rests[inst] = rest_of(*parts[columns.fill])
        elif (number := columns.absorbing.get(inst)) is not None:
            self.require(self.rests[inst.operands[number]], _ABSORBING[inst.opcode])
            bound = self.magnitude(inst.operands[1 - number], split.operands[1 - number])
            self.tests.append(b.op("is-finite", b.op("add", bound, bound)))  # Room for rounding.
            if split.axis is not None:
                column = b.slice_axis(live, split.axis, 0, 1)
                self.rests[inst] = b.full(column.shape, _ABSORBING[inst.opcode])
        elif split.axis is None and plain_opcode(inst.called[0]) == "add":
            self.require(self.rests[inst.operands[0]], 0)
        else:
            rest = resized(b, inst, split, [rest_of(*part) for part in parts], self.start, 1)
            if split.axis is None:
                self.made[inst, None] = b.op(plain_opcode(inst.called[0]) or "", live, rest)
            else:
                self.rests[inst] = rest

    def require(self, x: Instruction, value: float) -> None:
        is_equal = self.b.compare("EQ", x, self.b.full(x.shape, value))
        self.tests.append(self.b.reduce("and", is_equal, range(x.shape.rank), True))

    def _magnitude(self, x: Instruction, axis: int | None) -> Instruction:
        """No less than that of any element, skipped ones too. It is NaN if one is."""
        b, parts = self.b, self.columns.bounding_parts(x, axis)

        def extreme(opcode: str, x: Instruction, start: float) -> Instruction:
            return b.reduce(opcode, b.op("abs", self.whole(x)), range(x.shape.rank), start)

        if not parts:
            return extreme("maximum", x, 0)
        if x.opcode == "divide":
            return b.op(
                "divide", self.magnitude(*parts[0]), extreme("minimum", parts[1][0], math.inf)
            )
        bound = reduce(
            partial(b.op, _BOUNDS.get(x.opcode, "")), (self.magnitude(*p) for p in parts)
        )
        if x.opcode == "dot":
            depth = math.prod(x.operands[0].shape.dims[n] for n in dot_sides(x)[0].contracting)
            return b.op("multiply", bound, b.full(bound.shape, 2 * depth))  # Its sums round.
        return bound
