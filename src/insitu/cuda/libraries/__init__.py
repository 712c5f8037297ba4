"""Large products, convolutions, FFTs and factorisations, as calls to NVIDIA's libraries.

`prepare` rewrites them into custom calls, each of which carries a `LibraryCall`. That needs no GPU
and no library. At run time a `Tracer` captures each call as a graph.
"""

from __future__ import annotations

from insitu.cuda.libraries import convolutions, dots, epilogues, fourier, layouts, linear_algebra
from insitu.cuda.libraries.calls import LibraryCall, library_call
from insitu.cuda.libraries.tracer import Tracer
from insitu.hlo import Module
from insitu.options import Options
from insitu.passes import simplify
from insitu.passes.rewrite import merge_rules, rewrite

__all__ = ["LibraryCall", "Tracer", "library_call", "prepare"]

_RULES = merge_rules(
    simplify.RULES,
    dots.RULES,
    convolutions.RULES,
    layouts.RULES,
    fourier.RULES,
    linear_algebra.RULES,
)
_ALWAYS = {"split-fft", *linear_algebra.RULES}


def call_libraries(module: Module) -> None:
    if any(
        inst.opcode in _ALWAYS or dots.suits_cublas(inst) or convolutions.suits_cudnn(inst)
        for computation in module.computations
        for inst in computation.instructions
    ):
        is_strict = Options.of(module.attrs).rounding == "strict"  # An epilogue skips roundings.
        rewrite(module, _RULES if is_strict else merge_rules(_RULES, epilogues.RULES))
