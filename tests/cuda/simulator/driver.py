"""The functions of `cuda.bindings.driver`, on a simulated device."""

import ctypes
import gc
import inspect
import random
import sys
import threading
from collections import Counter, deque
from contextlib import contextmanager
from functools import wraps
from itertools import count

from cuda.bindings import driver as cu

from simulator import operations
from simulator.errors import Refusal, require
from simulator.graph_calls import GraphCalls
from simulator.graphs import Work
from simulator.kernels import MAX_SHARED_BYTES, Module, Processor
from simulator.libraries import LIBRARIES
from simulator.memory import Memory
from simulator.ptx import PtxError
from simulator.streams import GLOBAL, Event, Stream

_CONTEXT = 0xC0
_NEEDS_NO_CONTEXT = "cuInit", "cuGet", "cuDriver", "cuDevice", "cuCtxSet", "cuCtxPush"
_UNSAFE_IN_A_CAPTURE = {
    *("cuMemAlloc", "cuMemHostAlloc", "cuMemFree", "cuModuleLoadData", "cuModuleUnload"),
    *("cuStreamSynchronize", "cuEventSynchronize"),
}


def _entry_point(name, method):
    """Gives a method the bindings' convention: a status, then the values or as many Nones."""
    results = inspect.getdoc(getattr(cu, name)).partition("Returns\n-------\n")[2]
    results = results.partition("\n\n")[0].splitlines()
    values = sum(not line.startswith(" ") for line in results) - 1

    @wraps(method)
    def call(self, *arguments):
        with self.exclusive(name):
            try:
                self.admit(name)
                result = method(self, *arguments)
            except Refusal as refusal:
                self.refusals.append(f"{name}: {refusal}")
                print(f"the simulated driver refuses {self.refusals[-1]}", file=sys.stderr)
                return getattr(cu.CUresult, f"CUDA_ERROR_{refusal.status}"), *[None] * values
        return cu.CUresult.CUDA_SUCCESS, *((result,) if values == 1 else result or ())

    return call


def _with_entry_points(cls):
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if name.startswith("cu"):
            setattr(cls, name, _entry_point(name, method))
    return cls


