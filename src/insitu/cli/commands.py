"""What each command of `insitu` does. Each returns the exit status."""

from __future__ import annotations

import sys
from argparse import Namespace
from queue import Queue
from typing import NoReturn

import numpy as np

from insitu import exporter
from insitu.backends import backend_named
from insitu.cli import ranks, scripts
from insitu.cli.files import as_arguments, load_arrays, save_arrays, writing
from insitu.cli.scripts import function_named_by, load_function
from insitu.cpu.commands import CpuCommandBuffer
from insitu.errors import Error, needing_jax
from insitu.executable import Executable, compile_source
from insitu.hlo import Module, format_module
from insitu.hlo.shape import TOKEN, Array
from insitu.options import Options
from insitu.profiler import profile_of
from insitu.report import Report, html_page

_EXPORT_OPTIONS = ("output", "target", "cpu", "threads", "rounding")


def run(options: Namespace) -> int:
    return _run(options) if options.ranks is None else ranks.run_on_ranks(options, _run)


def _run(options: Namespace) -> int:
    if options.file.suffix == ".py":
        return scripts.run(options)
    arrays = load_arrays([ranks.own_path(path) for path in options.input])
    timed = bool(options.profile or options.trace)
    executable = _compile(options, timed)
    if isinstance(executable.commands, CpuCommandBuffer):
        executable.host.infeed = _NoInfeed()
    shapes, is_shared = executable.argument_shapes, executable.ranks > 1
    if is_shared:
        arrays = ranks.own_rows(arrays, shapes, executable.ranks)
    results = [np.asarray(result) for result in executable(*as_arguments(arrays, shapes))]
    if is_shared and not ranks.is_own(options.output):
        if (everyone := ranks.stacked(results)) is None:
            return 0
        results = everyone
    if options.output:
        save_arrays(ranks.own_path(options.output), results)
    else:
        _print_results(results)
    if timed:
        scripts.show_profile(profile_of(executable.commands), options)
    return 0


def _print_results(results: list[Array]) -> None:
    for number, result in enumerate(results):
        shape = "token" if result.dtype == TOKEN.numpy else f"{result.dtype}{list(result.shape)}"
        print(f"result {number}: {shape}")
        if result.nbytes:
            print(result)


def explain(options: Namespace) -> int:
    reports: list[tuple[str, Report]] = []
    if options.file.suffix == ".py":
        status = scripts.run_script(options, lambda: scripts.reporting(options.file, reports))
        print("".join(f"\n{name}: {report}\n" for name, report in reports), end="")
        if not reports:
            print("insitu: the script compiled nothing", file=sys.stderr)
    else:
        executable = _compile(options)
        status, reports = 0, [(options.file.name, executable.report)]
        print(executable.report)
        if options.backend == "cuda":
            print(f"\n{executable.commands}")
    if options.html:
        titled = {f"{n}. {name}": report for n, (name, report) in enumerate(reports, 1)}
        page = reports[0][1].html(reports[0][0]) if len(reports) == 1 else html_page(titled)
        with writing(options.html):
            options.html.write_text(page, "utf-8")
    return status


def bench(options: Namespace) -> int:
    with needing_jax("insitu bench"):
        from insitu.cli.bench import compare
    return compare(options)


def export(options: Namespace) -> int:
    source, arguments, name = options.file, (), options.file.stem
    if named := function_named_by(options.file):
        source, arguments = load_function(*named, load_arrays(options.input))
        name = named[1]
    elif options.input:
        raise Error("--input is for a function in a script: HLO states its own shapes")
    exported = exporter.export(
        source,
        *arguments,
        name=name if options.name is None else options.name,
        **{key: getattr(options, key) for key in _EXPORT_OPTIONS},
    )
    print(f"wrote {exported.header}; link with {exported.object}", *exported.libraries)
    return 0


def _compile(options: Namespace, timed: bool = False) -> Executable:
    backend = backend_named(options.backend, timed)
    observe = _StagePrinter() if options.stages else None
    chosen = Options(options.collective_matmul, options.rounding)
    return compile_source(options.file, backend, observe, chosen)


class _StagePrinter:
    def __init__(self) -> None:
        self.last = ""

    def __call__(self, stage: str, module: Module) -> None:
        text = format_module(module)
        print(f"// after {stage}" + (": unchanged" if text == self.last else f"\n{text}"))
        self.last = text


class _NoInfeed(Queue[Array]):
    def get(self, block: bool = True, timeout: float | None = None) -> NoReturn:
        raise Error("the program waits for an infeed, which only a Python caller can give it")
