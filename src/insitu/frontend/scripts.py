"""`insitu.enabled`: every `jax.jit` runs on insitu, whenever and by whom it was made."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import jax
from jax._src.interpreters import pxla
from jax.extend import core

from insitu.cache import once
from insitu.collectives.world import is_launched
from insitu.frontend import enclosing, forked, lowering
from insitu.frontend.failures import raise_if_stopped
from insitu.frontend.marks import Mark

_JAX_SOURCE = f" at {os.path.dirname(jax.__file__)}{os.sep}"
_LOOPS = ("while", "scan")
_open_blocks, _lock = 0, threading.Lock()


@contextmanager
def enabled() -> Iterator[None]:
    """Run on insitu what JAX would compile with XLA, in every thread, until the block ends."""
    _count_blocks(1)
    try:
        yield
    except Exception as error:
        raise_if_stopped(error)
        raise
    finally:
        _count_blocks(-1)


def _count_blocks(change: int) -> None:
    """Blocks in different threads may end in any order."""
    global _open_blocks
    with _lock:
        _install().set_global(_open_blocks + change > 0)
        _open_blocks += change


@once
def _install() -> Any:
    """JAX's caches are keyed on the switch, so neither compiler's code is taken for the other's."""
    switch, lower = jax.make_user_context(False), pxla.lower_sharding_computation
    lowering.install()
    forked.install()
    if is_launched():
        enclosing.install()

    @wraps(lower)
    def lower_on_insitu(jaxpr: Any, api: str, name: str, *args: Any, **kwargs: Any) -> Any:
        if switch.value and lowering.SHARDED not in name and _is_wanted(jaxpr.jaxpr):
            *_, donated = args
            jaxpr = _as_marked_call(jaxpr, name, donated)
        return lower(jaxpr, api, name, *args, **kwargs)

    pxla.lower_sharding_computation = lower_on_insitu
    return switch


def _is_wanted(jaxpr: Any) -> bool:
    """Not JAX's own eager operations, unless they loop, nor what is on insitu already."""
    if len(jaxpr.eqns) == 1 and Mark.parse(jaxpr.eqns[0].params.get("name", "")):
        return False
    if _JAX_SOURCE in (jaxpr.debug_info.func_src_info or ""):
        return any(equation.primitive.name in _LOOPS for equation in jaxpr.eqns)
    return bool(jaxpr.eqns)


def _as_marked_call(jaxpr: Any, name: str, donated: tuple[bool, ...]) -> Any:
    def call(*args: Any) -> Any:
        return core.jaxpr_as_fun(jaxpr)(*args)

    call.__name__ = str(Mark(name))
    inner = jax.jit(call, donate_argnums=[n for n, is_donated in enumerate(donated) if is_donated])
    outer = jax.jit(lambda *args: inner(*args)).trace(*jaxpr.in_avals).jaxpr
    for equation in outer.eqns:  # A report names the arguments as the user's function does.
        if (callee := equation.params.get("jaxpr")) and len(callee.in_avals) == len(donated):
            names = jaxpr.jaxpr.debug_info.arg_names
            callee.jaxpr._debug_info = callee.jaxpr.debug_info._replace(arg_names=names)
    return outer
