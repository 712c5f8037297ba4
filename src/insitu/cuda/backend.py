"""The CUDA back end, and its command buffer."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from insitu.analysis.access import can_share_buffer
from insitu.callouts import Host
from insitu.codegen.timings import Timings
from insitu.collectives.link import Link
from insitu.collectives.world import world_of
from insitu.cuda import libraries
from insitu.cuda.arrays import DeviceArray, from_dlpack, gpu_of
from insitu.cuda.commands import calls_in_bodies
from insitu.cuda.describe import describe
from insitu.cuda.device import Device, default_device, device_of_rank
from insitu.cuda.layout import LIBRARY_ALIGNMENT, SPARE_BYTES
from insitu.cuda.libraries import nccl
from insitu.cuda.libraries.peers import peers_of
from insitu.cuda.loading import Loaded
from insitu.cuda.operations import operation_for
from insitu.cuda.ptx import libdevice_digest
from insitu.cuda.recorder import record
from insitu.cuda.threads import WARP
from insitu.cuda.transfers import pair_transfers
from insitu.errors import Error
from insitu.hlo import Instruction
from insitu.machine import Machine
from insitu.memory.buffers import Space
from insitu.passes import Pass, optional, required
from insitu.passes.blocks import run_steps_in_blocks
from insitu.passes.expand.cumulative import cumulate_in_blocks
from insitu.passes.fuse import FusionLimits
from insitu.passes.routines import run_routines_on_slices
from insitu.passes.tiling import tile
from insitu.runtime.program import Program

TILE_BYTES = 256 * 1024**2  # Its kernels take far longer than their launches.
WARP_AS_VECTOR = Machine(vector_bytes=4 * WARP, vector_registers=0)


class CudaBackend:
    """Compiling needs no GPU. Programs run on `device`, or else where their arguments are.

    With `keeps_results`, those stay on the GPU even if no argument was there.
    """

    fusion_limits = FusionLimits(
        several_results=True, results_beside_reductions=True, tile_bytes=TILE_BYTES
    )
    network = nccl.NETWORK
    spare_bytes = SPARE_BYTES
    threads = 1  # Each kernel of a tile fills the GPU.

    def __init__(
        self, device: Device | None = None, keeps_results: bool = False, timed: bool = False
    ) -> None:
        self.device, self.keeps_results, self.timed = device, keeps_results, timed

    @property
    def cache_key(self) -> str | None:
        """The PTX suits every GPU, but one that the caller chose cannot be stored."""
        return None if self.device else repr(("cuda", self.keeps_results, libdevice_digest()))

    @property
    def passes(self) -> list[Pass]:
        return [
            required(pair_transfers),
            optional(run_steps_in_blocks, WARP_AS_VECTOR),
            optional(tile, self.fusion_limits),
            required(cumulate_in_blocks),
            required(libraries.call_libraries),
            optional(run_routines_on_slices),
        ]

    def scratch_size(self, inst: Instruction, threads: int) -> int:
        return operation_for(inst).scratch_size(inst)

    def can_share_buffer(self, inst: Instruction, operand: int, result: int) -> bool:
        return can_share_buffer(inst, operand, result)

    def record(self, program: Program) -> CudaCommandBuffer:
        return CudaCommandBuffer(program, self)


class CudaCommandBuffer:
    def __init__(self, program: Program, backend: CudaBackend) -> None:
        recording = record(program, backend.timed)
        # A capture may show that it has to be recorded again. It comes first, as a pickle then
        # meets each instruction after its operands, and does not recurse through them.
        self._program = program if calls_in_bodies(recording.commands) else None
        self.recording, self._backend = recording, backend
        self.stack_bytes = recording.layout.arena_bytes - program.arena.size
        self._results, self._link = program.module.result_shapes, Link.of(program.module)
        arguments = enumerate(program.assignment.arguments)
        self._donated = {b.number: n for n, b in arguments if b.space is Space.RESULT}
        self.array_count = len(program.assignment.arguments) + len(self._results)
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("host", "_loaded", "_loading")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.host, self._loading = Host(), threading.Lock()
        self._loaded: dict[Device, Loaded] = {}

    def __str__(self) -> str:
        return describe(self.recording)

    def device(self, ordinal: int) -> Device:
        return self._backend.device or default_device(ordinal)

    def launch(self, device: Device, addresses: Sequence[int], stream: int) -> Loaded:
        """Start on a stream, given where each argument and then each result is.

        The device must be current, and a donated argument must be where its result is.
        """
        with self._loading:
            if device not in self._loaded:
                self._loaded[device] = self._load(device, addresses)
        self._loaded[device].launch(addresses, stream)
        return self._loaded[device]

    def _load(self, device: Device, addresses: Sequence[int]) -> Loaded:
        """Only a capture shows whether a conditional node can hold a call, such as NCCL's."""
        world = world_of(self._link.ranks) if self._link else None
        rank = world.rank if world else 0
        loaded = Loaded(device, self.recording, self.host, rank)
        unnestable = loaded.capture_calls(addresses)
        if world:
            unnestable = unnestable.union(*world.communicator.allgather(unnestable))
        if unnestable:
            assert self._program
            del loaded
            self.recording = record(self._program, self._backend.timed, unnestable)
            loaded = Loaded(device, self.recording, self.host, rank)
            loaded.capture_calls(addresses)
        return loaded

    def take_timings(self) -> Timings:
        """Of the calls that a timed program has had, on the one GPU, since they were last taken."""
        for device, loaded in self._loaded.items():
            with device.current():
                return loaded.take_timings()
        return Timings()

    def adopt(self, array: Any) -> Any:
        """The array with a NumPy `dtype`, if it is another library's on a GPU."""
        ordinal = gpu_of(array)
        return array if ordinal is None else from_dlpack(array, self.device(ordinal))

    def __call__(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The results stay on the GPU if any argument is there."""
        devices = {array.device for array in arguments if isinstance(array, DeviceArray)}
        if len(devices) > 1:
            raise Error("the arguments are on different GPUs")
        device = next(iter(devices), None) or self._usual_device()
        with device.current(), self._among_ranks(device):
            inputs = [_placed(device, argument) for argument in arguments]
            outputs = tuple(self._output(device, n, inputs) for n in range(len(self._results)))
            self.launch(device, [array.address for array in (*inputs, *outputs)], device.stream)
            device.call("cuStreamSynchronize", device.stream)
        stay = devices or self._backend.keeps_results
        return outputs if stay else tuple(map(np.asarray, outputs))

    def _usual_device(self) -> Device:
        if self._backend.device or not self._link:
            return self.device(0)
        return device_of_rank(world_of(self._link.ranks).local_rank)

    @contextmanager
    def _among_ranks(self, device: Device) -> Iterator[None]:
        with ExitStack() as stack:
            if link := self._link:
                stack.enter_context(world_of(link.ranks).running(link.digest))
                stack.enter_context(peers_of(device).watched())
            yield

    def _output(self, device: Device, number: int, inputs: list[DeviceArray]) -> DeviceArray:
        dims, dtype = self._results[number].dims, self._results[number].dtype.numpy
        if number not in self._donated:
            return DeviceArray.empty(device, dims, dtype)
        given = inputs[self._donated[number]]
        if sum(given.overlaps(other) for other in inputs) > 1:
            given = given.copy()
        return DeviceArray(device, given.address, dims, dtype, given)


def _placed(device: Device, argument: Any) -> DeviceArray:
    if isinstance(argument, DeviceArray):
        return argument.copy() if argument.address % LIBRARY_ALIGNMENT else argument
    return DeviceArray.of(device, argument)
