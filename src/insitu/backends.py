"""The back ends, by name."""

from __future__ import annotations

from insitu.cpu.backend import CpuBackend
from insitu.errors import Error
from insitu.runtime.program import Backend


def backend_named(name: str, timed: bool = False) -> Backend:
    if name == "cpu":
        return CpuBackend(timed=timed)
    if name == "cuda":
        from insitu.cuda.backend import CudaBackend  # Only those who use it wait for its import.

        return CudaBackend(timed=timed)
    raise Error(f"unknown backend {name!r}: choose 'cpu' or 'cuda'")
