"""The CPU back end, and its command buffer."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from insitu.analysis.access import can_share_buffer, routine_in
from insitu.callouts import Callout, Host, is_callout
from insitu.callouts.host import RNG_STATE
from insitu.codegen.target import Target
from insitu.codegen.timings import Timings
from insitu.codegen.unit import Unit
from insitu.collectives.link import Link
from insitu.cpu import native
from insitu.cpu.callouts import Binding, keep_small_callouts_in_registers
from insitu.cpu.collectives import NETWORK, Connection, request_bytes
from insitu.cpu.parts import PartedUnit
from insitu.cpu.prepare import prepare
from insitu.cpu.recorder import ENTRY, EXTERNALS, External, Recording, routine_for
from insitu.cpu.resources import memory_bytes, thread_count
from insitu.cpu.routines import ROUTINES
from insitu.cpu.support.python import take_failure
from insitu.cpu.support.system import THREAD_STACK_BYTES
from insitu.errors import Error
from insitu.hlo import Instruction, Module, Shape
from insitu.hlo.ops import AMONG_DEVICES
from insitu.hlo.shape import Array
from insitu.memory.buffers import Space
from insitu.passes.fuse import FusionLimits
from insitu.runtime.program import Program

MAX_STACK_BYTES = THREAD_STACK_BYTES // 4

_Entry = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)


class CpuBackend:
    spare_bytes = 0
    fusion_limits = FusionLimits(several_results=True, results_beside_reductions=True)
    network = NETWORK

    def __init__(self, target: Target | None = None, timed: bool = False) -> None:
        self.target, self.timed = target or native.host_target(), timed

    @property
    def cache_key(self) -> str:
        """All that the code depends on, other than the program."""
        types = sorted(dtype.name for dtype in self.network.summed_types)  # A set's order varies.
        network = vars(self.network) | {"summed_types": types}
        return repr((self.target, self.timed, network))

    def prepare(self, module: Module) -> None:
        prepare(module, self.target)
        keep_small_callouts_in_registers(module)

    def scratch_size(self, inst: Instruction) -> int:
        inst = routine_in(inst)
        if is_callout(inst) or inst.opcode == RNG_STATE:
            return 0
        if inst.opcode in AMONG_DEVICES:
            return request_bytes(inst, self.network)
        return routine_for(inst).scratch_size(inst, self.target)

    def can_share_buffer(self, inst: Instruction, operand: int, result: int) -> bool:
        routine = ROUTINES.get(inst.opcode)
        return (routine.can_share if routine else can_share_buffer)(inst, operand, result)

    def record(self, program: Program) -> CpuCommandBuffer:
        pool = ThreadPoolExecutor(thread_count())
        try:
            unit = PartedUnit(self.target, pool)
            recording = Recording(program, unit, self.timed, self.network)
            objects = unit.objects()
        finally:
            pool.shutdown(cancel_futures=True)  # Ctrl-C does not wait for every part.
        check_stack(unit)
        arguments = enumerate(program.assignment.arguments)
        image = Image(
            objects,
            native.imports_of(unit),
            recording.externals,
            unit.stack_bytes + (self.target.threads - 1) * unit.worker_stack_bytes,
            program.module.result_shapes,
            {buffer.number: n for n, buffer in arguments if buffer.space is Space.RESULT},
        )
        return CpuCommandBuffer(image)


def check_stack(unit: Unit) -> None:
    if unit.stack_bytes > MAX_STACK_BYTES:
        wanted = f"{unit.stack_bytes:,} bytes of stack"
        raise Error(f"the program needs {wanted}, and the limit is {MAX_STACK_BYTES:,}")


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

    def __init__(self, image: Image) -> None:
        self.image, self.stack_bytes, self.host = image, image.stack_bytes, Host()
        self._library = native.Library(image.objects, image.imports)
        self._bindings: list[Binding] = []
        self._among_ranks: Callable[[], AbstractContextManager[None]] = nullcontext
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
            connection = Connection(external)
            self._among_ranks = connection.running
            return connection.words
        if isinstance(external, Timings):
            return external.words
        return self.host.rng_state if isinstance(external, str) else _plain(external)

    def take_timings(self) -> Timings:
        """Of the calls that a timed program has had since they were last taken."""
        kept = next((x for x in self.image.externals if isinstance(x, Timings)), Timings())
        taken = Timings(kept.thunks)
        taken.words[:], kept.words[:] = kept.words, 0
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
        with self._among_ranks():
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
