"""Lowers a marked `jit` equation to one call into insitu's native code."""

from __future__ import annotations

import inspect
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core.primitives import dot_general_p, jit_p
from jax.extend.mlir import ir
from jax.interpreters import mlir

from insitu import jax_internals
from insitu.cache import once
from insitu.errors import Error
from insitu.frontend import handler
from insitu.frontend.custom_call import emit_call
from insitu.frontend.hoisting import hoisting_constants
from insitu.frontend.marks import Mark, mark_module, mark_of, note_callee, note_ticket
from insitu.frontend.modules import compile_module, donates, main_of
from insitu.frontend.programs import Compiled

Constants = list[tuple[Any, Any]]  # closed-over arrays, each with its abstract value

_OWN_MODULE = "insitu."
SHARDED = "insitu.sharded"  # the name of a function that XLA only partitions
EXPORTED = "insitu.exported"  # and of one that XLA never sees
COMPILE_EVENT = "/insitu/compile_duration"
_TAKES_OUT_AVALS = "out_avals" in inspect.signature(mlir.lower_jaxpr_to_module).parameters

# JAX's caches are keyed on this, so neither compiler's code is taken for the other's. It is "on"
# inside `insitu.enabled()`, or "timed" to put clocks into every program.
IS_ENABLED = jax.make_user_context("")
LISTENERS: list[Callable[[Compiled], None]] = []


def handler_for(platform: str) -> ModuleType:
    """It has `backend(mode)`, and `connect(executable)` for a target and the code's address."""
    if platform == "cuda":
        from insitu.frontend import cuda_handler  # Only those who use it wait for its import.

        return cuda_handler
    if platform != "cpu":
        raise Error(f"insitu has no back end for {platform}")
    return handler


def mode_for(mark: Mark) -> str:
    return "timed" if IS_ENABLED.value == "timed" else mark.mode


def announce(compiled: Compiled) -> None:
    for listener in LISTENERS.copy():
        listener(compiled)


@once
def install() -> None:
    source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)
    default = jax_internals.lowering_rules[jit_p]

    def lower(ctx: Any, *operands: Any, name: str, **params: Any) -> Any:
        mark = Mark.parse(name)
        if mark and (callee := _callee(ctx.module_context, mark, **params)):
            return callee.call(ctx, operands)
        return default.rule(ctx, *operands, name=name, **params)

    # One rule for every platform: with one for each, jax 0.10 cannot export for several.
    mlir.register_lowering(jit_p, lower, inline=default.inline, cacheable=False)


def _callee(outer: Any, mark: Mark, jaxpr: Any, donated_invars: Any, **_: Any) -> _Callee | None:
    """None if the function becomes part of the module, all of which insitu is to compile."""
    module = outer.module
    if _is_own(module):
        note_callee(module, mark)
        return None
    if outer.lowering_parameters.for_export:  # That has to be portable.
        return None
    owner = ir.InsertionPoint.current.block.owner
    is_outermost = owner == main_of(module)  # Otherwise the `jit` around the mark is a function.
    if _device_count(outer) > 1:
        if outer.platforms[0] != "cpu":
            raise Error("insitu runs on several GPUs only as ranks: see `insitu.distributed`")
        if is_outermost or not mark_of(module):
            mark_module(module, mark if is_outermost else Mark(mark.name))
        note_callee(module, mark)
        return None
    key = mark, jaxpr, donated_invars, outer.axis_context
    if is_new := key not in outer.cached_primitive_lowerings:
        outer.cached_primitive_lowerings[key] = _Callee(outer, mark, jaxpr, donated_invars)
    if IS_ENABLED.value and not is_outermost:  # It has been refused, if insitu.jit refuses it.
        note_callee(module, mark)
        return None
    callee: _Callee = outer.cached_primitive_lowerings[key]
    if is_new:
        outer.add_keepalive(callee.compiled)
        note_ticket(module, callee.compiled.ticket)
        announce(callee.compiled)
    return callee


def _device_count(outer: Any) -> int:
    context = outer.axis_context  # Inside a shard_map it has a mesh.
    return int(context.mesh.size if hasattr(context, "mesh") else context.num_devices)


