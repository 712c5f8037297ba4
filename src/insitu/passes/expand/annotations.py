"""Custom calls that only carry a note for XLA's partitioner, or stand for an opcode."""

from __future__ import annotations

from insitu.hlo import HloError, Instruction
from insitu.hlo.collectives import SEVERAL_DEVICES, TO_GLOBAL, TO_LOCAL
from insitu.passes.rewrite import Rewriter, Rules

_IDENTITIES = (
    *("Sharding", "LayoutConstraint", "MoveToHost", "MoveToDevice", "annotate_device_placement"),
    *("xla.sdy.FuncResultSharding", TO_LOCAL, TO_GLOBAL),
    *("SPMDFullToShardShape", "SPMDShardToFullShape", "xla.sdy.PropagationBarrier"),
)


def _top_k(b: Rewriter, inst: Instruction) -> Instruction | None:
    """As XLA's dumps spell it after optimisation."""
    dims = inst.shape.elements[0].dims
    result = b.op("topk", *inst.operands, k=dims[-1]) if dims else None
    return result if result and result.shape == inst.shape else None


def drop_annotation(b: Rewriter, inst: Instruction) -> Instruction | None:
    target = inst.attrs["custom_call_target"]
    if target in _IDENTITIES:
        if [x.shape for x in inst.operands] != [leaf for _, leaf in inst.shape.leaves()]:
            raise HloError(inst, SEVERAL_DEVICES)
        return b.result(inst, inst.operands)
    if target == "dce_sink" and not inst.shape.leaves():
        return b.op("tuple")
    if target == "TopK" and len(inst.operands) == 1 and len(inst.shape.elements) == 2:
        return _top_k(b, inst)
    if target == "AllocateBuffer" and not inst.shape.is_tuple:
        return b.full(inst.shape, 0)
    return None


RULES: Rules = {"custom-call": [drop_annotation]}
