"""Loads a compiled program and calls it. A warm start imports this, and none of the compiler."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from insitu.callouts import Callout, Host
from insitu.codegen.timings import Timings
from insitu.collectives.link import Link
from insitu.collectives.world import world_of
from insitu.cpu import lapack_symbols, native  # noqa: F401  A program may need those symbols.
from insitu.cpu.callouts import Binding
from insitu.cpu.resources import memory_bytes
from insitu.cpu.support import calls
from insitu.cpu.support.python import take_failure
from insitu.errors import Error
from insitu.hlo import Shape
from insitu.hlo.shape import Array

ENTRY, EXTERNALS = "run", "externals"

# What is outside the code. A string is the rng's state.
External = Array | Callout | Link | Timings | str
_Entry = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)


@dataclass(frozen=True)
class Image:
    """A compiled program as plain data, which any process can load."""

    objects: list[bytes]
    imports: list[str]
    externals: list[External]
    stack_bytes: int
    results: list[Shape]
    donors: dict[int, int]  # for a result, the argument whose memory it takes


class CpuCommandBuffer:
    """One native function, called once with the GIL released."""

    def __init__(self, image: Image, host: Host | None = None) -> None:
        self.image, self.stack_bytes, self.host = image, image.stack_bytes, host or Host()
        self._library = native.Library(image.objects, image.imports)
        self._bindings: list[Binding] = []
        self.connection: Connection | None = None
        self._externals = [self._bind(external) for external in image.externals]
        table = _pointers(self._externals)
        ctypes.memmove(self._library.address(EXTERNALS), table, ctypes.sizeof(table))
        self.address = self._library.address(ENTRY)
        self._run = _Entry(self.address)
        self._result_bytes = sum(shape.bytes for shape in image.results)

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuCommandBuffer, (self.image,)

    def _bind(self, external: External) -> Array:
        if isinstance(external, Callout):
            self._bindings.append(Binding(external, self.host))
            return self._bindings[-1].words
        if isinstance(external, Link):
            self.connection = Connection(external)
            return self.connection.words
        if isinstance(external, Timings):
            return external.words
        return self.host.rng_state if isinstance(external, str) else _plain(external)

    def take_timings(self) -> Timings:
        """Of the calls that a timed program has had since they were last taken."""
        kept = next((x for x in self.image.externals if isinstance(x, Timings)), Timings())
        taken = Timings(kept.thunks)
        taken.words[0], taken.totals[:] = kept.words[0], kept.totals
        taken.events[:] = kept.events
        kept.words[0] = kept.totals[:] = 0
        return taken

    def adopt(self, array: Any) -> Any:
        return array

    def __call__(self, arguments: Sequence[Any]) -> tuple[Array, ...]:
        try:
            if self._result_bytes > memory_bytes():
                raise MemoryError
            inputs = [_plain(argument) for argument in arguments]
            outputs = tuple(self._output(n, inputs) for n in range(len(self.image.results)))
        except MemoryError:
            raise Error(f"out of memory: the results need {self._result_bytes:,} bytes") from None
        with self.connection.running() if self.connection else nullcontext():
            if message := self._run(_pointers([*inputs, *outputs])):
                raise take_failure(message.decode()) or Error(message.decode())
        return outputs

    def _output(self, number: int, inputs: list[Array]) -> Array:
        shape = self.image.results[number]
        if number not in self.image.donors:
            return np.empty(shape.dims, shape.dtype.numpy)
        given = inputs[self.image.donors[number]]
        if not given.flags.writeable or sum(np.may_share_memory(given, x) for x in inputs) > 1:
            given = given.copy()
        return given.reshape(-1).view(shape.dtype.numpy).reshape(shape.dims)


def _plain(array: Any) -> Array:
    plain: Array = np.asarray(array)
    return plain if plain.flags.c_contiguous and plain.flags.aligned else plain.copy()


def _pointers(arrays: Sequence[Array]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(arrays))(*[array.ctypes.data for array in arrays])


class Connection:
    """A program's link, in this process. `words` is filled in before the first call.

    They start with a call-out's binding, for long waits.
    """

    def __init__(self, link: Link) -> None:
        self.link, self.words = link, np.zeros(calls.BINDING_WORDS + len(link.needs), np.uint64)
        self._on_tick = lambda waited: world_of(link.ranks).check_patience(waited * 1e-9)

    @contextmanager
    def running(self) -> Iterator[None]:
        world = world_of(self.link.ranks)
        with world.running(self.link.digest):
            if not self.words[calls.PYTHON]:
                self.fill(world)
            yield

    def fill(self, world: Any) -> None:
        self.words[calls.BINDING_WORDS :] = self.link.words(world)
        self.words[calls.PYTHON] = id(self._on_tick)
