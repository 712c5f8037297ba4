"""Lowers a marked `jit` equation to one call into insitu's native code."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from jax._src import core, effects
from jax._src.interpreters import mlir
from jax._src.lib import _jax, hlo
from jax.extend import source_info_util
from jax.extend.core.primitives import dot_general_p, jit_p
from jax.extend.mlir import ir

from insitu.cache import once
from insitu.cpu.backend import CpuBackend
from insitu.errors import Error
from insitu.executable import Executable, compile_source
from insitu.frontend import handler, programs
from insitu.frontend.arguments import arguments_of
from insitu.frontend.constants import hoisting_constants
from insitu.frontend.custom_call import emit_call
from insitu.frontend.ffi_targets import adopt_ffi_targets
from insitu.frontend.marks import Mark, note_callee, options_for
from insitu.hlo.collectives import COLLECTIVES, RAGGED, TO_GLOBAL
from insitu.options import DEFAULTS, Options
from insitu.report import refuse_loop_copies
from insitu.report.facts import Argument
from insitu.runtime.program import Backend

Constants = list[tuple[Any, Any]]  # closed-over arrays, each with its abstract value

_OWN_MODULE = "insitu."
SHARDED = "insitu.sharded"  # the name of a function that XLA only partitions
EXPORTED = "insitu.exported"  # and of one that XLA never sees
_AMONG_DEVICES = re.compile(
    rf'"{TO_GLOBAL}"| (partition-id|{"|".join((*COLLECTIVES, RAGGED))})(-start)?\('
)
_DONATED = ("tf.aliasing_output", "jax.buffer_donor")

_DEFAULT_ENTRY = mlir._lowerings[jit_p]
_TAKES_OUT_AVALS = "out_avals" in inspect.signature(mlir.lower_jaxpr_to_module).parameters


class NeedsRanks(Error):
    """On ranks, `enclosing` catches this and runs the whole of what was being lowered there."""

    mark = Mark("")  # of the function that needs them


@dataclass(frozen=True)
class Platform:
    """How XLA reaches a back end. `connect` gives a custom call's target and code's address."""

    backend: Callable[[str], Backend]  # by mode
    connect: Callable[[Executable], tuple[str, int]]


@dataclass(eq=False)
class Compiled:
    """Goes among the host callbacks of the XLA program that calls it, and is itself never called.

    XLA keeps those for exactly as long as that program. It also runs a program that has any on the
    calling thread. JAX keeps it too, and would pickle it with that program.
    """

    name: str
    executable: Executable
    kept: Any  # what JAX's rules asked to have kept alive

    def __call__(self) -> None:
        raise NotImplementedError

    def __reduce__(self) -> NoReturn:
        raise Error(
            f"an executable that calls insitu's {self.name} cannot be serialised, as that code is"
            " only in this process: store a jax.export of the function, and give its `call` to"
            " insitu.jit"
        )


def _cuda() -> Platform:
    from insitu.frontend import cuda_handler

    return Platform(cuda_handler.backend, cuda_handler.connect)


PLATFORMS: dict[str, Callable[[], Platform]] = {
    "cpu": lambda: Platform(handler.backend, handler.connect),
    "cuda": _cuda,
}
LISTENERS: list[Callable[[Compiled], None]] = []


@once
def install() -> None:
    source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)
    # One rule for every platform: with one for each, jax 0.10 cannot export for several.
    mlir.register_lowering(jit_p, _lower_jit, inline=_DEFAULT_ENTRY.inline, cacheable=False)


def _lower_jit(ctx: Any, *operands: Any, name: str, **params: Any) -> Any:
    outer, mark = ctx.module_context, Mark.parse(name)
    if mark and _is_own(outer.module):
        note_callee(outer.module, mark)
    # Inside another marked function it is part of that one, and an export has to be portable.
    if not mark or _is_own(outer.module) or outer.lowering_parameters.for_export:
        return _DEFAULT_ENTRY.rule(ctx, *operands, name=name, **params)
    if outer.platforms[0] not in PLATFORMS:
        raise Error(f"insitu has no back end for {outer.platforms[0]}")
    jaxpr, donated = params["jaxpr"], params["donated_invars"]
    ordered = list(effects.ordered_effects.filter_in(jaxpr.effects))
    key = name, jaxpr, donated, outer.axis_context
    if key not in outer.cached_primitive_lowerings:
        backend = PLATFORMS[outer.platforms[0]]().backend(mark.mode)
        lowered, constants = _lower_apart(outer, mark.name, jaxpr, ordered, donated, backend)
        arguments = arguments_of(jaxpr, mark.positional, len(ordered) + len(constants))
        try:
            callee = _Callee(outer, mark, lowered, constants, arguments)
        except NeedsRanks as need:
            need.mark = mark
            raise
        outer.cached_primitive_lowerings[key] = callee
    tokens = [ctx.tokens_in.get(effect) for effect in ordered]
    results = outer.cached_primitive_lowerings[key].call(ctx, tokens, operands, bool(jaxpr.effects))
    if ordered:
        following = mlir.TokenSet(dict(zip(ordered, results, strict=False)))
        ctx.set_tokens_out(ctx.tokens_in.update_tokens(following))
    return results[len(ordered) :]


def _device_count(outer: Any) -> int:
    context = outer.axis_context  # Inside a shard_map it has a mesh.
    return int(context.mesh.size if hasattr(context, "mesh") else context.num_devices)


def _is_own(module: Any) -> bool:
    attributes = module.operation.attributes
    return "sym_name" in attributes and attributes["sym_name"].value.startswith(
        (_OWN_MODULE, f"jit_{_OWN_MODULE}")
    )


def _donates(module: Any) -> bool:
    main: Any = ir.SymbolTable(module.operation)["main"]
    arguments = main.arg_attrs if "arg_attrs" in main.attributes else []
    return any(mark in argument for argument in arguments for mark in _DONATED)


def _identity(mark: Mark, lowered: Any) -> bytes:
    """A module has only the numbers of its callbacks, so one with any is like no other."""
    if lowered.host_callbacks:
        return os.urandom(16)
    return ascii(mark).encode() + mlir.module_to_bytecode(lowered.module)


def with_rules_for(backend: Backend, parameters: Any) -> Any:
    """JAX's rule for products on a CPU refuses the algorithms that need tensor cores."""
    if isinstance(backend, CpuBackend):
        return parameters
    general = dot_general_p, mlir._lowerings[dot_general_p].rule
    rules = *(parameters.override_lowering_rules or ()), general
    return replace(parameters, override_lowering_rules=rules)


