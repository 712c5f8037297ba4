"""Compiles LLVM IR for a CPU, and loads it into this process."""

from __future__ import annotations

import ctypes
import mmap
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from insitu.cache import cached
from insitu.codegen.function import Function
from insitu.codegen.target import Target
from insitu.codegen.unit import Unit
from insitu.codegen.values import Value
from insitu.cpu.platforms import platform_of
from insitu.cpu.resources import host_caches, thread_count
from insitu.errors import Error

_IMPLIED_CALLS = 32  # such as memcpy, which LLVM calls by itself
_PLAIN_LOAD = re.compile(" = load (?!atomic|volatile)")
_SPARE_BYTES = 32 << 20
_PROVIDERS: dict[str, Callable[[str], int]] = {}


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@cache
def host_target() -> Target:
    _initialize()
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    target = describe_target(triple, llvm.get_host_cpu_name(), features.flatten())
    return replace(target, threads=thread_count(), caches=host_caches())


def describe_target(triple: str, cpu: str, features: str) -> Target:
    has = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if not triple.startswith("x86_64"):
        return Target(triple, cpu, features, vector_bytes=16, vector_registers=32)
    width = 64 if {"avx512f", "avx512vl", "avx512dq"} <= has else 32 if "avx2" in has else 16
    registers = 32 if width == 64 else 16
    return Target(
        triple, cpu, features, "fma" in has, vector_bytes=width, vector_registers=registers
    )


def _require_spare_memory() -> None:
    """LLVM aborts the process when an allocation fails, so find out first."""
    try:
        mmap.mmap(-1, _SPARE_BYTES, mmap.MAP_PRIVATE).close()
    except OSError:
        raise Error("out of memory while compiling") from None


def _machine(target: Target, code_model: str | None = None, is_quick: bool = False) -> Any:
    """By default the code is for LLVM's own loader."""
    _require_spare_memory()
    _initialize()
    code_model = code_model or platform_of(target).code_model
    # Given AVX512-VL, LLVM 22.1 narrows a permutation of 64-bit lanes to `vpermilpd` if only two
    # are used, but keeps the indices, which that reads differently. Doing without costs about 1%.
    features = target.features + ",-avx512vl" * target.has("avx512f")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, features, opt=0 if is_quick else 2, reloc="pic", codemodel=code_model
    )


@cache
def _idle_machines(target: Target, is_quick: bool) -> list[Any]:
    """A new one takes as long to set up as a small program does to compile."""
    return []


@cache
def _data_layout(target: Target) -> str:
    return str(_machine(target, "small").target_data)


def _parse(text: str, target: Target) -> Any:
    _require_spare_memory()
    module = llvm.parse_assembly(text, llvm.create_context())
    module.data_layout = _data_layout(target)
    module.verify()
    return module


def prepared(text: str, target: Target, is_quick: bool = False) -> Callable[[], bytes]:
    """A function that gives the object code, unoptimised if `is_quick`. Several may run at once.

    llvmlite puts one lock around all of LLVM, which needs none between modules that share no
    context and no target machine. So this calls the function behind the lock.
    """
    if (
        is_quick
    ):  # The quick selector folds a scalar load into a vector instruction, which overruns.
        text = _PLAIN_LOAD.sub(" = load volatile ", text)
    module, lib = _parse(text + _room_for_calls(text, target), target), llvm.ffi.lib
    idle = _idle_machines(target, is_quick)

    def emit() -> bytes:
        try:
            machine = idle.pop()
        except IndexError:
            machine = _machine(target, is_quick=is_quick)
        error = ctypes.c_char_p()
        buffer = lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, ctypes.byref(error))
        assert buffer, error.value
        idle.append(machine)
        start, size, dispose = _buffer_functions()
        code = ctypes.string_at(start(buffer), size(buffer))
        dispose(buffer)
        return code

    return emit


@cache
def _buffer_functions() -> list[Any]:
    """These keep the GIL, as a worker that gave it up would wait for it while Python writes IR."""
    results = {
        "GetBufferStart": ctypes.c_void_p,
        "GetBufferSize": ctypes.c_size_t,
        "DisposeMemoryBuffer": None,
    }
    return [
        ctypes.PYFUNCTYPE(result, ctypes.c_void_p)(
            address_of(getattr(llvm.ffi.lib, f"LLVMPY_{name}")._cfn)
        )
        for name, result in results.items()
    ]


def _room_for_calls(text: str, target: Target) -> str:
    """The loader keeps each outside function's address in writable memory, but reserves none for
    that, and aborts if there is none. It does reserve this array, which it then never loads.
    """
    count, section = text.count("declare ") + _IMPLIED_CALLS, platform_of(target).room_section
    return (
        f'\n@room.for.calls = private global [{count} x ptr] zeroinitializer, section "{section}"'
    )


def object_code(text: str, target: Target) -> bytes:
    return prepared(text, target)()


def linkable_code(text: str, target: Target, public: Mapping[str, str], prefix: str) -> bytes:
    """For a linker. `public` renames symbols, and other definitions are local, with `prefix`."""
    machine = _machine(target, "small")
    module = _parse(text, target)
    symbols = {symbol.name: symbol for symbol in (*module.functions, *module.global_variables)}
    for name, symbol in symbols.items():
        if name not in public and not symbol.is_declaration:
            symbol.name, symbol.linkage = prefix + name, "internal"
    for name, new_name in public.items():  # Only now is no other symbol in the way.
        symbols[name].name = new_name
    return bytes(machine.emit_object(module))


def assembly(text: str, target: Target) -> str:
    machine = _machine(target)
    return str(machine.emit_assembly(_parse(text, target)))


def imports_of(unit: Unit) -> list[str]:
    """The symbols that a unit uses but does not define."""
    return [name for name, declaration in unit.declarations.items() if declaration]


def provide(prefix: str, find: Callable[[str], int]) -> None:
    """Say where symbols with this prefix are. Code is cached, so it never holds an address."""
    _PROVIDERS[prefix] = find


def address_of(function: Any) -> int:
    """Of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def c_string(f: Function, text: str) -> Value:
    return f.symbol(f.unit.table(np.frombuffer(text.encode() + b"\0", np.uint8)))


class Library:
    """Object code in memory. Its addresses are valid for as long as this object lives."""

    def __init__(self, objects: Iterable[bytes], imports: Iterable[str] = ()) -> None:
        for name in imports:
            for prefix, find in list(_PROVIDERS.items()):
                if name.startswith(prefix):
                    llvm.add_symbol(name, find(name))
        # LLVM's own allocator can put a large array between an object's code and its data, and
        # then aborts because they are over 2 GiB apart. llvmlite's keeps each object together.
        empty, machine = llvm.parse_assembly(""), _machine(replace(host_target(), features=""))
        self._engine = llvm.create_mcjit_compiler(empty, machine, use_lmm=True)
        self._engine.remove_module(empty)  # Or it would be compiled.
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_global_value_address(name))


def load_cached(unit: Unit) -> Library:
    """For code that every process needs."""
    text, target = unit.text(), unit.target
    code = cached([text, repr(target)], lambda: object_code(text, target))
    return Library([code], imports_of(unit))
