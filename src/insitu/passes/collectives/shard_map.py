"""Turns JAX's text for a `shard_map`, which has global shapes, into one device's module."""

from __future__ import annotations

from insitu.hlo import Builder, Instruction, Module
from insitu.hlo.collectives import TO_GLOBAL, TO_LOCAL
from insitu.hlo.infer.checks import require, shapes_of
from insitu.hlo.meshes import Mesh, Placement, meshes_of, placements_of
from insitu.passes.collectives.editing import redo
from insitu.passes.editor import Editor

_NOTES = ("Sharding", "xla.sdy.FuncResultSharding")
_ADVICE = "hand the function to insitu.jit"


def localise(module: Module) -> None:
    entry = module.entry
    calls = [x for x in entry.instructions if _target(x) == TO_LOCAL]
    if not calls:
        return
    _refuse_resharding(calls, meshes_of(module))
    expected = {inst: shapes_of(inst.operands) for inst in entry.instructions}
    for call in calls:
        expected[call] = [leaf for _, leaf in call.shape.leaves()]
        for operand, shape in zip(call.operands, expected[call], strict=False):
            if (source := _source(operand)[0]).opcode == "parameter" and not source.shape.is_tuple:
                source.shape = shape

    def edit(b: Builder, inst: Instruction) -> Instruction | None:
        if inst.opcode in ("tuple", "get-tuple-element"):
            return redo(b, inst, inst.operands)
        if _target(inst) in (TO_GLOBAL, *_NOTES) and len(inst.operands) == len(inst.shape.leaves()):
            return b.result(inst, inst.operands)
        fits = shapes_of(inst.operands) == expected[inst]
        require(inst, fits, f"is sharded outside a shard_map: {_ADVICE}")
        return b.result(inst, inst.operands) if _target(inst) == TO_LOCAL else None

    Editor(entry).replace_each(edit)
    module.aliases = {}
    module.note_signature()


def _target(inst: Instruction) -> str | None:
    return inst.attrs.get("custom_call_target")


def _source(x: Instruction) -> tuple[Instruction, int]:
    """The instruction that makes an array, and which of its results that is."""
    while _target(x) in _NOTES and x.operands:
        x = x.operands[0]
    return (x.operands[0], x.attrs["index"]) if x.opcode == "get-tuple-element" else (x, 0)


def _refuse_resharding(calls: list[Instruction], meshes: dict[str, Mesh]) -> None:
    """Two specs can give a rank blocks of one shape from different places."""
    known: dict[tuple[Instruction, int], Placement] = {}
    for call in calls:
        for operand, wanted in zip(call.operands, placements_of(call, meshes), strict=False):
            maker, _ = source = _source(operand)
            if _target(maker) == TO_GLOBAL and source not in known:
                known |= {(maker, n): x for n, x in enumerate(placements_of(maker, meshes))}
            fits = known.setdefault(source, wanted) == wanted
            require(call, fits, f"takes %{operand.name} under another spec than it has: {_ADVICE}")
