"""The back ends, by name."""

from __future__ import annotations

from typing import TYPE_CHECKING

from insitu.errors import Error

if TYPE_CHECKING:
    from insitu.runtime.program import Backend


def backend_named(name: str, timed: bool = False) -> Backend:
    """Only those who use one wait for its import."""
    if name == "cpu":
        from insitu.cpu.backend import CpuBackend

        return CpuBackend(timed=timed)
    if name == "cuda":
        from insitu.cuda.backend import CudaBackend

        return CudaBackend(timed=timed)
    raise Error(f"unknown backend {name!r}: choose 'cpu' or 'cuda'")
