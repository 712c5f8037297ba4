"""Compiles LLVM IR to PTX. This needs no GPU: the driver finishes the job when it loads the PTX."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from insitu.codegen.target import Target
from insitu.codegen.unit import Unit
from insitu.cuda.device import MISSING_EXTRA
from insitu.errors import Error

# Later GPUs run this PTX too, and it allows 32 KB of parameters.
TARGET = Target(
    "nvptx64-nvidia-cuda",
    "sm_80",
    "+ptx83",
    math_prefix="__nv_",
    vector_bytes=0,
    vector_registers=0,
)


@cache
def _machine() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(TARGET.triple)
    return target.create_target_machine(TARGET.cpu, TARGET.features, opt=2)


@cache
def _libdevice() -> bytes:
    try:
        from cuda.pathfinder import find_bitcode_lib

        return Path(find_bitcode_lib("device")).read_bytes()
    except (ImportError, RuntimeError):
        raise Error(f"libdevice was not found: {MISSING_EXTRA}") from None


@cache
def libdevice_digest() -> str:
    """Stands for its version. A program with no math functions compiles without it."""
    try:
        return hashlib.sha256(_libdevice()).hexdigest()
    except Error:
        return ""


@cache
def _math_functions(names: frozenset[str]) -> bytes:
    """The bitcode of these functions of libdevice, optimised, and marked to be inlined."""
    module = _for_target(llvm.parse_bitcode(_libdevice(), llvm.create_context()))
    for function in module.functions:
        if not function.is_declaration and function.name not in names:
            function.linkage = "internal"
    builder = llvm.create_pass_builder(_machine(), llvm.PipelineTuningOptions(speed_level=2))
    unused = llvm.create_new_module_pass_manager()
    unused.add_global_dead_code_eliminate_pass()
    unused.run(module, builder)
    builder.getModulePassManager().run(module, builder)
    return bytes(module.as_bitcode())


def _for_target(module: Any) -> Any:
    module.triple, module.data_layout = TARGET.triple, str(_machine().target_data)
    return module


def ptx_of(unit: Unit) -> str:
    context = llvm.create_context()
    module = _for_target(llvm.parse_assembly(unit.text(), context))
    module.verify()
    if names := frozenset(x for x in unit.declarations if x.startswith(TARGET.math_prefix)):
        module.link_in(llvm.parse_bitcode(_math_functions(names), context))
        for name in names:
            module.get_function(name).linkage = "internal"
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.run(module, llvm.create_pass_builder(_machine(), llvm.PipelineTuningOptions()))
    return str(_machine().emit_assembly(module))
