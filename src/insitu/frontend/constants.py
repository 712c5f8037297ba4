"""Takes a module's large constants past its conversion to HLO, which would print them as text.

jax 0.10 makes such a constant of each closed-over array, and any version does in an export.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from insitu.hlo import Module

MIN_BYTES = 1 << 14
_TARGET = "insitu.constant."


def lift_constants(bytecode: bytes) -> tuple[bytes, dict[str, bytes]]:
    """Puts a custom call in the place of each, and gives their bytes by its target."""
    lifted: dict[str, bytes] = {}
    if len(bytecode) < MIN_BYTES:
        return bytecode, lifted
    found = []

    def note(operation: Any) -> Any:
        found.append(operation)
        return ir.WalkResult.ADVANCE

    with mlir.make_ir_context():
        module = ir.Module.parse(bytecode)
        module.operation.walk(note, op_class=stablehlo.ConstantOp)
        for constant in found:
            if len(data := _bytes_of(constant.attributes["value"])) >= MIN_BYTES:
                lifted[target := f"{_TARGET}{len(lifted)}"] = data
                with ir.InsertionPoint(constant), constant.location:
                    call = stablehlo.CustomCallOp([constant.result.type], [], target)
                constant.result.replace_all_uses_with(call.result)
                constant.erase()
        return mlir.module_to_bytecode(module) if lifted else bytecode, lifted


def _bytes_of(value: Any) -> bytes:
    try:
        return b"" if value.is_splat else np.asarray(memoryview(value)).tobytes()
    except (AttributeError, TypeError, ValueError, BufferError):  # MLIR gives only some types.
        return b""


def restore_constants(module: Module, lifted: dict[str, bytes]) -> Module:
    for computation in module.computations if lifted else ():
        for inst in computation.instructions:
            if data := lifted.get(inst.attrs.get("custom_call_target", "")):
                literal = np.frombuffer(data, inst.shape.dtype.numpy).reshape(inst.shape.dims)
                inst.opcode, inst.attrs = "constant", {"literal": literal}
    return module
