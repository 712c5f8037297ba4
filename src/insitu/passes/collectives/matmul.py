"""Collective matmul: a dot and the collective next to it become a loop over windows.

In each trip one window is in flight while another is multiplied. An all-gather or a reduce-scatter
is cut by device, and its blocks or partial sums go round a ring. An all-to-all is cut along any
axis but that of the devices, so every window is itself a whole exchange: cutting the exchanged
dimension as it stands would pair the wrong blocks when that dimension is contracted.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from insitu.hlo import Builder, Computation, Instruction, Module
from insitu.hlo.builder import Values
from insitu.hlo.collectives import PERMUTE, grid_of, places_in
from insitu.hlo.indexing import dot_sides
from insitu.hlo.shape import Dims
from insitu.options import Options
from insitu.passes.collectives.editing import by_rank, redo
from insitu.passes.collectives.factors import Cut, Factors
from insitu.passes.collectives.network import Network
from insitu.passes.collectives.reductions import is_sum
from insitu.passes.editor import Editor
from insitu.passes.expand.narrow_types import summing_type

MAX_EXCHANGE_WINDOWS = 8

Step = Callable[[Builder, Values, Values, Instruction], Values]  # state, invariants, trip


def window_products(module: Module, network: Network) -> None:
    mode = Options.of(module.attrs).collective_matmul
    if mode == "off" or "digest" not in module.attrs:
        return
    for computation in module.computations:
        _window(computation, grid_of(module).size, network if mode == "auto" else None)


def _window(computation: Computation, ranks: int, network: Network | None) -> None:
    b, plans, taken = Editor(computation), {}, set[Instruction]()
    for inst in b.live():
        for plan in (_plan(inst, b.users, ranks, feeds) for feeds in (False, True)):
            if plan and taken.isdisjoint(plan.path) and (not network or plan.gain(network) > 0):
                taken.update(plan.path)
                plans[plan.dot if plan.feeds_dot else plan.collective] = plan
    if plans:
        b.replace_each(lambda b, inst: plans[inst].emit(b) if inst in plans else None)
        with b:
            for inst in filter(taken.__contains__, b.live(backwards=True)):
                b.remove(inst)


def _plan(
    collective: Instruction, users: dict[Instruction, list[Instruction]], ranks: int, feeds: bool
) -> _Plan | None:
    """For a collective whose result only a dot uses, or else which alone uses a dot's result."""
    if collective.opcode not in ("all-to-all", "all-gather" if feeds else "reduce-scatter"):
        return None
    if collective.opcode == "reduce-scatter" and not is_sum(collective.attrs["to_apply"]):
        return None
    path = [collective]
    while len(path) == 1 or path[-1].opcode in ("reshape", "transpose"):
        following = users[path[-1]] if feeds else users[path[-1].operands[0]]
        if len(following) != 1:
            return None
        path.append(following[0] if feeds else path[-1].operands[0])
    dims, size = (collective if feeds else path[1]).shape.dims, _group_size(collective)
    factors = Factors.through(dims, path[1:-1], feeds)
    if path[-1].opcode != "dot" or not factors or not path[-1].shape.size:
        return None
    axis, windows = 0, size
    if collective.opcode == "all-to-all":
        counts = range(2, min(size, MAX_EXCHANGE_WINDOWS) + 1)
        cuts = [(n, dims[a], -a) for a in range(1, len(dims)) for n in counts if dims[a] % n == 0]
        if not cuts:
            return None
        windows, axis = max(cuts)[0], -max(cuts)[2]
    plan = _Plan(path, feeds, factors, dims, axis, windows, ranks)
    dtype = plan.dot.shape.dtype
    return None if plan.accumulates and dtype.is_float and dtype.bits < 32 else plan


def _group_size(collective: Instruction) -> int:
    return len(collective.attrs["replica_groups"][0])


