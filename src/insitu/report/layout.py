"""The arena and the thunks of a program, as plain data."""

from __future__ import annotations

from collections.abc import Sequence

from insitu.hlo import Instruction, Kind, kind_of
from insitu.memory.buffers import Buffer
from insitu.report.facts import Block, Layout, Step, counted
from insitu.report.places import line_of
from insitu.runtime import thunks as t
from insitu.runtime.graph import execution_graph
from insitu.runtime.program import Program


def layout_of(program: Program) -> Layout:
    contents: dict[Buffer, tuple[str, Instruction]] = {}
    skipped: dict[Buffer, int] = {}  # The first thread's buffers have blocks of their own.
    for at, buffer in program.assignment.buffers.items():
        shape = at.instruction.shape.elements[at.at[0]] if at.at else at.instruction.shape
        contents.setdefault(buffer, (str(shape), at.instruction))
    for thunk in t.walk(program.thunks):
        if isinstance(thunk, t.OperationThunk) and thunk.scratch:
            contents[thunk.scratch] = (
                f"work space of {_label(thunk.instruction)}",
                thunk.instruction,
            )
        elif isinstance(thunk, t.WhileThunk) and (sharing := thunk.sharing):
            contents[sharing.block] = "other threads' tiles", thunk.instruction
            skipped[sharing.block] = sharing.block.size // sharing.copies

    def block(buffer: Buffer, alive: range) -> Block:
        text, inst = contents.get(buffer, ("small array", None))
        place, skip = line_of(inst, "").place if inst else "", skipped.get(buffer, 0)
        return Block(text, place, buffer.offset + skip, buffer.size - skip, alive)

    blocks = [block(*pair) for pair in program.arena.lifetimes.items() if pair[0].size]
    return Layout(program.module.name, program.arena.size, blocks, _steps(program.thunks))


def _steps(thunks: Sequence[t.Thunk]) -> list[Step]:
    return [_step(*pair) for pair in zip(thunks, execution_graph(thunks), strict=True)]


def _step(thunk: t.Thunk, after: list[int]) -> Step:
    kind = type(thunk).__name__.removesuffix("Thunk").lower()
    inst: Instruction | None = getattr(thunk, "instruction", None)
    label = _label(inst) if inst else "pointers"
    titles = [f"branch {n}" for n in range(len(thunk.sequences))]
    if isinstance(thunk, t.RegionThunk):
        loops = [x for x in thunk.instructions if x.opcode == "loop"]
        inst = next(iter(loops or thunk.instructions[-1:]), None)
        label = counted(len(thunk.instructions), "operation", "operations") if inst else "store"
        label = counted(len(loops), "loop", "loops") if loops else label
    elif isinstance(thunk, t.WhileThunk):
        titles, trips = ["condition", "body"], thunk.trip_count
        label = "until done" if trips is None else counted(trips, "iteration", "iterations")
    elif isinstance(thunk, t.ConditionalThunk):
        label = counted(len(titles), "branch", "branches")
    bodies = dict(zip(titles, map(_steps, thunk.sequences), strict=True))
    return Step(kind, label, inst.source if inst else None, after, bodies)


def _label(inst: Instruction) -> str:
    """The operation that marks a kernel out, and the shape of its result."""
    members = inst.called[0].instructions if inst.opcode == "fusion" else [inst]
    work = [member for member in members if member.opcode != "tuple"]
    notable = [member for member in work if kind_of(member) in (Kind.REDUCTION, Kind.UPDATE)]
    name = (notable or work)[-1].opcode.removeprefix("dynamic-")
    return f"{inst.attrs.get('custom_call_target', name)} {inst.shape}"
