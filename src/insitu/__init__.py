"""A compiler and runtime for XLA's HLO that updates arrays in place."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError("insitu does not support Windows: use it under WSL")

from insitu import forks, jax_gpu_targets  # noqa: F401  They must see what happens from now on.
from insitu.errors import Error, needing_jax

if TYPE_CHECKING:
    from insitu import distributed, memory
    from insitu.callouts import register_custom_call
    from insitu.executable import compile
    from insitu.exporter import export
    from insitu.frontend.jit import explain, jit
    from insitu.frontend.profiling import profile
    from insitu.frontend.scripts import enabled

__all__ = [
    "Error",
    "compile",
    "distributed",
    "enabled",
    "explain",
    "export",
    "jit",
    "memory",
    "profile",
    "register_custom_call",
]

# Loaded on first use, so that importing insitu is quick and the core needs no JAX.
_HOMES = {
    "compile": "executable",
    "enabled": "frontend.scripts",
    "export": "exporter",
    "profile": "frontend.profiling",
    "register_custom_call": "callouts",
    **dict.fromkeys(["explain", "jit"], "frontend.jit"),
}


def __getattr__(name: str) -> Any:
    if name in ("distributed", "memory"):
        with needing_jax(f"insitu.{name}"):
            return importlib.import_module(f"insitu.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'insitu' has no attribute {name!r}")
    with needing_jax(f"insitu.{name}"):
        found = globals()[name] = getattr(importlib.import_module(f"insitu.{_HOMES[name]}"), name)
    return found
