"""Tells each sort which of its results are read, so that it can leave the rest undone."""

from __future__ import annotations

from collections import defaultdict

from insitu.hlo import Computation, Instruction, Module
from insitu.hlo.builder import copy_computation
from insitu.hlo.ir import reachable
from insitu.passes.dead_code import remove_dead_code


def prune_sorts(module: Module) -> None:
    is_pruned = False
    for computation in module.computations:
        sorts = [inst for inst in computation.instructions if inst.opcode == "sort"]
        users: dict[Instruction, list[Instruction]] = defaultdict(list)
        for inst in computation.instructions if sorts else ():
            for operand in inst.operands:
                users[operand].append(inst)
        users[computation.root].append(computation.root)  # The caller reads all of it.
        for sort in sorts:
            readers = users[sort]
            if _carries_nothing(sort, readers):
                _keep_first(sort, readers)
                readers, is_pruned = [user for part in readers for user in users[part]], True
            if readers and all(x.opcode == "slice" for x in readers):
                ranges = [x.attrs["slice"][-1] for x in readers]
                sort.attrs["wanted_ranks"] = (
                    min(r.start for r in ranges),
                    max(r.limit for r in ranges),
                )
    if is_pruned:
        remove_dead_code(module)


def _carries_nothing(sort: Instruction, readers: list[Instruction]) -> bool:
    """Whether, of several operands, only the first is compared or read."""
    comparator = sort.attrs["to_apply"]
    is_first = [x.opcode == "get-tuple-element" and x.attrs["index"] == 0 for x in readers]
    return (
        bool(is_first)
        and all(is_first)
        and set(comparator.parameters[2:]).isdisjoint(reachable([comparator.root]))
    )


def _keep_first(sort: Instruction, readers: list[Instruction]) -> None:
    old = sort.attrs["to_apply"]
    needed = reachable([old.root, *old.parameters[:2]])
    steps = [inst for inst in old.instructions if inst in needed]
    pair = Computation(old.name, old.parameters[:2], steps, old.root)
    sort.attrs["to_apply"] = copy_computation(pair)
    sort.operands, sort.shape = sort.operands[:1], sort.operands[0].shape
    for part in readers:
        part.opcode, part.attrs = "reshape", {}