class _Plan:
    def __init__(
        self,
        path: list[Instruction],
        feeds_dot: bool,
        factors: Factors,
        dims: Dims,
        axis: int,
        windows: int,
        ranks: int,
    ) -> None:
        """The path leads from the collective to the dot. `dims` are cut along `axis`."""
        self.path, self.collective, self.dot, self.feeds_dot = path, path[0], path[-1], feeds_dot
        self.factors, self.dims, self.axis, self.windows = factors, dims, axis, windows
        self.groups, self.ranks = self.collective.attrs["replica_groups"], ranks
        self.is_ring = self.collective.opcode != "all-to-all"
        self.side = self.dot.operands.index(path[-2]) if feeds_dot else 2
        holder = factors.axis_holding(axis)
        merged = factors.merged[holder]
        outer = math.prod(dims[a] for a in merged[: merged.index(axis)])
        self.dot_cut = Cut(outer, windows, math.prod(dims[a] for a in merged) // outer // windows)
        self.own_cut = Cut(1, windows, dims[axis] // windows)
        self.axes = next(each for each in _linked_axes(self.dot) if each[self.side] == holder)
        self.accumulates = self.axes[2] is None

    def gain(self, network: Network) -> float:
        lhs, size = self.dot.operands[0], _group_size(self.collective)
        terms = math.prod(lhs.shape.dims[axis] for axis in dot_sides(self.dot)[0].contracting)
        arrays = [*self.dot.operands, self.dot]
        moved = arrays[self.side].shape.bytes * (size - 1) / size
        repeated = sum(x.shape.bytes for x, at in zip(arrays, self.axes, strict=True) if at is None)
        return network.windowing_gain(
            self.windows, moved, 2 * terms * self.dot.shape.size, repeated
        )

    def emit(self, b: Builder) -> Instruction:
        place = by_rank(b, places_in(self.groups, self.ranks)) if self.is_ring else b.index(0)
        if self.feeds_dot:
            given = [place, self.collective.operands[0], self.dot.operands[1 - self.side]]
            first = given[1] if self.is_ring else self.exchange_window(b, given[1], b.index(0))
            state = self.repeat(b, [first], given, self.receive_and_multiply, 0, self.windows - 1)
            result = self.absorb(b, state, given, b.index(self.windows - 1))
            return b.convert(result, self.dot.shape.dtype)
        given = [place, *self.dot.operands]
        state = [self.partial_product(b, given, b.index(0))]
        state = self.repeat(b, state, given, self.send_and_multiply, 1, self.windows)
        if self.is_ring:
            return b.op("add", *state)
        return self.deliver(b, state, b.index(self.windows - 1))

    def repeat(
        self, b: Builder, state: Values, given: Values, step: Step, start: int, stop: int
    ) -> Values:
        """The first trip stands outside the loop: it makes the accumulator, so none is cleared."""
        state = step(b, state, given, b.index(start))
        if start + 1 == stop:
            return state

        def body(b: Builder, xs: Values) -> Values:
            following = step(b, xs[1 : 1 + len(state)], xs[1 + len(state) :], xs[0])
            return [b.op("add", xs[0], b.index(1)), *following]

        def is_unfinished(b: Builder, xs: Values) -> Instruction:
            return b.compare("LT", xs[0], b.index(stop))

        return b.loop([b.index(start + 1), *state], given, is_unfinished, body)[1:]

    # A collective, then a dot. The state is the window that has arrived, and the result so far.

    def receive_and_multiply(
        self, b: Builder, state: Values, given: Values, trip: Instruction
    ) -> Values:
        if self.is_ring:
            following = self.pass_on(b, state[0])
        else:
            following = self.exchange_window(b, given[1], b.op("add", trip, b.index(1)))
        return [following, self.absorb(b, state, given, trip)]

    def exchange_window(self, b: Builder, x: Instruction, number: Instruction) -> Instruction:
        return redo(b, self.collective, [self.own_cut.take(b, x, self.axis, number)])

    def absorb(self, b: Builder, state: Values, given: Values, trip: Instruction) -> Instruction:
        (window, *so_far), (place, _, other) = state, given
        number = self.window_number(b, place, trip)
        operands = [
            self.factors.merge(b, window),
            self.cut_operand(b, other, 1 - self.side, number),
        ]
        operands = operands[:: -1 if self.side else 1]
        if self.axes[2] is None:  # The windows' sums are rounded to a narrow type only once.
            wide = self.dot.shape.with_dtype(summing_type(self.dot.shape.dtype))
            product = b.op("dot", *operands, shape=wide, **self.dot.attrs)
            return b.op("add", so_far[0], product) if so_far else product
        product = redo(b, self.dot, operands)
        result = so_far[0] if so_far else b.op("undefined", shape=self.dot.shape)
        return self.dot_cut.put(b, result, product, self.axes[2], number)

    # A dot, then a collective. The state is the latest partial product, and what has arrived.

    def send_and_multiply(
        self, b: Builder, state: Values, given: Values, trip: Instruction
    ) -> Values:
        if self.is_ring:  # The sum is taken a trip late, so that the dot need not wait for it.
            arrived = self.pass_on(b, b.op("add", *state) if state[1:] else state[0])
        else:
            arrived = self.deliver(b, state, b.op("subtract", trip, b.index(1)))
        return [self.partial_product(b, given, trip), arrived]

    def partial_product(self, b: Builder, given: Values, trip: Instruction) -> Instruction:
        place, *operands = given
        number = self.window_number(b, place, b.op("add", trip, b.index(int(self.is_ring))))
        windows = [self.cut_operand(b, x, side, number) for side, x in enumerate(operands)]
        dims = [n // self.windows if a == self.axis else n for a, n in enumerate(self.dims)]
        return self.factors.split(b, redo(b, self.dot, windows), tuple(dims))

    def deliver(self, b: Builder, state: Values, number: Instruction) -> Instruction:
        result = state[1] if state[1:] else b.op("undefined", shape=self.collective.shape)
        return self.own_cut.put(b, result, redo(b, self.collective, state[:1]), self.axis, number)

    # Both ways

    def window_number(self, b: Builder, place: Instruction, trip: Instruction) -> Instruction:
        return b.op("remainder", b.op("add", place, trip), b.index(self.windows))

    def cut_operand(self, b: Builder, x: Instruction, side: int, at: Instruction) -> Instruction:
        axis = self.axes[side]
        return x if axis is None else self.dot_cut.take(b, x, axis, at)

    def pass_on(self, b: Builder, x: Instruction) -> Instruction:
        """To the member before, in each group."""
        pairs = tuple((rank, group[n - 1]) for group in self.groups for n, rank in enumerate(group))
        return b.op(PERMUTE, x, source_target_pairs=pairs)


def _linked_axes(dot: Instruction) -> list[tuple[int | None, int | None, int | None]]:
    """Each index of a dot: its axis in the left operand, in the right one, and in the result."""
    left, right = dot_sides(dot)
    kept = [
        *zip(left.batch, right.batch, strict=True),
        *((axis, None) for axis in left.free),
        *((None, axis) for axis in right.free),
    ]
    summed = zip(left.contracting, right.contracting, strict=True)
    return [*((*pair, n) for n, pair in enumerate(kept)), *((*pair, None) for pair in summed)]