@_with_entry_points
class Driver(GraphCalls):
    """Stands in for the module, whose types it shares. `seed` picks the order of everything.

    `calls` counts the calls of each function, `refusals` says why calls failed, `trace` has the
    latest work that ran, and `failures` maps a function's name to an error that it must return.
    """

    def __init__(
        self,
        seed=0,
        capacity=2 << 30,
        devices=1,
        capability=(9, 0),
        finds_races=True,
        version=13000,
    ):
        self.version, self.retained = version, set()  # the devices that have a context
        self.rng, self.memory = random.Random(seed), Memory(capacity)
        self.processor = Processor(self.memory, self.rng, finds_races)
        self.devices, self.capability, self.is_initialized = devices, capability, False
        self.calls, self.refusals, self.failures = Counter(), [], {}
        self.trace, self.kept = deque(maxlen=10_000), []
        self.lock, self.local = threading.RLock(), threading.local()
        self.objects, self.numbers, self.next_number = {}, {}, count(0x1000, 8)
        self.default_stream = Stream(is_blocking=True)
        self.streams = [self.default_stream]
        self.libraries = {name: library(self) for name, library in LIBRARIES.items()}

    def __getattr__(self, name):
        if name.startswith("cu") and hasattr(cu, name):
            raise NotImplementedError(f"{name} is not simulated")
        return getattr(cu, name)

    @contextmanager
    def exclusive(self, name):
        """One call. A finalizer may call the driver, but never from inside the real one."""
        with self.lock:
            self.calls[name] += 1
            was_enabled = gc.isenabled()
            gc.disable()
            try:
                yield
            finally:
                if was_enabled:
                    gc.enable()

    def admit(self, name):
        require(name not in self.failures, "the test says so", self.failures.get(name))
        if not name.startswith(("cuInit", "cuDriver")):
            require(self.is_initialized, "cuInit has not been called", "NOT_INITIALIZED")
        if not name.startswith(_NEEDS_NO_CONTEXT):
            require(self.contexts()[-1], "this thread has no current context", "INVALID_CONTEXT")
        if name in _UNSAFE_IN_A_CAPTURE:
            mode = self.thread_mode()
            self.spoil([stream for stream in self.streams if stream.forbids_unsafe_calls(mode)])

    def thread_mode(self):
        return vars(self.local).get("mode", GLOBAL)

    def spoil(self, capturing):
        """A call that conflicts with captures fails, and so does each of them."""
        for stream in capturing:
            stream.is_spoilt = True
        require(not capturing, "a stream is being captured", "STREAM_CAPTURE_UNSUPPORTED")

    def contexts(self):
        return vars(self.local).setdefault("stack", [0])

    def check_context(self, context):
        require(int(context) == _CONTEXT, "not the device's context", "INVALID_CONTEXT")

    def handle(self, kind, thing):
        number = self.numbers.setdefault(id(thing), next(self.next_number))
        self.objects[number] = kind, thing
        return kind(number)

    def find(self, kind, handle):
        found, thing = self.objects.get(int(handle or 0), (None, None))
        require(found is kind, f"{handle} is not a live {kind.__name__}", "INVALID_HANDLE")
        return thing

    def forget(self, kind, handle):
        thing = self.find(kind, handle)
        del self.objects[int(handle)], self.numbers[id(thing)]
        return thing

    def live(self, kind):
        """The objects of a handle type that have been made and not destroyed."""
        return [thing for found, thing in self.objects.values() if found is kind]

    # Devices and contexts

    def cuInit(self, flags):
        require(self.devices, "there is no device", "NO_DEVICE")
        self.is_initialized = True

    def cuDriverGetVersion(self):
        return self.version

    def cuGetProcAddress(self, name, version, flags):
        """As a C function, for those whose arguments are all handles."""
        name = name.decode()
        given = {
            "cuCtxPushCurrent": 1,
            "cuCtxPopCurrent": 0,
        }.get(name, 2)
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * given)
        self.kept.append(prototype(lambda *handles: int(getattr(self, name)(*handles)[0])))
        found = cu.CUdriverProcAddressQueryResult.CU_GET_PROC_ADDRESS_SUCCESS
        return ctypes.cast(self.kept[-1], ctypes.c_void_p).value, found

    def cuDeviceGetCount(self):
        return self.devices

    def cuDeviceGet(self, ordinal):
        require(0 <= ordinal < self.devices, f"there is no device {ordinal}", "INVALID_DEVICE")
        return cu.CUdevice(ordinal)

    def cuDeviceGetAttribute(self, attribute, device):
        major, minor = self.capability
        known = {"COMPUTE_CAPABILITY_MAJOR": major, "COMPUTE_CAPABILITY_MINOR": minor}
        return known[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        self.retained.add(int(device))
        return cu.CUcontext(_CONTEXT)

    def cuCtxSetCurrent(self, context):
        self.contexts()[-1] = int(context or 0)

    def cuCtxPushCurrent(self, context):
        self.check_context(context)
        self.contexts().append(int(context))

    def cuCtxPopCurrent(self):
        return cu.CUcontext(self.contexts().pop())

    def cuCtxSynchronize(self):
        self.spoil([stream for stream in self.streams if stream.capture])
        for stream in self.streams:
            stream.finish()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        usual, self.local.mode = self.thread_mode(), cu.CUstreamCaptureMode(mode)
        return usual

    # Modules

    def cuModuleLoadData(self, image):
        text = ctypes.string_at(operations.host_address(image)).decode(errors="replace")
        try:
            module = Module(text, self.memory)
        except PtxError as error:
            raise Refusal("INVALID_PTX", error) from error
        major, minor = self.capability
        require(module.program.target <= 10 * major + minor, "the target is too new", "INVALID_PTX")
        return self.handle(cu.CUmodule, module)

    def cuModuleUnload(self, handle):
        module = self.forget(cu.CUmodule, handle)
        module.is_loaded = False
        if module.address:
            self.memory.free(module.address)

    def cuModuleGetFunction(self, module, name):
        kernel = self.find(cu.CUmodule, module).kernels.get(name.decode())
        require(kernel, f"the module has no kernel {name}", "NOT_FOUND")
        return self.handle(cu.CUfunction, kernel)

    def cuFuncSetAttribute(self, function, attribute, value):
        kernel = self.find(cu.CUfunction, function)
        if attribute.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES"):
            require(value + kernel.translation.shared.size <= MAX_SHARED_BYTES, "too much to share")
            kernel.max_dynamic_shared = value

    def cuLaunchKernel(self, function, *arguments):
        *sizes, shared, stream, parameters, _ = arguments
        kernel, grid, block = self.find(cu.CUfunction, function), tuple(sizes[:3]), tuple(sizes[3:])
        self.submit(
            stream, operations.launch(self.processor, kernel, grid, block, shared, parameters)
        )

    # Streams and events

    def stream(self, handle):
        return self.default_stream if int(handle or 0) <= 2 else self.find(cu.CUstream, handle)

    def submit(self, handle, work):
        """Queue work on a stream, or capture it."""
        stream = self.stream(handle)
        if stream.capture:
            stream.frontier = [stream.capture.add(work, stream.frontier)]
        else:
            self.enqueue(stream, lambda: self.trace.append(work) or work.run())

    def enqueue(self, stream, run):
        require(not stream.capture, "this cannot be captured", "STREAM_CAPTURE_UNSUPPORTED")
        others = self.streams[1:] if stream is self.default_stream else [self.default_stream]
        for other in others:
            if other.is_blocking and stream.is_blocking:
                require(not other.capture, "the default stream is used", "STREAM_CAPTURE_IMPLICIT")
                stream.queue += [other.mark()] if other.queue else []
        stream.queue.append(run)

    def cuStreamCreate(self, flags):
        self.streams.append(Stream(is_blocking=not int(flags) & 1))
        return self.handle(cu.CUstream, self.streams[-1])

    def cuStreamDestroy(self, handle):
        self.stream(handle).finish()
        self.streams.remove(self.forget(cu.CUstream, handle))

    def cuStreamSynchronize(self, handle):
        self.enqueue(self.stream(handle), lambda: None)
        self.stream(handle).finish()

    def cuEventCreate(self, flags):
        return self.handle(cu.CUevent, Event())

    def cuLaunchHostFunc(self, stream, function, data):
        self.submit(stream, Work("host", run=lambda: function(data)))

    def cuEventRecord(self, event, stream):
        self.enqueue(self.stream(stream), lambda: None)
        self.find(cu.CUevent, event).reach = self.stream(stream).mark()

    def cuEventSynchronize(self, event):
        self.find(cu.CUevent, event).reach()

    def cuStreamWaitEvent(self, stream, event, flags):
        self.enqueue(self.stream(stream), self.find(cu.CUevent, event).reach)

    # Memory

    def cuMemAlloc(self, size):
        return cu.CUdeviceptr(self.memory.allocate(size))

    def cuMemHostAlloc(self, size, flags):
        require(flags & cu.CU_MEMHOSTALLOC_DEVICEMAP, "only mapped memory is simulated")
        return self.memory.allocate(size)

    def cuMemFree(self, address):
        self.memory.free(int(address))

    def upload(self, target, source, size, stream):
        self.memory.check(int(target), size)
        staged = operations.host_bytes(source, size).copy()

        def run():
            self.memory.view(int(target), size)[:] = staged

        self.submit(stream, Work("memcpy", run=run))

    def download(self, target, source, size, stream):
        self.memory.check(int(source), size)

        def run():
            operations.host_bytes(target, size)[:] = self.memory.view(int(source), size)

        self.submit(stream, Work("memcpy", run=run))

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.upload(target, source, size, stream)

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.download(target, source, size, stream)

    def cuMemcpyHtoD(self, target, source, size):
        self.upload(target, source, size, 0)
        self.default_stream.finish()

    def cuMemcpyDtoH(self, target, source, size):
        self.download(target, source, size, 0)
        self.default_stream.finish()

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        self.submit(stream, operations.copy(self.memory, int(target), int(source), size))

    def cuMemsetD8Async(self, target, value, count, stream):
        self.submit(stream, operations.fill(self.memory, int(target), value, 1, count))

    def cuMemsetD32Async(self, target, value, count, stream):
        self.submit(stream, operations.fill(self.memory, int(target), value, 4, count))
