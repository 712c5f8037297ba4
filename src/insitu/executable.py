"""`insitu.compile`, and what it returns."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from queue import Queue
from textwrap import shorten
from typing import Any

import numpy as np

from insitu.backends import backend_named
from insitu.cache import cached
from insitu.callouts import Host
from insitu.callouts.callout import describe_targets
from insitu.collectives.world import abort_on_uncaught_errors, is_launched
from insitu.errors import Error
from insitu.hlo import HloError, Module
from insitu.hlo.shape import DTYPE_OF_NUMPY, TOKEN, Array
from insitu.options import DEFAULTS, CollectiveMatmul, Options, Rounding
from insitu.pipeline import Observer, plan
from insitu.progress import progress
from insitu.report import Report, report_on
from insitu.report.facts import Argument
from insitu.runtime.program import Backend
from insitu.sources import contents_of, read_module

QUOTED_SHAPES_COLUMNS = 200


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
    return compile_source(source, backend_named(backend), options=options)


def compile_source(
    source: str | bytes | Path,
    backend: Backend,
    observe: Observer | None = None,
    options: Options = DEFAULTS,
    arguments: Sequence[Argument] = (),
) -> Executable:
    """Through the cache, unless someone wants to watch."""
    if is_launched():
        abort_on_uncaught_errors()
    contents, name = contents_of(source)

    def build() -> Executable:
        with within_limits(), progress() as status:

            def note(stage: str, module: Module) -> None:
                status.finish(stage, module.name)
                if observe:
                    observe(stage, module)

            module = read_module(contents, name)
            module.attrs.update(options.changed())
            return Executable(module, backend, note, arguments)

    if observe or backend.timed or not (key := backend.cache_key):
        return build()
    settings = [key, describe_targets(), repr((options, arguments))]
    return cached([*settings, name, contents], build)


@contextmanager
def within_limits() -> Iterator[None]:
    """Also holds off the garbage collector, which would scan the growing graph again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    except RecursionError:
        raise Error("the program's calls, loops or branches are nested too deeply") from None
    except MemoryError:
        raise Error("out of memory while compiling") from None
    finally:
        if was_enabled:
            gc.enable()


class Executable:
    """A compiled program. Several threads may call it at once."""

    def __init__(
        self,
        module: Module,
        backend: Backend,
        observe: Observer | None = None,
        arguments: Sequence[Argument] = (),
    ) -> None:
        self.program = plan(module, backend, observe)  # One from the cache has no `program`.
        self.commands = backend.record(self.program)
        self.ranks = int(module.attrs.get("replica_count", 1))
        self.argument_shapes = module.argument_shapes
        self.aliases = {number: at[0] for at, (number, _) in module.aliases.items()}
        self._parameters, self._arguments = module.entry.parameters, arguments
        self._origin = (self._parameters or [module.entry.root])[0].origin

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "report": self.report}
        state.pop("program", None)
        return state

    @cached_property
    def report(self) -> Report:
        return report_on(self.program, self.commands.stack_bytes, self._arguments)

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
            raise Error(self._origin.annotate(message) if self._origin else message)
        return self.commands([self._checked(n, array) for n, array in enumerate(arrays)])

    def _checked(self, number: int, array: Any) -> Any:
        parameter, shape = self._parameters[number], self.argument_shapes[number]
        if shape.dtype is TOKEN:
            return np.zeros((), TOKEN.numpy)
        array = self.commands.adopt(array)
        if not isinstance(getattr(array, "dtype", None), np.dtype):
            raise HloError(
                parameter, f"argument {number} is a {type(array).__name__}, not an array"
            )
        if array.dtype != shape.dtype.numpy or array.shape != shape.dims:
            found = f"{DTYPE_OF_NUMPY.get(array.dtype, array.dtype)}{list(array.shape)}"
            message = f"argument {number} is {found.replace(' ', '')}, expected {shape}"
            raise HloError(parameter, message)
        return array
