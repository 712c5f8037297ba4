"""Stands in for XLA in the child of a fork.

XLA compiles, runs and copies on thread pools, which a child does not inherit and cannot start
again. So there insitu compiles whatever JAX would give to XLA, and calls it from Python. For
`insitu.jit` that is the module with the one custom call.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from insitu import jax_internals
from insitu.cpu.support import LINE
from insitu.cpu.support.python import take_failure
from insitu.errors import Error
from insitu.executable import Executable
from insitu.frontend.marks import Mark, tickets_of
from insitu.frontend.modules import compile_module
from insitu.hlo.shape import DTYPE_OF_NUMPY, Array
from insitu.jax_internals import CalledFromPython, Lowering

_DISPATCH_COPIES_ON_THREADS = jax.__version_info__ < (0, 12)


def take_over() -> None:
    jax_internals.wrap("compile_lowering", _compile)
    jax_internals.wrap("put_on_devices", _put_without_copying)
    jax_internals.forget_fast_paths()  # They go straight to XLA.


def _compile(_: Any, computation: Any, *__: Any, **___: Any) -> Any:
    if "in_child" not in vars(computation):
        computation.in_child = _executable_for(jax_internals.lowering_of(computation))
    return computation.in_child


def _executable_for(lowering: Lowering) -> Any:
    """What the parent compiled serves if XLA runs it on the calling thread, or insitu cannot."""
    parents, module = lowering.executable, lowering.module
    if parents is not None and (lowering.callbacks or tickets_of(module)):
        return _ThroughPython(parents) if _DISPATCH_COPIES_ON_THREADS else parents
    try:
        if lacking := _what_needs_xla(lowering):
            raise Error(f"{lacking} cannot be used after a fork: use the `spawn` start method")
        executable = compile_module(module, lowering.callbacks, Mark(""))
    except Error:
        if parents is None:
            raise
        return parents
    return CalledFromPython(lowering, partial(_run, lowering, executable))


class _ThroughPython:
    """JAX's fast dispatch takes only its own class, and would skip `_put_without_copying`."""

    def __init__(self, executable: Any) -> None:
        self._executable = executable

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executable, name)


def _put_without_copying(
    put: Callable[..., Any], aval: Any, sharding: Any, parts: Any, *rest: Any, **named: Any
) -> Any:
    """XLA takes an array as it is only if it is aligned, and may otherwise copy it on a thread."""
    parts = [_aligned(part) if isinstance(part, np.ndarray) else part for part in parts]
    return put(aval, sharding, parts, *rest, **named)


def _aligned(array: Array) -> Array:
    if array.flags.c_contiguous and array.ctypes.data % LINE == 0:
        return array
    room = np.empty(array.nbytes + LINE, np.uint8)
    copy: Array = np.ndarray(array.shape, array.dtype, room.data, -room.ctypes.data % LINE)
    copy[...] = array
    return copy


def _run(lowering: Lowering, executable: Executable, arguments: list[Any]) -> list[Any]:
    """It copies a donated argument, and leaves it alive."""
    inputs = (*arguments, *lowering.references)
    given = [jax_internals.contents_of(x) if isinstance(x, jax.Ref) else x for x in inputs]
    try:
        leaves = executable(*[None] * lowering.tokens, *map(_as_numpy, given))[lowering.tokens :]
    except Error as error:
        raise take_failure(str(error)) or error from None
    results = []
    for leaf, aval, owner in zip(leaves, lowering.out_avals, lowering.owners, strict=True):
        if owner is None:
            results.append(_as_jax(leaf, aval, lowering.is_committed))
        else:
            jax_internals.replace_contents(
                given[owner], _as_jax(leaf, aval, given[owner].committed)
            )
    return results


def _what_needs_xla(lowering: Lowering) -> str | None:
    if lowering.platform != "cpu" or lowering.device_count > 1:
        return "a GPU, or several devices,"
    for aval in (*lowering.in_avals, *lowering.out_avals):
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
    sharding = jax.sharding.SingleDeviceSharding(device)
    physical = jax_internals.physical_aval(aval)
    array = jax_internals.put_on_devices(
        physical, sharding, [_aligned(result)], [device], committed
    )
    is_key = jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key)
    return jax.random.wrap_key_data(array, dtype=aval.dtype) if is_key else array
