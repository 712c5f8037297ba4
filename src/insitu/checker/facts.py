"""What is known of each place, found by address or by symbol, with changes that can be undone."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from insitu.memory.buffers import Buffer

Symbol = Hashable


class Span(NamedTuple):
    start: int
    stop: int

    def overlaps(self, other: Span) -> bool:
        return max(self.start, other.start) < min(self.stop, other.stop)


class Place(NamedTuple):
    """Where a buffer's contents are. A pool's member may be in any of its homes."""

    spans: tuple[Span, ...]
    member: Buffer | None = None

    def overlaps(self, other: Place) -> bool:
        if self.member and other.member and self.member.pool is other.member.pool:
            return self.member is other.member
        return any(mine.overlaps(theirs) for mine in self.spans for theirs in other.spans)


class Fact(NamedTuple):
    symbols: frozenset[Symbol]
    time: int


Changes = dict[Place, Fact | None]


class Facts:
    def __init__(self) -> None:
        self._at: dict[Place, Fact] = {}
        self._holding: dict[Symbol, set[Place]] = defaultdict(set)
        self._using: dict[Span, set[Place]] = {}
        self._by_size: dict[int, list[Span]] = defaultdict(list)  # sorted, for each power of two
        self.journal: list[tuple[Place, Fact | None]] = []  # what each change replaced

    def get(self, place: Place) -> Fact | None:
        return self._at.get(place)

    def holding(self, symbol: Symbol) -> set[Place]:
        return set(self._holding[symbol])

    def overlapping(self, place: Place) -> list[Place]:
        near = set[Place]()
        for start, stop in place.spans:
            for bits, spans in self._by_size.items():
                first, last = (bisect_left(spans, (end,)) for end in (start - (1 << bits), stop))
                near.update(*(self._using[span] for span in spans[first:last]))
        return [other for other in near if other.overlaps(place)]

    def put(self, place: Place, fact: Fact | None) -> None:
        self.journal.append((place, old := self._at.pop(place, None)))
        for symbol in old.symbols if old else ():
            self._holding[symbol].remove(place)
        if fact:
            self._at[place] = fact
            for symbol in fact.symbols:
                self._holding[symbol].add(place)
        for span in set(place.spans) if bool(old) != bool(fact) else ():
            spans = self._by_size[(span.stop - span.start).bit_length()]
            if span not in self._using:
                insort(spans, span)
            self._using.setdefault(span, set()).symmetric_difference_update([place])
            if not self._using[span]:
                del self._using[span], spans[bisect_left(spans, span)]

    def undo(self, mark: int) -> Changes:
        """Go back to when the journal had this length. Gives what has changed since."""
        earliest = dict(reversed(self.journal[mark:]))
        changes = {place: self.get(place) for place in earliest}
        for place, fact in earliest.items():
            self.put(place, fact)
        del self.journal[mark:]
        return changes

    def join(self, paths: Sequence[Changes]) -> None:
        """Keep what is true whichever of these paths was taken from here."""
        for place in {place: None for changes in paths for place in changes}:
            each = [fact for path in paths if (fact := path.get(place, self.get(place)))]
            if len(each) < len(paths):
                self.put(place, None)
            else:
                symbols = frozenset.intersection(*(fact.symbols for fact in each))
                self.put(place, Fact(symbols, min(fact.time for fact in each)))
