"""Copies a block of an operand into the order in which a micro-kernel reads it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, starmap
from typing import NamedTuple

from insitu.codegen.function import Function
from insitu.codegen.values import POINTER, Operand, Value, join_lanes, power_above
from insitu.cpu import lanes
from insitu.cpu.products.elements import Reader
from insitu.cpu.support import LINE
from insitu.hlo import DType
from insitu.hlo.shape import S64

MAX_UNROLLED_VECTORS = 4
PREFETCHED_ROWS = 6


class Move(NamedTuple):
    """A loop of a copy, and its strides in elements."""

    size: int
    source: int
    target: int


class _Loop(NamedTuple):
    """The same, with numbers that may be known only at run time."""

    trips: Operand
    source: Operand
    target: Operand


class Ends(NamedTuple):
    source: Value
    target: Value


_ONCE = Move(1, 0, 0)


@dataclass(frozen=True)
class Packer:
    reader: Reader

    @property
    def dtype(self) -> DType:
        return self.reader.dtype

    @property
    def source_dtype(self) -> DType:
        return self.reader.unit

    def pack_span(
        self,
        moves: Callable[[int], list[Move]],
        panel: Move,
        total: int,
        span: tuple[Value, Value],
        ends: Ends,
    ) -> None:
        """Some of the panels that an axis of `total` is cut into. `moves` takes a panel's width."""
        f, (first, stop), (whole, rest) = ends.source.f, span, divmod(total, panel.size)
        count = stop.minimum(whole) - first
        pack_whole = partial(self.pack, moves(panel.size), ends, panel, count)
        if rest:
            f.when(count > 0, pack_whole)
            f.when(stop > whole, lambda: self.pack(moves(rest), self._moved(ends, panel, count)))
        else:
            pack_whole()

    def pack(
        self, moves: Sequence[Move], ends: Ends, panel: Move = _ONCE, count: Operand = 1
    ) -> None:
        """Copy `count` panels. The last of the `moves` within one is contiguous in the target."""
        (*outer, last), panels = moves, _Loop(count, panel.source, panel.target)
        across = next((move for move in outer if move.source == 1 and move.size > 1), None)
        if last.source != 1 and last.size > 1 and across:
            outer.remove(across)
            loops = [panels, *starmap(_Loop, outer)]
            self._call(loops, ends, partial(self._transpose, across, last))
        else:  # Side by side panels are filled together, so that the source is read in long runs.
            loops, pitch = [*starmap(_Loop, outer), panels], outer[-1].source if outer else 0
            ahead = [PREFETCHED_ROWS * pitch] if self._is_sparse(last, pitch) else []
            self._call(loops, ends, partial(self._copy, last), *ahead)

    def _call(self, loops: list[_Loop], ends: Ends, body: Callable[..., None], *more: int) -> None:
        """The loops are a function's arguments, so that products of other sizes share it.

        `body` takes where it is, and then `more`.
        """
        loops = [loop for loop in loops if isinstance(loop.trips, Value) or loop.trips > 1]
        caller, numbers = ends.source.f, [*chain(*loops), *more]
        f = Function(caller.unit, [POINTER, POINTER, *[S64] * len(numbers)])
        given = iter(f.parameters)
        start, inside = Ends(*islice(given, 2)), [_Loop(*islice(given, 3)) for _ in loops]
        rest = list(given)
        self._nest(inside, start, lambda ends: body(ends, *rest))
        caller.call(f.unit.define(f), *ends, *map(caller.index, numbers))

    def _moved(self, ends: Ends, move: Move | _Loop, steps: Operand = 1) -> Ends:
        source = ends.source.offset(steps * move.source, self.source_dtype)
        return Ends(source, ends.target.offset(steps * move.target, self.dtype))

    def _nest(self, loops: Sequence[_Loop], ends: Ends, body: Callable[[Ends], None]) -> None:
        if not loops:
            body(ends)
            return
        with ends.source.f.loop(0, loops[0].trips, ends) as loop:
            self._nest(loops[1:], Ends(*loop.state), body)
            loop.state = list(self._moved(Ends(*loop.state), loops[0]))

    def _in_pieces(
        self, move: Move, piece: int, unrolled: int, ends: Ends, body: Callable[[int, Ends], None]
    ) -> None:
        """`body` takes the size of a piece, and where it is."""
        looped = move.size // piece if move.size > unrolled * piece else 0
        if looped:
            pieces = _Loop(looped, move.source * piece, move.target * piece)
            self._nest([pieces], ends, partial(body, piece))
        for at in range(looped * piece, move.size, piece):
            body(min(piece, move.size - at), self._moved(ends, move, at))

    def _load(self, source: Value, count: int, stride: int = 1) -> Value:
        if stride == 1:
            return self.reader.load(source, count)
        starts = (source.offset(n * stride, self.source_dtype) for n in range(count))
        return join_lanes([self.reader.load(start, 1) for start in starts])

    def _is_sparse(self, run: Move, pitch: int) -> bool:
        """Short runs that are far apart defeat the processor's own prefetching."""
        return run.source == 1 and run.size <= 4 * LINE // self.source_dtype.bytes < pitch

    def _copy(self, move: Move, ends: Ends, ahead: Value | None = None) -> None:
        """It fetches the run that is so many elements `ahead`."""
        f, dtype, is_contiguous = ends.source.f, self.source_dtype, move.source == 1
        if ahead:
            for n in range(0, move.size, LINE // dtype.bytes):
                ends.source.offset(ahead, dtype).offset(n, dtype).prefetch()

        def piece(count: int, ends: Ends) -> None:
            f.store(ends.target, self._load(ends.source, count, move.source))

        unrolled = MAX_UNROLLED_VECTORS if is_contiguous else 1
        self._in_pieces(move, f.target.lanes(self.dtype), unrolled, ends, piece)

    def _transpose(self, across: Move, last: Move, ends: Ends) -> None:
        """`across` is contiguous in the source. Loads place the groups, and shuffles the rest."""
        f, group = ends.source.f, lanes.group_lanes(self.dtype)

        def block(count: int, length: int, ends: Ends) -> None:
            starts = (self._moved(ends, last, n).source for n in range(count))
            rows = [lanes.resized(self._load(start, length), group) for start in starts]
            rows += rows[:1] * (max(group, power_above(count)) - count)
            squares = [lanes.concatenated(rows[n::group]) for n in range(group)]
            for n, vector in enumerate(lanes.transposed_groups(squares)[:length]):
                f.store(self._moved(ends, across, n).target, lanes.resized(vector, count))

        def strip(count: int, ends: Ends) -> None:
            self._in_pieces(across, group, 1, ends, partial(block, count))

        self._in_pieces(last, f.target.lanes(self.dtype), 1, ends, strip)