def _is_own(module: Any) -> bool:
    attributes = module.operation.attributes
    return "sym_name" in attributes and attributes["sym_name"].value.startswith(
        (_OWN_MODULE, f"jit_{_OWN_MODULE}")
    )


def with_own_rules(parameters: Any, is_cpu: bool) -> Any:
    """JAX's rule for products on a CPU refuses the algorithms that need tensor cores."""
    rules = [*(parameters.override_lowering_rules or ()), (jax_internals.ragged_dot_p, _ragged_dot)]
    if not is_cpu:
        rules.append((dot_general_p, jax_internals.lowering_rules[dot_general_p].rule))
    return replace(parameters, override_lowering_rules=tuple(rules))


def _ragged_dot(ctx: Any, *operands: Any, **params: Any) -> Any:
    """On a CPU, JAX would multiply every row by every group's matrix."""
    is_plain = [aval.ndim for aval in ctx.avals_in[::2]] == [2, 1]
    is_plain &= not any(params["ragged_dot_dimension_numbers"].dot_dimension_numbers[1])
    is_plain &= isinstance(params["precision"], tuple | None)
    if is_plain:
        return jax_internals.lower_ragged_dot(ctx, *operands, **params, platform="gpu")
    return jax_internals.lowering_rules[jax_internals.ragged_dot_p].rule(ctx, *operands, **params)


def _lower_apart(
    outer: Any, name: str, jaxpr: Any, ordered: list[Any], donated: Sequence[bool]
) -> tuple[Any, Constants]:
    """A module that takes tokens, the constants that are returned with it, and the operands."""
    own = outer.lowering_parameters
    with hoisting_constants(jaxpr) as jaxpr:
        constants = jax_internals.constants_of(jaxpr.jaxpr)
        names = jaxpr.jaxpr.debug_info.safe_arg_names(len(jaxpr.in_avals))
        lowered = mlir.lower_jaxpr_to_module(
            _OWN_MODULE + name,
            jaxpr,
            num_const_args=len(constants),
            in_avals=[*(aval for _, aval in constants), *jaxpr.in_avals],
            **({"out_avals": jaxpr.out_avals} if _TAKES_OUT_AVALS else {}),
            ordered_effects=ordered,
            platforms=["cpu"],  # JAX's rules for a GPU call its own kernels, which we cannot fuse.
            backend=None,
            axis_context=outer.axis_context,
            donated_args=[False] * len(constants) + list(donated),
            arg_names=[""] * len(constants) + list(names),
            lowering_parameters=with_own_rules(own, outer.platforms[0] == "cpu"),
        )
    return lowered, constants


class _Callee:
    """A marked function, compiled for the module that calls it."""

    def __init__(self, outer: Any, mark: Mark, jaxpr: Any, donated: Sequence[bool]) -> None:
        platform = handler_for(outer.platforms[0])
        self.ordered = list(jax_internals.ordered_effects.filter_in(jaxpr.effects))
        self.has_effects = bool(jaxpr.effects)
        lowered, self.constants = _lower_apart(outer, mark.name, jaxpr, self.ordered, donated)
        backend, start = platform.backend(mode_for(mark)), time.time()
        executable = compile_module(lowered.module, lowered.host_callbacks, mark, backend)
        jax.monitoring.record_event_time_span(COMPILE_EVENT, start, time.time(), fun_name=mark.name)
        self.target, address = platform.connect(executable)
        self.compiled = Compiled(mark.name, executable, lowered.keepalive)
        self.compiled.enter(address, donates(outer.module))
        results = main_of(lowered.module).type.results  # in a context of its own
        self.result_types = [ir.Type.parse(str(each)) for each in results]

    def call(self, ctx: Any, operands: Any) -> list[Any]:
        given = [ctx.tokens_in.get(effect) for effect in self.ordered]
        for value, aval in self.constants:
            given += mlir.ir_constants(value, const_lowering=ctx.const_lowering, aval=aval)
        ticket, aliases = self.compiled.ticket, self.compiled.executable.aliases
        results = emit_call(
            self.target, ticket, [*given, *operands], self.result_types, aliases, self.has_effects
        )
        if self.ordered:
            following = mlir.TokenSet(dict(zip(self.ordered, results, strict=False)))
            ctx.set_tokens_out(ctx.tokens_in.update_tokens(following))
        return results[len(self.ordered) :]
