"""Compiles a StableHLO module that JAX has lowered a function to."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from jax.extend.mlir import ir, refine_polymorphic_shapes
from jax.interpreters import mlir

from insitu import jax_internals
from insitu.cache import cached
from insitu.callouts.callout import names_a_target
from insitu.executable import Executable, compile_source
from insitu.frontend.arguments import arguments_of
from insitu.frontend.constants import lift_constants, restore_constants
from insitu.frontend.ffi_targets import adopt_ffi_targets
from insitu.frontend.marks import Mark, options_for
from insitu.hlo import Module, parse
from insitu.sources import Source

if TYPE_CHECKING:
    from insitu.runtime.program import Backend

_NAMES = re.compile(r'(?<=^module )@\S+ |jax\.result_info = "(?:[^"\\]|\\.)*"(?:, )?')
_DONATED = ("tf.aliasing_output", "jax.buffer_donor")
_NOT_THE_CALLER_S = ("jax.token", "jax.const")


def compile_module(
    module: Any,
    callbacks: Sequence[Callable[..., Any]],
    mark: Mark,
    backend: Backend | None = None,
    partitioned: str | None = None,
) -> Executable:
    """`partitioned` is the HLO of one device, to compile in the module's place."""
    text = partitioned or nameless_text(module)
    adopt_ffi_targets(text)
    source = partitioned or _source(module, text)
    arguments = partial(arguments_of, _paths(module), mark.positional)
    executable = compile_source(source, backend, None, options_for(module, mark.options), arguments)
    if callbacks:
        executable.host.callbacks = callbacks
    if mark.mode in ("error", "strict"):
        cached([executable.key, mark.mode], partial(_refuse_copies, executable, mark.mode))
    return executable


def nameless_text(module: Any) -> str:
    """Without source positions, its own name or those of its results."""
    return _NAMES.sub("", module.operation.get_asm(enable_debug_info=False))


def _refuse_copies(executable: Executable, copies: str) -> None:
    from insitu.report import refuse

    refuse(executable.report, copies)


def _source(module: Any, text: str) -> Source:
    """It does not hold the module, on which JAX's caches are weakly keyed."""
    bytecode = mlir.module_to_bytecode(module)
    identity = bytecode if names_a_target(text) else text
    return Source(identity, partial(_read, bytecode, has_dynamic_shapes(text)))


def has_dynamic_shapes(text: str) -> bool:
    """A module has them if it calls an export with symbolic dimensions."""
    return "?x" in text or "@shape_assertion" in text


def hlo_text(bytecode: bytes, is_dynamic: bool) -> str:
    if is_dynamic:
        bytecode = refine_polymorphic_shapes(bytecode, enable_shardy=True)
    # A GPU's callbacks differ only in name.
    return jax_internals.hlo_text(bytecode).replace("python_gpu_callback", "python_cpu_callback")


def _read(bytecode: bytes, is_dynamic: bool) -> Module:
    bytecode, lifted = lift_constants(bytecode)
    return restore_constants(parse(hlo_text(bytecode, is_dynamic)), lifted)


def main_of(module: Any) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def attributes_of_arguments(module: Any) -> list[Any]:
    main = main_of(module)
    return list(main.arg_attrs) if "arg_attrs" in main.attributes else [{}] * len(main.arguments)


def donates(module: Any) -> bool:
    return any(mark in each for each in attributes_of_arguments(module) for mark in _DONATED)


def _paths(module: Any) -> list[str | None]:
    locations = (argument.location for argument in main_of(module).arguments)
    return [
        None if any(x in attributes for x in _NOT_THE_CALLER_S) else getattr(at, "name_str", "")
        for at, attributes in zip(locations, attributes_of_arguments(module), strict=True)
    ]
