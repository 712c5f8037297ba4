"""`insitu.export`: a program as an object file and a C header."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from insitu.cpu.backend import CpuBackend
from insitu.errors import Error, needing_jax
from insitu.executable import within_limits
from insitu.exporter.code import compile_for_linking
from insitu.exporter.files import check_replaceable, write_together
from insitu.exporter.header import header_text
from insitu.exporter.names import check_function_name, names_of_arguments
from insitu.exporter.parameters import Parameter, parameters_of
from insitu.exporter.targets import choose_target
from insitu.hlo import Module
from insitu.options import DEFAULTS, Options, Rounding
from insitu.pipeline import plan
from insitu.progress import progress
from insitu.sources import read_module

Source = Callable[..., Any] | str | bytes | Path


@dataclass(frozen=True)
class Exported:
    """What `export` wrote."""

    header: Path
    object: Path
    libraries: list[str]  # as the linker's options
    parameters: list[Parameter] = field(repr=False)  # all but the scratch


def export(
    source: Source,
    /,
    *args: Any,
    name: str | None = None,
    output: str | os.PathLike[str] = ".",
    target: str | None = None,
    cpu: str | None = None,
    threads: int = 1,
    rounding: Rounding = "default",
    **jit_options: Any,
) -> Exported:
    """Write NAME.o and NAME.h, which declares a C function that needs neither Python nor insitu.

    `source` is a JAX function, followed by arguments of the shapes that it will take, or else what
    `insitu.compile` takes. `target` is a triple and `cpu` a name in LLVM: this machine by default.
    `jit_options` say which of the function's arguments are static, and which are donated.
    """
    name = _own_name(source) if name is None else name
    check_function_name(name)
    machine = choose_target(target, cpu, threads)
    chosen = Options(rounding=rounding)
    header, object_ = Path(output, f"{name}.h"), Path(output, f"{name}.o")
    check_replaceable(header)
    module, options, argument_names, result_names = _read(source, args, jit_options)
    module.attrs.update(options.changed() | chosen.changed())
    with within_limits(), progress() as status:
        program = plan(module, CpuBackend(machine), lambda stage, _: status.finish(stage, name))
        parameters = parameters_of(program, argument_names, result_names)
        code = compile_for_linking(program, parameters, name, machine)
    text = header_text(name, parameters, code, machine)
    write_together({object_: code.object, header: text.encode()})
    return Exported(header, object_, code.libraries, parameters)


def _own_name(source: Source) -> str:
    name = source.stem if isinstance(source, Path) else getattr(source, "__name__", None)
    if not isinstance(name, str):
        raise Error("the C function needs a name: give `name`")
    return name


def _read(
    source: Source, args: tuple[Any, ...], jit_options: dict[str, Any]
) -> tuple[Module, Options, list[str], list[str]]:
    """Also gives the names of the arguments' leaves, and those of the results' if they have any."""
    if not callable(source):
        if args or jit_options:
            raise Error("only a function takes arguments and jit's options: HLO states its own")
        with within_limits():
            module = read_module(source)
        return module, DEFAULTS, names_of_arguments(module), []
    with needing_jax("exporting a function"):
        from insitu.frontend.portable import lower_whole
    whole = lower_whole(source, args, jit_options)
    with within_limits():
        return read_module(whole.hlo), whole.options, whole.argument_names, whole.result_names
