"""Stands in for XLA in the child of a fork.

XLA compiles, runs and copies on thread pools, which a child does not inherit and cannot start
again. So there insitu compiles whatever JAX would give to XLA, and calls it from Python. For
`insitu.jit` that is the module with the one custom call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core, stages
from jax._src.interpreters import pxla
from jax._src.lib import _jax

from insitu.cache import once
from insitu.cpu.backend import CpuBackend
from insitu.cpu.support import LINE
from insitu.cpu.support.python import take_failure
from insitu.errors import Error
from insitu.forks import once_xla_is_lost
from insitu.frontend import lowering
from insitu.hlo.shape import DTYPE_OF_NUMPY, Array

_DISPATCH_COPIES_ON_THREADS = jax.__version_info__ < (0, 12)
_put_on_devices = pxla.batched_device_put


@once
def install() -> None:
    once_xla_is_lost(_take_over)


def _take_over() -> None:
    pxla.MeshComputation.compile = _compile  # type: ignore[method-assign,assignment]
    pxla.batched_device_put = _put_without_copying  # type: ignore[assignment]
    _jax.PjitFunctionCache.clear_all()  # JAX's fast dispatch goes straight to XLA.


def _compile(computation: Any, *_: Any, **__: Any) -> Any:
    if "_in_child" not in vars(computation):
        computation._in_child = _executable_for(computation)
    return computation._in_child


def _executable_for(computation: Any) -> Any:
    """What the parent compiled serves if XLA runs it on the calling thread, or insitu cannot."""
    parents, facts = computation._executable, computation.compile_args
    if parents is not None and facts["host_callbacks"]:  # as every `insitu.jit` function has
        return _ThroughPython(parents) if _DISPATCH_COPIES_ON_THREADS else parents
    try:
        return _Executable(computation.stablehlo(), facts)
    except Error:
        if parents is None:
            raise
        return parents


class _ThroughPython:
    """JAX's fast dispatch takes only its own class, and would skip `_put_without_copying`."""

    def __init__(self, executable: Any) -> None:
        self._executable = executable

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executable, name)


def _put_without_copying(aval: Any, sharding: Any, parts: Any, *rest: Any, **named: Any) -> Any:
    """XLA takes an array as it is only if it is aligned, and may otherwise copy it on a thread."""
    parts = [_aligned(part) if isinstance(part, np.ndarray) else part for part in parts]
    return _put_on_devices(aval, sharding, parts, *rest, **named)


def _aligned(array: Array) -> Array:
    if array.flags.c_contiguous and array.ctypes.data % LINE == 0:
        return array
    room = np.empty(array.nbytes + LINE, np.uint8)
    copy: Array = np.ndarray(array.shape, array.dtype, room.data, -room.ctypes.data % LINE)
    copy[...] = array
    return copy


class _Executable(stages.Executable):
    """What JAX uses of a `MeshExecutable`. It copies a donated argument, and leaves it alive."""

    def __init__(self, module: Any, facts: dict[str, Any]) -> None:
        if lacking := _what_needs_xla(facts):
            raise Error(f"{lacking} cannot be used after a fork: use the `spawn` start method")
        self._facts, self._tokens = facts, len(facts["ordered_effects"])
        self._run = lowering.compile_module(module, facts, CpuBackend())

    def create_cpp_call(self, params: Any) -> None:
        return None

    def shard_const_args(self, constants: Sequence[Any]) -> list[Any]:
        return list(constants)

    def call(self, *arguments: Any) -> list[Any]:
        kept = [x for n, x in enumerate(arguments) if n in self._facts["kept_var_idx"]]
        avals = self._facts["global_out_avals"]
        closed_over, owners = self._facts.get("mut") or ([], [None] * len(avals))
        given = [x._refs._buf if isinstance(x, jax.Ref) else x for x in (*kept, *closed_over)]
        try:
            leaves = self._run(*[None] * self._tokens, *map(_as_numpy, given))
        except Error as error:
            raise take_failure(str(error)) or error from None
        results = []
        for leaf, aval, owner in zip(leaves[self._tokens :], avals, owners, strict=True):
            if owner is None:
                results.append(_as_jax(leaf, aval, self._facts["committed"]))
            else:  # the new contents of a mutable array
                given[owner]._replace_with(_as_jax(leaf, aval, given[owner].committed))
        return results

    unsafe_call = call


def _what_needs_xla(facts: dict[str, Any]) -> str | None:
    if facts["backend"].platform != "cpu" or facts["num_devices"] > 1:
        return "a GPU, or several devices,"
    for aval in (*facts["global_in_avals"], *facts["global_out_avals"]):
        if (dtype := DTYPE_OF_NUMPY.get(aval.dtype)) and dtype.bits in (2, 4):  # XLA packs these.
            return f"an argument or a result of type {aval.dtype}"
    return None


def _as_numpy(argument: Any) -> Array:
    dtype = jax.typeof(argument).dtype
    if jax.numpy.issubdtype(dtype, jax.dtypes.prng_key):
        return _as_numpy(jax.random.key_data(argument))
    view = np.asarray(argument, bool if dtype == jax.dtypes.float0 else dtype).view()
    view.flags.writeable = False  # so that donation leaves it alone
    return view


def _as_jax(result: Array, aval: Any, committed: bool) -> Any:
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(aval.shape, aval.dtype)
    device = jax.local_devices(backend="cpu")[0]
    sharding, physical = jax.sharding.SingleDeviceSharding(device), core.physical_aval(aval)
    array = _put_without_copying(physical, sharding, [result], [device], committed)
    is_key = jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key)
    return jax.random.wrap_key_data(array, impl=aval.dtype._impl) if is_key else array
