"""What a compiled program needs to know about MPI and about its rank.

Compiled code reads all that from a table of words, which is filled in at its first call. So it is
the same on every rank and for every MPI library, and compiling it needs no MPI.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, field
from typing import Any, cast

from insitu.collectives.world import World
from insitu.hlo import Module
from insitu.hlo.groups import Groups

Need = tuple[Any, ...]  # the name of a method of `_Answers`, and its arguments


@dataclass(eq=False)
class Link:
    ranks: int
    digest: int
    needs: dict[Need, int] = field(default_factory=dict)  # each one's place in the table

    @staticmethod
    def of(module: Module) -> Link | None:
        """A module for one device has none."""
        digest = module.attrs.get("digest")
        return Link(int(module.attrs["replica_count"]), int(digest, 16)) if digest else None

    def place_of(self, *need: Any) -> int:
        return self.needs.setdefault(need, len(self.needs))

    def words(self, world: World) -> list[int]:
        """All ranks must ask together."""
        answers = (getattr(_Answers(world), name)(*given) for name, *given in self.needs)
        return [int(answer) % 2**64 for answer in answers]


@dataclass(frozen=True)
class _Answers:
    """A handle is an int in MPICH and a pointer in Open MPI. Either can be passed as a word."""

    world: World

    def function(self, name: str) -> Any:
        found = getattr(ctypes.CDLL(self.world.mpi.__file__), f"MPI_{name}")
        return ctypes.cast(found, ctypes.c_void_p).value

    def handle(self, name: str) -> Any:
        return getattr(self.world.mpi, name).handle

    def communicator(self, groups: Groups | None = None) -> Any:
        return (self.world.subgroup(groups) if groups else self.world.communicator).handle

    def rank(self) -> int:
        return self.world.rank

    def nobody(self) -> Any:
        return self.world.nobody

    def team(self) -> Any:
        """Only threads that stand for the ranks have one."""
        return cast(Any, self.world).team

    def place(self, groups: Groups) -> int:
        return next((g.index(self.rank()) for g in groups if self.rank() in g), 0)

    def member(self, groups: Groups, steps: int) -> Any:
        """That many places further on, round this rank's group."""
        mine = next((group for group in groups if self.rank() in group), None)
        return mine[(self.place(groups) + steps) % len(mine)] if mine else self.nobody()

    def partner(self, pairs: Groups, end: int) -> Any:
        """The source (0) or the target (1) of the pair whose other end is this rank."""
        return next((pair[end] for pair in pairs if pair[1 - end] == self.rank()), self.nobody())
