"""Calls out of native code, and the state behind `rng`."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from insitu.analysis.registers import is_small
from insitu.callouts import Callout, Host, is_callout
from insitu.callouts.host import PythonCall
from insitu.callouts.native import NativeCall
from insitu.codegen.function import Function, Values
from insitu.codegen.unit import Unit
from insitu.codegen.values import Value
from insitu.cpu.support import calls
from insitu.cpu.support.system import update_atomically
from insitu.hlo import HloError, Instruction, Module, Shape
from insitu.hlo.shape import S64, U64, Array
from insitu.memory.buffers import POINTER_BYTES


def keep_small_callouts_in_registers(module: Module) -> None:
    """So that a check which calls out only when it fails does not break up the loop around it."""
    for computation in module.computations:
        for inst in computation.instructions:
            if is_callout(inst) and all(is_small(x.shape) for x in (inst, *inst.operands)):
                inst.attrs["in_registers"] = True


def emit_callout(binding: Value, pointers: Values) -> None:
    """`pointers` are to the operands and then the results."""
    f = binding.f
    _declare_cold(f.unit)
    table = f.allocate(POINTER_BYTES * len(pointers))
    for n, pointer in enumerate(pointers):
        f.store(table.offset(POINTER_BYTES * n), pointer)
    f.call(calls.CALL_OUT, binding, table)


def _declare_cold(unit: Unit) -> None:
    """So that a branch with a callback is laid out, and given registers, as one never taken."""
    unit.declarations[calls.CALL_OUT] = f"declare void @{calls.CALL_OUT}(ptr, ptr) cold"


def emit_rng_state(f: Function, inst: Instruction, state: Value, result: Value) -> None:
    """The state is a 128-bit counter, low word first."""
    if inst.shape.bytes != 16:
        raise HloError(inst, f"the state has 128 bits, which {inst.shape} does not")
    delta = inst.attrs["delta"]
    low = update_atomically("add", state, delta).bitcast(U64)
    carry = (low + delta < low).resize(S64) - int(delta < 0)
    f.store(result, low)
    f.store(result.offset(8), update_atomically("add", state.offset(8), carry))


class Binding:
    """What native code needs to make one call-out. `words` is valid while this object lives."""

    def __init__(self, callout: Callout, host: Host) -> None:
        call = host.bind(callout)
        self._python = call.fail if isinstance(call, NativeCall) else _on_pointers(callout, call)
        fields = {calls.PYTHON: id(self._python)}
        if isinstance(call, NativeCall):
            fields[calls.FUNCTION], fields[calls.WORDS] = call.address, len(call.values)
            fields[calls.VALUES] = call.values.ctypes.data
            fields[calls.SOURCES] = call.sources.ctypes.data
            fields[calls.IS_TYPED] = callout.is_typed
        self.words = np.array([fields.get(n, 0) for n in range(calls.BINDING_WORDS)], np.uint64)


def _on_pointers(callout: Callout, call: PythonCall) -> Any:
    shapes, count = callout.operands + callout.results, len(callout.operands)

    def run(table: int) -> None:
        pointers = (ctypes.c_uint64 * len(shapes)).from_address(table)
        views = [_view(at, shape) for at, shape in zip(pointers, shapes, strict=True)]
        results = call([view.copy() for view in views[:count]])
        for view, result in zip(views[count:], results, strict=True):
            view[...] = result

    return run


def _view(address: int, shape: Shape) -> Array:
    memory: Any = (ctypes.c_char * shape.bytes).from_address(address) if shape.bytes else None
    return np.ndarray(shape.dims, shape.dtype.numpy, memory)
