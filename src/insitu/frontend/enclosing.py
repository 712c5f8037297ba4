"""Runs on the ranks what JAX makes around an `insitu.jit` function with a `shard_map`.

That is a `jax.jit` that calls one, or what `jax.grad` or `jax.vmap` derive from one. XLA cannot
run such a program, since a rank is not one of its devices, so insitu compiles all of it. JAX goes
on with the results, and therefore gets them whole.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import replace
from functools import wraps
from typing import Any

import jax
from jax._src import pjit
from jax.extend.core import jaxpr_as_fun

from insitu.cache import once
from insitu.frontend import lowering
from insitu.frontend.sharded import Sharded
from insitu.frontend.shards import as_jax_array

# For each jaxpr whose lowering has asked for ranks, by the shardings that its `jit` was given.
_on_ranks: weakref.WeakKeyDictionary[Any, dict[Hashable, Sharded]] = weakref.WeakKeyDictionary()


@once
def install() -> None:
    run_on_xla = pjit._pjit_call_impl_python

    @wraps(run_on_xla)
    def run(*args: Any, jaxpr: Any, **params: Any) -> Any:
        shardings = params["in_shardings"], params["out_shardings"]
        known = _on_ranks.get(jaxpr, {}).get(shardings)
        program = known.program_for(args, {})[0] if known else None
        if not program:
            try:
                return run_on_xla(*args, jaxpr=jaxpr, **params)
            except lowering.NeedsRanks as need:
                known = Sharded(_flat_jit(jaxpr, *shardings), replace(need.mark, positional=()))
                if not (program := known.program_for(args, {})[0]):
                    raise
                _on_ranks.setdefault(jaxpr, {})[shardings] = known
        results = [as_jax_array(shard) for shard in program(args)]
        return results, None, None, []  # With no executable, JAX comes here for every call.

    pjit._pjit_call_impl_python = run


def _flat_jit(jaxpr: Any, given: tuple[Any, ...], made: tuple[Any, ...]) -> Any:
    weak = weakref.ref(jaxpr)

    def call(*args: Any) -> Any:
        return tuple(jaxpr_as_fun(weak())(*args))

    def stated(shardings: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(x if isinstance(x, jax.sharding.Sharding) else None for x in shardings)

    call.__name__ = lowering.SHARDED
    return jax.jit(call, in_shardings=stated(given), out_shardings=stated(made), keep_unused=True)
