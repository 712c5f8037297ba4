"""Turns JAX's text for a `shard_map`, which has global shapes, into one device's module."""

from __future__ import annotations

from insitu.hlo import Builder, Instruction, Module, Shape
from insitu.hlo.collectives import TO_GLOBAL, TO_LOCAL
from insitu.hlo.infer.checks import require, shapes_of
from insitu.passes.collectives.editing import redo, replace_each

_NOTES = (TO_GLOBAL, "Sharding", "xla.sdy.FuncResultSharding")
_ADVICE = "hand the function to insitu.jit"


def localise(module: Module) -> None:
    """The shardings are not read, so an array that might need to be resharded is refused."""
    entry = module.entry
    cuts = [x for x in entry.instructions if x.attrs.get("custom_call_target") == TO_LOCAL]
    if not cuts:
        return
    require(cuts[-1], len(cuts) == 1, f"is a second shard_map: {_ADVICE}")
    expected = {inst: shapes_of(inst.operands) for inst in entry.instructions}
    expected[cuts[0]] = [leaf for _, leaf in cuts[0].shape.leaves()]
    _shrink_parameters(cuts[0], expected[cuts[0]])

    def edit(b: Builder, inst: Instruction) -> Instruction | None:
        if inst.opcode in ("tuple", "get-tuple-element"):
            return redo(b, inst, inst.operands)
        is_note = inst.attrs.get("custom_call_target") in _NOTES
        if is_note and len(inst.operands) == len(inst.shape.leaves()):
            return b.result(inst, inst.operands)
        fits = shapes_of(inst.operands) == expected[inst]
        require(inst, fits, f"is sharded outside a shard_map: {_ADVICE}")
        return b.result(inst, inst.operands) if inst is cuts[0] else None

    replace_each(entry, edit)
    module.aliases = {}
    module.note_signature()


def _shrink_parameters(cut: Instruction, shapes: list[Shape]) -> None:
    shrunk = set()
    for operand, shape in zip(cut.operands, shapes, strict=False):
        while operand.attrs.get("custom_call_target") == "Sharding" and operand.operands:
            operand = operand.operands[0]
        require(cut, operand not in shrunk, f"takes a sharded array twice: {_ADVICE}")
        if operand.opcode == "parameter" and operand.shape != shape:
            operand.shape = shape
            shrunk.add(operand)
