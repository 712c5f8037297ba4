"""The one instruction that XLA compiles in place of a function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo


def emit_call(
    target: str,
    ticket: int,
    operands: Sequence[Any],
    result_types: Sequence[Any],
    aliases: dict[int, int],
    has_effects: bool,
) -> list[Any]:
    operands = [_unpack(operand) for operand in operands]
    types = [_with_bits(each, 8) if _bits(each) < 8 else each for each in result_types]
    call = stablehlo.CustomCallOp(
        types,
        operands,
        target,
        has_side_effect=has_effects,
        backend_config=ir.StringAttr.get(""),
        operand_layouts=ir.ArrayAttr.get([_row_major(operand.type) for operand in operands]),
        result_layouts=ir.ArrayAttr.get([_row_major(each) for each in types]),
        output_operand_aliases=ir.ArrayAttr.get(
            [
                stablehlo.OutputOperandAlias.get([result] * (len(types) > 1), operand, [])
                for operand, result in aliases.items()
            ]
        ),
    )
    call.attributes["mhlo.backend_config"] = ir.Attribute.parse(f"{{program = {ticket} : i64}}")
    return [_pack(result, each) for result, each in zip(call.results, result_types, strict=True)]


def _row_major(type: Any) -> Any:
    axes: Any = np.arange(getattr(type, "rank", 0), dtype=np.int64)[::-1].copy()
    return ir.DenseIntElementsAttr.get(axes, type=ir.IndexType.get())


def _bits(type: Any) -> int:
    """That XLA gives an element in memory, if fewer than a byte's: it packs such arrays."""
    width: int = getattr(getattr(type, "element_type", None), "width", 8)
    return width if width in (2, 4) else 8


def _with_bits(type: Any, bits: int) -> Any:
    return ir.RankedTensorType.get(type.shape, ir.IntegerType.get_unsigned(bits))


def _unpack(value: Any) -> Any:
    """insitu, like NumPy, gives each element a whole byte."""
    if _bits(value.type) == 8:
        return value
    unsigned = stablehlo.bitcast_convert(_with_bits(value.type, _bits(value.type)), value)
    return stablehlo.convert(_with_bits(value.type, 8), unsigned)


def _pack(value: Any, type: Any) -> Any:
    if _bits(type) == 8:
        return value
    return stablehlo.bitcast_convert(type, stablehlo.convert(_with_bits(type, _bits(type)), value))