def _lower_apart(
    outer: Any, name: str, jaxpr: Any, ordered: list[Any], donated: Sequence[bool], backend: Backend
) -> tuple[Any, Constants]:
    """A module that takes tokens, the constants that are returned with it, and the operands."""
    with hoisting_constants(jaxpr) as jaxpr:
        constants = core.jaxpr_const_args(jaxpr.jaxpr)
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
            arg_names=["closed_over"] * len(constants) + list(names),
            lowering_parameters=with_rules_for(backend, outer.lowering_parameters),
        )
    return lowered, constants


class _Callee:
    """A marked function, compiled for the module that calls it."""

    def __init__(
        self,
        outer: Any,
        mark: Mark,
        lowered: Any,
        constants: Constants,
        arguments: Sequence[Argument],
    ) -> None:
        platform = PLATFORMS[outer.platforms[0]]()
        backend, devices = platform.backend(mark.mode), _device_count(outer)
        self.executable = compile_module(
            lowered.module, lowered._asdict(), backend, devices, mark.options, arguments
        )
        self.constants = constants
        if mark.mode == "strict":
            refuse_loop_copies(self.executable.report)
        self.target, address = platform.connect(self.executable)
        self.ticket = programs.enter(
            self.executable, _identity(mark, lowered), address, _donates(outer.module)
        )
        main: Any = ir.SymbolTable(lowered.module.operation)["main"]  # in a context of its own
        self.result_types = [ir.Type.parse(str(each)) for each in main.type.results]
        compiled = Compiled(mark.name, self.executable, lowered.keepalive)
        outer.add_host_callback(compiled)
        outer.add_keepalive(compiled)
        for listener in LISTENERS:
            listener(compiled)

    def call(self, ctx: Any, tokens: list[Any], operands: Any, has_effects: bool) -> list[Any]:
        given = list(tokens)
        for value, aval in self.constants:
            given += mlir.ir_constants(value, const_lowering=ctx.const_lowering, aval=aval)
        given += operands
        aliases = self.executable.aliases
        return emit_call(self.target, self.ticket, given, self.result_types, aliases, has_effects)


def compile_module(
    module: Any,
    facts: Mapping[str, Any],
    backend: Backend,
    devices: int = 1,
    options: Options = DEFAULTS,
    arguments: Sequence[Argument] = (),
) -> Executable:
    """Compile the StableHLO that JAX has lowered a function to. `facts` are JAX's about it."""
    text = hlo_text(module, facts)
    adopt_ffi_targets(text)
    if devices > 1 and _AMONG_DEVICES.search(text):
        raise NeedsRanks(
            "a function for several devices can only be called, and only in a script that"
            f" `insitu run -n {devices}` starts"
        )
    executable = compile_source(text, backend, None, options_for(module, options), arguments)
    if callbacks := facts["host_callbacks"]:
        executable.host.callbacks = callbacks
    return executable


def hlo_text(module: Any, facts: Mapping[str, Any]) -> str:
    if facts["shape_poly_state"].uses_dim_vars:  # It calls an export with symbolic dimensions.
        module = mlir.refine_polymorphic_shapes(module)
    printing = hlo.HloPrintOptions.short_parsable()
    printing.print_metadata = True
    computation = _jax.mlir.mlir_module_to_xla_computation(mlir.module_to_bytecode(module))
    return str(computation.as_hlo_module().to_string(printing))
