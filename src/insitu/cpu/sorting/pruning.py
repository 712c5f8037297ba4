"""Tells each sort which of its results are read, so that it can leave the rest undone."""

from __future__ import annotations

from insitu.hlo import Computation, Instruction, Module
from insitu.hlo.builder import copy_computation
from insitu.hlo.ir import reachable
from insitu.passes.editor import Editor


def prune_sorts(module: Module) -> None:
    for computation in module.computations:
        with Editor(computation) as b:
            for sort in b.live(["sort"]):
                if _carries_nothing(sort, parts := list(b.users[sort])):
                    sort = _of_keys_alone(b, sort)
                    for part in parts:
                        b.replace(part, sort)
                if b.users[sort] and all(x.opcode == "slice" for x in b.users[sort]):
                    ranges = [x.attrs["slice"][-1] for x in b.users[sort]]
                    first, stop = min(r.start for r in ranges), max(r.limit for r in ranges)
                    sort.attrs["wanted_ranks"] = first, stop


def _carries_nothing(sort: Instruction, readers: list[Instruction]) -> bool:
    """Whether, of several operands, only the first is compared or read."""
    comparator = sort.attrs["to_apply"]
    is_first = [x.opcode == "get-tuple-element" and x.attrs["index"] == 0 for x in readers]
    return (
        bool(is_first)
        and all(is_first)
        and set(comparator.parameters[2:]).isdisjoint(reachable([comparator.root]))
    )


def _of_keys_alone(b: Editor, sort: Instruction) -> Instruction:
    old = sort.attrs["to_apply"]
    needed = reachable([old.root, *old.parameters[:2]])
    steps = [inst for inst in old.instructions if inst in needed]
    pair = Computation(old.name, old.parameters[:2], steps, old.root)
    return b.amended(sort, sort.operands[:1], to_apply=copy_computation(pair))
