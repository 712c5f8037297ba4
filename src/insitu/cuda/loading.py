"""A recorded program on one GPU."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np

from insitu.callouts import Host
from insitu.codegen.timings import Timings
from insitu.cuda import commands as c
from insitu.cuda.device import Allocation, Device, download, upload
from insitu.cuda.graphs import MAX_INSTANCES, Graph
from insitu.cuda.host import runner_for
from insitu.cuda.libraries.tracer import MAX_TRACES, Tracer
from insitu.cuda.nodes import Allocations, Code
from insitu.cuda.recorder import Recording
from insitu.runtime.thunks import walk


class Loaded:
    """It has one arena, so calls take turns. The device must be current."""

    def __init__(self, device: Device, recording: Recording, host: Host, rank: int) -> None:
        self.device, self._commands, self._lock = device, recording.commands, threading.RLock()
        image = recording.layout.constants()
        self._arena = Allocation(device, recording.layout.arena_bytes)
        self._constants = Allocation(device, image.nbytes)
        upload(device, self._constants.address, image, device.stream)
        self._clocks = recording.clocks
        self._traced = [
            each
            for each in walk(self._commands)
            if isinstance(each, c.Traced) and each.call.traceable
        ]
        tracer = Tracer(device, max(MAX_TRACES, MAX_INSTANCES * len(self._traced)))
        self._code = Code(device, recording.ptx, tracer, rank)
        self._run = runner_for(self._code, self._commands, host)
        self._last_stream = device.stream

    def capture_calls(self, addresses: Sequence[int]) -> set[str]:
        """In the program's order, which NCCL needs. Names those that their bodies cannot hold."""
        nested, allocations = c.calls_in_bodies(self._commands), self._allocations(addresses)
        traces = {each: self._code.trace(each, allocations) for each in self._traced}
        return {x.call.name for x, trace in traces.items() if x in nested and not trace.is_nestable}

    def launch(self, addresses: Sequence[int], stream: int) -> None:
        device = self.device
        with self._lock:
            if self._last_stream != stream:  # That one may still be using the arena.
                device.call("cuStreamWaitEvent", stream, device.event(self._last_stream), 0)
            self._last_stream = stream
            try:
                self._run(self._allocations(addresses), stream)
            finally:
                device.call("cuEventRecord", device.event(stream), stream)

    def take_timings(self) -> Timings:
        """Of the calls since they were last taken."""
        assert self._clocks
        device, taken = self.device, Timings(self._clocks.timings.thunks)
        address = self._constants.address + self._clocks.table.offset
        with self._lock:
            device.finish()
            download(device, taken.words, address, device.stream)
            upload(device, address, np.zeros_like(taken.words), device.stream)
        return taken

    def ready_graphs(self) -> dict[Allocations, int]:
        """By the addresses of a call's arrays, the executable graphs that are the whole call."""
        instances = self._run.instances if isinstance(self._run, Graph) else {}
        return {at[:-2]: int(instance.executable) for at, instance in instances.items()}

    def _allocations(self, addresses: Sequence[int]) -> Allocations:
        return (*addresses, self._arena.address, self._constants.address)
