"""The nodes of a graph that have addresses in them, and the code that they run."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from typing import Any

from insitu.cuda import commands as c
from insitu.cuda.device import Device
from insitu.cuda.layout import Place
from insitu.cuda.libraries import Tracer
from insitu.cuda.libraries.calls import Addresses
from insitu.cuda.libraries.tracer import Trace
from insitu.runtime.thunks import Thunk

DEFAULT_SHARED_BYTES = 48 * 1024
Allocations = tuple[int, ...]  # the address of each


def address_of(place: Place, allocations: Allocations) -> int:
    return allocations[place.allocation] + place.offset


class Code:
    """What a program's graphs run: its kernels, users' kernels, and libraries."""

    def __init__(self, device: Device, ptx: str, tracer: Tracer, rank: int) -> None:
        self.device, self.tracer, self.rank = device, tracer, rank
        self._own, self._modules = ptx.encode(), dict[bytes, Any]()
        self._shared_bytes: dict[int, int] = defaultdict(lambda: DEFAULT_SHARED_BYTES)

    def function(self, launch: c.Launch) -> Any:
        device, image = self.device, launch.image or self._own
        if image not in self._modules:
            self._modules[image] = device.call("cuModuleLoadData", image + b"\0")
            device.release_with(self, "cuModuleUnload", self._modules[image])
        name = launch.function.encode()
        function = device.call("cuModuleGetFunction", self._modules[image], name)
        if launch.shared_bytes > self._shared_bytes[int(function)]:
            self._shared_bytes[int(function)] = launch.shared_bytes
            attributes = device.driver.CUfunction_attribute
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            device.call("cuFuncSetAttribute", function, limit, launch.shared_bytes)
        return function

    def trace(self, traced: c.Traced, allocations: Allocations) -> Trace:
        return self.tracer.trace(traced.call, library_addresses(traced, allocations))


class Node:
    """A node with addresses in it. The driver has a call to add each kind, and one to patch it."""

    kind: str
    places: list[Place]
    node: Any
    is_patchable = True

    def parameters(self, allocations: Allocations) -> tuple[Any, ...]:
        raise NotImplementedError


class _KernelNode(Node):
    kind = "Kernel"

    def __init__(self, code: Code, launch: c.Launch, handles: dict[c.Handle, Any]) -> None:
        given = launch.arguments
        self._numbers = [n for n, x in enumerate(given) if isinstance(x, Place)]
        self.places = [x for x in given if isinstance(x, Place)]
        words = (handles[x] if isinstance(x, c.Handle) else x for x in given)
        fixed = (0 if isinstance(x, Place) else int(x) for x in words)
        self._values = (ctypes.c_uint64 * len(given))(*fixed)
        start = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * len(given))(*range(start, start + 8 * len(given), 8))
        p = self._struct = code.device.driver.CUDA_KERNEL_NODE_PARAMS()
        p.func, p.sharedMemBytes = code.function(launch), launch.shared_bytes
        p.gridDimX, p.gridDimY, p.gridDimZ = launch.grid
        p.blockDimX, p.blockDimY, p.blockDimZ = launch.block
        p.kernelParams = ctypes.addressof(self._pointers)

    def parameters(self, allocations: Allocations) -> tuple[Any, ...]:
        for number, (allocation, offset) in zip(self._numbers, self.places, strict=True):
            self._values[number] = allocations[allocation] + offset
        return (self._struct,)


class _MemcpyNode(Node):
    kind = "Memcpy"

    def __init__(self, device: Device, copy: c.Memcpy) -> None:
        self.places, self._context = [copy.target, copy.start], device.context
        p = self._struct = device.driver.CUDA_MEMCPY3D()
        p.srcMemoryType = p.dstMemoryType = device.driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        p.WidthInBytes, p.Height, p.Depth = copy.size, 1, 1

    def parameters(self, allocations: Allocations) -> tuple[Any, ...]:
        p = self._struct
        p.dstDevice, p.srcDevice = (address_of(place, allocations) for place in self.places)
        return p, self._context


class _MemsetNode(Node):
    kind = "Memset"

    def __init__(self, device: Device, fill: c.Memset) -> None:
        self.places, self._context = [fill.target], device.context
        p = self._struct = device.driver.CUDA_MEMSET_NODE_PARAMS()
        p.value, p.elementSize, p.width, p.height = fill.pattern, fill.width, fill.count, 1

    def parameters(self, allocations: Allocations) -> tuple[Any, ...]:
        self._struct.dst = address_of(self.places[0], allocations)
        return self._struct, self._context


class _ChildNode(Node):
    kind = "ChildGraph"

    def __init__(self, code: Code, traced: c.Traced) -> None:
        self.places, self._code, self._traced = traced.places.every, code, traced

    def parameters(self, allocations: Allocations) -> tuple[Any, ...]:
        trace = self._code.trace(self._traced, allocations)
        self.is_patchable &= trace.is_patchable
        return (trace.graph,)


def node_for(code: Code, command: Thunk, handles: dict[c.Handle, Any]) -> Node:
    match command:
        case c.Launch():
            return _KernelNode(code, command, handles)
        case c.Memcpy():
            return _MemcpyNode(code.device, command)
        case c.Memset():
            return _MemsetNode(code.device, command)
        case c.ComputationId(name=name, target=target):
            return _MemsetNode(code.device, c.Memset(name, target, code.rank, width=4, count=1))
    assert isinstance(command, c.Traced)
    return _ChildNode(code, command)


def library_addresses(traced: c.Traced, allocations: Allocations) -> Addresses:
    operands, results, workspace = traced.places
    return Addresses(
        tuple(address_of(place, allocations) for place in operands),
        tuple(address_of(place, allocations) for place in results),
        address_of(workspace, allocations) if workspace else 0,
    )
