"""For a JAX script that runs on several MPI ranks."""

from __future__ import annotations

import jax

from insitu.collectives.world import is_launched, join
from insitu.errors import Error
from insitu.frontend.sharded import use_gpus
from insitu.frontend.shards import Shard

__all__ = ["Shard", "initialize", "rank", "size"]


def initialize(backend: str = "cpu") -> None:
    """Give JAX one CPU device to stand for each rank. Call it before anything else uses JAX.

    With the backend "cuda", sharded functions run on the ranks' GPUs, which JAX then leaves alone.
    """
    if backend not in ("cpu", "cuda"):
        raise Error(f"unknown backend {backend!r}: choose 'cpu' or 'cuda'")
    if backend == "cuda":
        jax.config.update("jax_platforms", "cpu")
        use_gpus()
    try:
        jax.config.update("jax_num_cpu_devices", size())
    except RuntimeError:
        if len(jax.devices("cpu")) != size():
            raise Error("call insitu.distributed.initialize() before JAX makes an array") from None


def rank() -> int:
    return join().rank if is_launched() else 0


def size() -> int:
    return join().size if is_launched() else 1
