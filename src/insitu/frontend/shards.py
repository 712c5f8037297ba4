"""One rank's part of a sharded array."""

from __future__ import annotations

import math
from typing import Any, NoReturn

import jax
import numpy as np
from jax.sharding import NamedSharding

from insitu.collectives.world import world_of
from insitu.cuda.arrays import gpu_of
from insitu.errors import Error
from insitu.hlo.shape import Array


def own_index(sharding: Any, shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Rank n stands for the nth device of the mesh."""
    places = list(sharding.devices_indices_map(shape).values())
    return tuple(places[world_of(len(places)).rank])


class Shard:
    """This rank's `data`, of an array whose `shape` is spread over the ranks as `sharding` says."""

    def __new__(cls, data: Any = None, sharding: Any = None, *_: Any, **__: Any) -> Any:
        """One device has no use for parts, and without ranks `insitu.jit` takes only arrays."""
        is_whole = getattr(sharding, "num_devices", None) == 1
        return jax.device_put(data, sharding) if is_whole else super().__new__(cls)

    def __init__(self, data: Any, sharding: Any, shape: tuple[int, ...] | None = None) -> None:
        self.data, self.sharding = data if hasattr(data, "dtype") else np.asarray(data), sharding
        self.shape = shape if shape is not None else _whole_shape(np.shape(data), sharding)

    @property
    def dtype(self) -> Any:
        return jax.dtypes.canonicalize_dtype(self.data.dtype, allow_extended_dtype=True)

    @property
    def index(self) -> tuple[slice, ...]:
        """Where the data lies in the whole array."""
        return own_index(self.sharding, self.shape)

    def gather(self) -> Any:
        """The whole array. Every rank must call this."""
        if self.sharding.is_fully_replicated:
            return jax.device_put(np.asarray(self.data) if is_on_gpu(self.data) else self.data)
        places = self.sharding.devices_indices_map(self.shape).values()
        parts = world_of(len(places)).gather(bits_of(self.data))
        whole = np.empty(self.shape + parts.shape[1 + len(self.shape) :], parts.dtype)
        for place, part in zip(places, parts, strict=True):
            whole[place] = part
        return jax.device_put(from_bits(whole, self.dtype))

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise Error("this rank holds only a part of the array: use its .data, or .gather() it")

    def __repr__(self) -> str:
        return f"Shard({self.dtype}{list(np.shape(self.data))} of {list(self.shape)})"


def as_jax_array(shard: Shard) -> Any:
    """The whole array, spread over the devices that stand for the ranks. All must ask together."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(shard.gather(), shard.sharding)


def bits_of(x: Any) -> Array:
    """A random key is its words, along further axes."""
    return np.asarray(jax.random.key_data(x) if _is_key(getattr(x, "dtype", float)) else x)


def from_bits(bits: Any, dtype: Any) -> Any:
    if not _is_key(dtype):
        return bits
    return jax.random.wrap_key_data(jax.device_put(np.asarray(bits)), dtype=dtype)


def is_on_gpu(x: Any) -> bool:
    return not isinstance(x, np.ndarray) and not _is_key(x.dtype) and gpu_of(x) is not None


def _is_key(dtype: Any) -> bool:
    return bool(jax.numpy.issubdtype(dtype, jax.dtypes.prng_key))


def _whole_shape(shape: tuple[int, ...], sharding: Any) -> tuple[int, ...]:
    if not isinstance(sharding, NamedSharding) or len(sharding.spec) > len(shape):
        raise Error(f"a shard of shape {shape} needs a NamedSharding that fits it, not {sharding}")
    specs = [*sharding.spec, *[None] * (len(shape) - len(sharding.spec))]
    names = (axes if isinstance(axes, tuple) else [axes] * (axes is not None) for axes in specs)
    parts = (math.prod(sharding.mesh.shape[name] for name in axes) for axes in names)
    return tuple(size * count for size, count in zip(shape, parts, strict=True))
