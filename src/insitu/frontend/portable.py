"""Lowers a function to a module that keeps every argument and holds its own constants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.interpreters import mlir

from insitu import jax_internals
from insitu.errors import Error
from insitu.frontend.jit import ARGUMENT_OPTIONS, Function, stand_in_for, unwrapped
from insitu.frontend.lowering import EXPORTED
from insitu.frontend.marks import options_for
from insitu.frontend.modules import has_dynamic_shapes, hlo_text
from insitu.options import Options

# `jax.export` lowers with these too, but then refuses calls that insitu compiles, such as `gesvd`.
_STANDING_ALONE = mlir.LoweringParameters(
    for_export=True, export_ignore_forward_compatibility=True, hoist_constants_as_args=False
)


@dataclass(frozen=True)
class Whole:
    hlo: str
    options: Options  # that the function was given by `insitu.jit`
    argument_names: list[str]  # of the leaves
    result_names: list[str]


def lower_whole(fn: Function, args: Sequence[Any], jit_options: dict[str, Any]) -> Whole:
    if unknown := sorted(jit_options.keys() - set(ARGUMENT_OPTIONS)):
        raise Error(f"insitu.export has no option {unknown[0]!r}, and takes arguments by position")
    fn, own = unwrapped(fn)
    options = {key: own[key] for key in ARGUMENT_OPTIONS if key in own}
    for key in jit_options:  # JAX works out numbers from names, or names from numbers.
        kind = key.partition("_")[0]
        options = {old: value for old, value in options.items() if not old.startswith(kind)}
    own_module = stand_in_for(fn, fn, EXPORTED)
    traced = jax.jit(own_module, keep_unused=True, **options, **jit_options).trace(*args)
    lowered = jax_internals.lower_with(traced, "cpu", _STANDING_ALONE)
    module: Any = lowered.compiler_ir("stablehlo")
    counts = (module.operation.attributes[f"mhlo.num_{x}"] for x in ("partitions", "replicas"))
    if any(count.value > 1 for count in counts):
        raise Error("cannot export a function for several devices, or one with collectives")
    names = traced.jaxpr.jaxpr.debug_info
    arguments, results = list(names.arg_names or ()), list(names.result_paths or ())
    text = hlo_text(mlir.module_to_bytecode(module), has_dynamic_shapes(str(module)))
    return Whole(text, options_for(module, Options.of(own)), arguments, results)
