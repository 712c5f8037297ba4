"""What each range of bytes is known to hold."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import count, pairwise
from typing import NamedTuple

from insitu.checker.facts import Fact, Facts, Place, Span, Symbol
from insitu.errors import Error
from insitu.memory.buffers import Buffer, Pool, Rotation, Space

_ALLOCATION_BITS = 48  # Every allocation gets its own part of one address space.


class PlanError(Error):
    """A fault in the compiler: its plan would not compute what the module means."""


class Access(NamedTuple):
    place: Place
    writes: bool
    buffer: Buffer
    symbol: Symbol = None  # that was read
    since: int = 0  # when that was written


class Contents:
    """The facts at one point of the replay, and every access so far."""

    def __init__(self, arena_size: int) -> None:
        self.arena_size = arena_size
        self.facts = Facts()
        self.accesses: list[Access] = []
        self.clock = count(1)
        self.place = cache(self._place)
        self._allocations: dict[Hashable, int] = {(Space.ARENA, 0): 0}

    def home(self, buffer: Buffer) -> Place:
        in_arena = buffer.space is Space.ARENA
        if in_arena and not 0 <= buffer.offset <= self.arena_size - buffer.size:
            raise PlanError(f"buffer {buffer.name} lies outside the arena")
        key = buffer if buffer.space is Space.CONSTANT else (buffer.space, buffer.number)
        base = self._allocations.setdefault(key, len(self._allocations)) << _ALLOCATION_BITS
        return Place((Span(base + buffer.offset, base + buffer.offset + buffer.size),))

    def _place(self, buffer: Buffer) -> Place:
        if not buffer.pool:
            return self.home(buffer)
        return Place(tuple(self.home(member).spans[0] for member in buffer.pool.buffers), buffer)

    def symbols(self, place: Place) -> frozenset[Symbol]:
        fact = self.facts.get(place)
        return fact.symbols if fact else frozenset()

    def add_name(self, place: Place, symbol: Symbol) -> None:
        """Note that the place holds this value too."""
        symbols, time = self.facts.get(place) or Fact(frozenset(), next(self.clock))
        self.facts.put(place, Fact(symbols | {symbol}, time))

    def rename(self, buffer: Buffer, symbol: Symbol) -> None:
        """Know the contents by this name alone. No memory is touched."""
        self.facts.put(self.place(buffer), Fact(frozenset([symbol]), next(self.clock)))

    def read(self, buffer: Buffer, symbol: Symbol) -> None:
        self._follow_pointer(buffer)
        self.expect(self.place(buffer), buffer, symbol)

    def expect(self, place: Place, buffer: Buffer, symbol: Symbol) -> None:
        fact = self.facts.get(place)
        if not fact or symbol not in fact.symbols:
            found = [x for at in self.facts.overlapping(place) for x in self.symbols(at)]
            held = " and ".join(sorted(map(str, found))) or "nothing known"
            raise PlanError(f"needs {symbol} in buffer {buffer.name}, which holds {held}")
        self.accesses.append(Access(place, False, buffer, symbol, fact.time))

    def write(self, buffer: Buffer, symbols: Iterable[Symbol]) -> None:
        if not buffer.size:
            return
        self._follow_pointer(buffer)
        for home in buffer.pool.buffers if buffer.pool else [buffer]:
            if home.space in (Space.ARGUMENT, Space.CONSTANT):
                raise PlanError(f"writes to the {home.space.name.lower()} {home.name}")
        self._replace(self.place(buffer), buffer, frozenset(symbols))

    def _replace(self, place: Place, buffer: Buffer, symbols: frozenset[Symbol]) -> None:
        for other in self.facts.overlapping(place):
            if other != place:
                self.facts.put(other, None)
        self.facts.put(place, Fact(symbols, next(self.clock)))
        self.accesses.append(Access(place, True, buffer))

    def _follow_pointer(self, buffer: Buffer) -> None:
        if buffer.pool:
            self.read(buffer.pool.cells, _Pointers(buffer.pool))

    def _change_pointers(self, pool: Pool) -> None:
        self.read(pool.cells, _Pointers(pool))
        self.accesses.append(Access(self.home(pool.cells), True, pool.cells))

    def bind(self, pool: Pool) -> None:
        for a, b in pairwise(sorted(pool.buffers, key=lambda member: self.home(member).spans)):
            if a.size != b.size or self.home(a).overlaps(self.home(b)):
                raise PlanError(f"buffers {a.name} and {b.name} cannot trade memory")
        self.write(pool.cells, [_Pointers(pool)])
        for member in pool.buffers:
            self.facts.put(self.place(member), self.facts.get(self.home(member)))
            self.facts.put(self.home(member), None)

    def rotate(self, rotation: Rotation) -> None:
        """Replays the pointer moves themselves, which must be a permutation within each pool."""
        moves = rotation.permutation
        targets, sources = (set(side) for side in zip(*moves, strict=True))
        if targets != sources or len(sources) != len(moves):
            raise PlanError("a rotation loses a buffer, or gives one out twice")
        for target, source in moves:
            if not source.pool or source.pool is not target.pool:
                raise PlanError(f"buffers {target.name} and {source.name} are not in one pool")
            self._change_pointers(source.pool)
        arriving = [(target, self.symbols(self.place(source))) for target, source in moves]
        for _, source in rotation.moves:
            for symbol in self.symbols(self.place(source)):
                self.read(source, symbol)
        for target, symbols in arriving:
            self.write(target, symbols)

    def settle(self, pool: Pool) -> None:
        """Results come home. Nothing more is known of the other members."""
        self._change_pointers(pool)
        results = [m for m in pool.buffers if m.space is Space.RESULT]
        for member, symbols in [(m, self.symbols(self.place(m))) for m in results]:
            self.accesses.append(Access(self.place(member), True, member))
            self._replace(self.home(member), member, symbols)


@dataclass(frozen=True)
class _Pointers:
    """What a pool's cells hold once they are bound."""

    pool: Pool

    def __str__(self) -> str:
        return "the pointers to " + ", ".join(member.name for member in self.pool.buffers)
