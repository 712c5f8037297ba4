"""Turns library calls into graphs, by stream capture."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

from insitu.cuda.device import Device
from insitu.cuda.libraries.calls import Addresses, Enqueue, LibraryCall
from insitu.cuda.libraries.session import Session
from insitu.errors import Error

MAX_TRACES = 256
_NOT_IN_A_CHILD = {"MEM_ALLOC", "MEM_FREE", "CONDITIONAL"}


class Trace(NamedTuple):
    graph: Any
    kinds: frozenset[str]  # of its nodes, and of those in its children at any depth

    @property
    def is_nestable(self) -> bool:
        """Whether the body of a conditional node can hold it."""
        return self.kinds <= {"KERNEL", "MEMCPY", "MEMSET", "EMPTY"}

    @property
    def is_patchable(self) -> bool:
        """Driver 580 crashes when it patches a child's captured copy."""
        return self.kinds <= {"KERNEL", "MEMSET", "EMPTY"}


class Tracer:
    """One program's library calls. It must outlive their graphs, and the device must be current."""

    def __init__(self, device: Device, capacity: int = MAX_TRACES) -> None:
        self.device, self.capacity, self._session = device, capacity, Session(device)
        self._plans: dict[LibraryCall, Enqueue] = {}
        self._recent: OrderedDict[Hashable, Trace] = OrderedDict()
        self._collective: dict[Hashable, Trace] = {}  # kept for good

    def trace(self, call: LibraryCall, addresses: Addresses) -> Trace:
        """The call on these addresses. Later traces may destroy its graph."""
        key, traces = (call, addresses), self._collective if call.is_collective else self._recent
        with self._using_library(call):
            trace = traces.pop(key) if key in traces else self._capture(call, addresses)
            traces[key] = trace
            if len(self._recent) > self.capacity:
                self.device.call("cuGraphDestroy", self._recent.popitem(last=False)[1].graph)
            return trace

    def run(self, call: LibraryCall, addresses: Addresses, stream: int) -> None:
        """Make the call on a stream, outside any graph."""
        with self._using_library(call):
            self._plan(call, stream)(addresses)

    @contextmanager
    def _using_library(self, call: LibraryCall) -> Iterator[None]:
        with self._session.lock:
            try:
                yield
            except Error:
                raise
            except Exception as error:  # The bindings' exceptions have no other base in common.
                meaning = "out of memory on the GPU: " * ("ALLOC" in str(error))
                raise Error(f"{meaning}{call.name} failed: {error}") from error

    def _plan(self, call: LibraryCall, stream: int) -> Enqueue:
        self._session.stream = stream
        if call not in self._plans:
            self._plans[call] = call.plan(self._session)
        return self._plans[call]

    @cached_property
    def _stream(self) -> int:
        device, flags = self.device, self.device.driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        stream = int(device.call("cuStreamCreate", flags))
        device.release_with(self, "cuStreamDestroy", stream)
        device.when_gone(self, partial(_destroy, device, self._recent, self._collective))
        return stream

    def _capture(self, call: LibraryCall, addresses: Addresses) -> Trace:
        device, enqueue = self.device, self._plan(call, self._stream)
        # A library loads its kernels on their first use, which only this mode allows.
        mode = device.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        device.call("cuStreamBeginCapture", self._stream, mode)
        try:
            enqueue(addresses)
        finally:
            graph = device.call("cuStreamEndCapture", self._stream)
        kinds = _node_kinds(device, graph)
        if refused := kinds & _NOT_IN_A_CHILD:
            device.call("cuGraphDestroy", graph)
            raise Error(f"{call.name} made a {min(refused)} node, which a child graph cannot hold")
        return Trace(graph, kinds)


def _node_kinds(device: Device, graph: Any) -> frozenset[str]:
    count, kinds = device.call("cuGraphGetNodes", graph)[1], set[str]()
    for node in device.call("cuGraphGetNodes", graph, count)[0]:
        kind = device.call("cuGraphNodeGetType", node).name.removeprefix("CU_GRAPH_NODE_TYPE_")
        if kind == "GRAPH":
            kinds |= _node_kinds(device, device.call("cuGraphChildGraphNodeGetGraph", node))
        else:
            kinds.add(kind)
    return frozenset(kinds)


def _destroy(device: Device, *caches: dict[Hashable, Trace]) -> None:
    for trace in (trace for cache in caches for trace in cache.values()):
        device.call("cuGraphDestroy", trace.graph)
