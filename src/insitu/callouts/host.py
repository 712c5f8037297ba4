"""The Python side of a program's effects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from queue import Queue
from typing import Any

import numpy as np

from insitu.callouts.callout import FEEDS, JAX_CALLBACKS, TARGETS, Callout, NativeTarget
from insitu.callouts.native import NativeCall
from insitu.errors import Error
from insitu.hlo.shape import TOKEN, Array, Shape

RNG_STATE = "rng-get-and-update-state"
FIRST_RNG_STATE = 0x7012395  # XLA's

PythonCall = Callable[[list[Array]], list[Array]]


@dataclass(eq=False)
class Host:
    """What one executable keeps from call to call. Feeds hold one array an entry."""

    callbacks: Sequence[Callable[..., Any]] = ()  # JAX's, by their index
    infeed: Queue[Any] = field(default_factory=Queue)
    outfeed: Queue[Array] = field(default_factory=Queue)
    rng_state: Array = field(default_factory=lambda: np.array([FIRST_RNG_STATE, 0], np.uint64))

    def bind(self, callout: Callout) -> PythonCall | NativeCall:
        """What to run. A Python call may keep its operands, and its results are checked."""
        if callout.opcode in FEEDS or callout.target in JAX_CALLBACKS:
            return lambda operands: _checked(callout, self._serve(callout, operands))
        if callout.target not in TARGETS:
            raise Error(f"{callout.description} is registered to run only on a GPU")
        target = TARGETS[callout.target]
        if isinstance(target, NativeTarget):
            return NativeCall(callout, target)
        return lambda operands: _checked(callout, target(*_arrays(operands), **callout.attributes))

    def _serve(self, callout: Callout, operands: list[Array]) -> Any:
        if callout.opcode == "infeed":
            return [self.infeed.get() for shape in callout.results if shape.dtype is not TOKEN]
        if callout.opcode == "outfeed":
            for array in _arrays(operands):
                self.outfeed.put(array)
            return None
        index = callout.attributes.get("index", -1)
        if index not in range(len(self.callbacks)):
            raise Error(f"{callout.description}: HLO text holds no callbacks, so use insitu.jit")
        results = self.callbacks[index](*(None if _is_token(x) else x for x in operands))
        return [result for result in results if result is not None]


def _is_token(array: Array) -> bool:
    return bool(array.dtype == TOKEN.numpy)


def _arrays(operands: list[Array]) -> list[Array]:
    return [operand for operand in operands if not _is_token(operand)]


def _checked(callout: Callout, given: Any) -> list[Array]:
    """The results, with their tokens."""
    parts = [] if given is None else given if isinstance(given, tuple | list) else [given]
    arrays = [np.asarray(part) for part in parts]
    wanted = [shape for shape in callout.results if shape.dtype is not TOKEN]
    if len(arrays) != len(wanted) or not all(map(_fits, arrays, wanted)):
        found = ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)
        expected = ", ".join(f"{shape.dtype.numpy}{list(shape.dims)}" for shape in wanted)
        raise Error(f"{callout.description} got ({found}), expected ({expected})")
    rest = iter(arrays)
    return [np.zeros((), TOKEN.numpy) if s.dtype is TOKEN else next(rest) for s in callout.results]


def _fits(array: Array, shape: Shape) -> bool:
    return bool(array.dtype == shape.dtype.numpy and array.shape == shape.dims)
