"""`insitu.compile`, and what it returns."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from queue import Queue
from textwrap import shorten
from typing import TYPE_CHECKING, Any

import numpy as np

from insitu.backends import backend_named
from insitu.cache import cached, digest
from insitu.callouts import Host
from insitu.callouts.callout import describe_targets
from insitu.collectives.world import abort_on_uncaught_errors, is_launched
from insitu.cpu.native import host_target
from insitu.deep_calls import call_with_room
from insitu.errors import Error
from insitu.hlo import HloError, Module
from insitu.hlo.shape import DTYPE_OF_NUMPY, TOKEN, Array
from insitu.options import DEFAULTS, CollectiveMatmul, Options, Rounding, skipped_passes
from insitu.progress import progress
from insitu.sources import Source, source_of

if TYPE_CHECKING:  # A program from the cache does not wait for these imports.
    from insitu.pipeline import Observer
    from insitu.report import Report
    from insitu.report.facts import Argument
    from insitu.runtime.program import Backend, Program

QUOTED_SHAPES_COLUMNS = 200
_ONLY_NEW_OBJECTS = 20_000, 10**9, 10**9
_STORED = ("commands", "ranks", "argument_shapes", "aliases")


def compile(
    source: str | bytes | Path,
    backend: str = "cpu",
    *,
    collective_matmul: CollectiveMatmul = "auto",
    rounding: Rounding = "default",
) -> Executable:
    """Compile HLO or StableHLO, given as text, as bytecode or as the path of a file.

    `collective_matmul` is "on" or "off" to overrule the cost model, in a program for several ranks.
    With `rounding="strict"`, nothing that the program orders is contracted or reassociated.
    """
    options = Options(collective_matmul, rounding)
    chosen = None if backend == "cpu" else backend_named(backend)
    return compile_source(source, chosen, options=options)


def compile_source(
    source: str | bytes | Path | Source,
    backend: Backend | None = None,
    observe: Observer | None = None,
    options: Options = DEFAULTS,
    arguments: Callable[[], Sequence[Argument]] = tuple,
) -> Executable:
    """Through the cache, unless someone wants to watch. With no `backend`, for this CPU."""
    if is_launched():
        abort_on_uncaught_errors()
    found = source_of(source)

    def read() -> Module:
        module = found.read()
        module.attrs.update(options.changed())
        return module

    def build() -> Executable:
        with within_limits(), progress() as status:

            def note(stage: str, module: Module) -> None:
                status.finish(stage, module.name)
                if observe:
                    observe(stage, module)

            return call_with_room(lambda: Executable(read(), backend or backend_named("cpu"), note))

    target = backend.cache_key if backend else repr(host_target())
    key = digest(
        [target or "", describe_targets(), repr((options, skipped_passes())), found.identity]
    )
    is_kept = target and not observe and not (backend and backend.timed)
    executable = cached([key], build) if is_kept else build()
    executable.key, executable._arguments = key, arguments
    executable._plan_again = lambda: plan(read(), backend or backend_named("cpu"))
    return executable


def plan(module: Module, backend: Backend, observe: Observer | None = None) -> Program:
    from insitu import pipeline

    return pipeline.plan(module, backend, observe)


@contextmanager
def within_limits() -> Iterator[None]:
    """Also has the collector look only at new objects, and not at the growing graph each time."""
    thresholds = gc.get_threshold()
    if is_first := thresholds[0] and thresholds != _ONLY_NEW_OBJECTS:
        gc.set_threshold(*_ONLY_NEW_OBJECTS)
    try:
        yield
    except RecursionError:
        raise Error("the program's calls, loops or branches are nested too deeply") from None
    except MemoryError:
        raise Error("out of memory while compiling") from None
    finally:
        if is_first:
            gc.set_threshold(*thresholds)


class Executable:
    """A compiled program. Several threads may call it at once."""

    key: bytes  # equal for programs that differ only in their source positions
    _plan_again: Callable[[], Program]

    def __init__(self, module: Module, backend: Backend, observe: Observer | None = None) -> None:
        self.program = plan(module, backend, observe)
        self.commands = backend.record(self.program)
        self.ranks = int(module.attrs.get("replica_count", 1))
        self.argument_shapes = module.argument_shapes
        self.aliases = {number: at[0] for at, (number, _) in module.aliases.items()}
        self._arguments: Callable[[], Sequence[Argument]] = tuple

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED}

    @cached_property
    def program(self) -> Program:
        """The cache holds nothing with a source position, so these are always the current ones."""
        with within_limits():
            return self._plan_again()

    @cached_property
    def report(self) -> Report:
        from insitu.report import report_on

        return report_on(self.program, self.commands.stack_bytes, self._arguments())

    @property
    def host(self) -> Host:
        return self.commands.host

    @property
    def infeed(self) -> Queue[Array]:
        """`infeed` waits for one entry for each array that it gives."""
        return self.host.infeed

    @property
    def outfeed(self) -> Queue[Array]:
        """`outfeed` adds one entry for each array that it takes."""
        return self.host.outfeed

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        """Run on the leaves of the parameters, and give the leaves of the result."""
        if len(arrays) != len(self.argument_shapes):
            count, wanted = len(self.argument_shapes), ", ".join(map(str, self.argument_shapes))
            wanted = shorten(wanted, QUOTED_SHAPES_COLUMNS, placeholder=" ...")
            message = f"the program takes {count} arrays ({wanted}), but got {len(arrays)}"
            entry = self.program.module.entry
            origin = (entry.parameters or [entry.root])[0].origin
            raise Error(origin.annotate(message) if origin else message)
        return self.commands([self._checked(n, array) for n, array in enumerate(arrays)])

    def _checked(self, number: int, array: Any) -> Any:
        shape = self.argument_shapes[number]
        if shape.dtype is TOKEN:
            return np.zeros((), TOKEN.numpy)
        array = self.commands.adopt(array)
        if not isinstance(getattr(array, "dtype", None), np.dtype):
            fault = f"a {type(array).__name__}, not an array"
        elif array.dtype != shape.dtype.numpy or array.shape != shape.dims:
            found = f"{DTYPE_OF_NUMPY.get(array.dtype, array.dtype)}{list(array.shape)}"
            fault = f"{found.replace(' ', '')}, expected {shape}"
        else:
            return array
        raise HloError(
            self.program.module.entry.parameters[number], f"argument {number} is {fault}"
        )
