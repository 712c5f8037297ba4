"""A GPU, through the CUDA driver. Every call goes through `Device.call`, which checks it."""

from __future__ import annotations

import ctypes
import importlib
import importlib.metadata
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from insitu.errors import Error, how_to_install
from insitu.hlo.shape import Array

MIN_DRIVER_VERSION = 13_000  # what the bindings and the libraries need
MIN_COMPUTE_CAPABILITY = 8
MISSING_EXTRA = f"for the CUDA back end, {how_to_install('cuda')}"

# The libraries of these have the same names as those for CUDA 13, and overwrite them.
_FOR_CUDA_12 = "jax-cuda12-plugin", "nvidia-cudnn-cu12", "nvidia-nccl-cu12"
_MEANINGS = {
    "CUDA_ERROR_NO_DEVICE": "no CUDA device was found",
    "CUDA_ERROR_INVALID_DEVICE": "there is no such CUDA device",
    "CUDA_ERROR_OUT_OF_MEMORY": "out of memory on the GPU",
    "CUDA_ERROR_STUB_LIBRARY": "no CUDA driver was found, only its stub",
}


@cache
def open_library(name: str) -> Any:
    """Its bindings, or for NCCL its C functions."""
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        path = load_nvidia_dynamic_lib(name.removesuffix("Dn")).abs_path
        if name == "nccl":
            return ctypes.CDLL(path)
        return importlib.import_module(name if name == "cudnn" else f"nvmath.bindings.{name}")
    except (DynamicLibNotFoundError, ImportError):
        raise Error(f"{name} was not found; {MISSING_EXTRA}") from None


def _call(driver: Any, name: str, *arguments: Any) -> Any:
    status, *values = getattr(driver, name)(*arguments)
    if status:
        meaning = _MEANINGS.get(status.name, "the CUDA driver reported an error")
        raise Error(f"{meaning} ({name}: {status.name})")
    return values[0] if len(values) == 1 else tuple(values)


def count_devices(driver: Any) -> int:
    """This starts the driver, and opens no context."""
    try:
        _call(driver, "cuInit", 0)
    except RuntimeError as error:
        raise Error(f"no CUDA driver was found: {error}") from None
    if (version := _call(driver, "cuDriverGetVersion")) < MIN_DRIVER_VERSION:
        found = f"{version // 1000}.{version % 1000 // 10}"
        raise Error(f"the CUDA driver is too old: it supports CUDA {found}, and 13.0 is needed")
    return int(_call(driver, "cuDeviceGetCount"))


class Device:
    """One GPU, and the primary context that JAX, CuPy and PyTorch also use.

    Any of those may be capturing a stream, which a wait for the whole context would spoil. So
    insitu waits only for its own work.

    `driver` is `cuda.bindings.driver`, or something that behaves like it. `libraries` is
    `open_library`, or the like.
    """

    def __init__(
        self, driver: Any, ordinal: int = 0, libraries: Callable[[str], Any] = open_library
    ) -> None:
        self.driver, self.ordinal, self.open_library = driver, ordinal, libraries
        self._entries: dict[str, int] = {}
        self._events: dict[int, int] = {}
        count_devices(driver)
        self.handle = self.call("cuDeviceGet", ordinal)
        if (major := self.attribute("COMPUTE_CAPABILITY_MAJOR")) < MIN_COMPUTE_CAPABILITY:
            raise Error(f"the GPU has compute capability {major}.x, and 8.0 is needed")
        self.context = self.call("cuDevicePrimaryCtxRetain", self.handle)
        with self.current():
            self.stream = int(self.call("cuStreamCreate", 0))

    def call(self, name: str, *arguments: Any) -> Any:
        """What a driver function gives beside its status: nothing, one value or several."""
        return _call(self.driver, name, *arguments)

    def entry(self, name: str) -> int:
        """The address of a driver function, for native code."""
        if name not in self._entries:
            found = self.call("cuGetProcAddress", name.encode(), MIN_DRIVER_VERSION, 0)[0]
            if not found:
                raise Error(f"the CUDA driver has no {name}")
            self._entries[name] = int(found)
        return self._entries[name]

    def attribute(self, name: str) -> int:
        which = getattr(self.driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", which, self.handle))

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes this the calling thread's device, as most driver calls need.

        The thread's capture mode is relaxed: otherwise, to allocate or to free would end the
        capture of another library, which has nothing to do with insitu's memory.
        """
        exchange, modes = "cuThreadExchangeStreamCaptureMode", self.driver.CUstreamCaptureMode
        with ExitStack() as stack:
            self.call("cuCtxPushCurrent", self.context)
            stack.callback(self.call, "cuCtxPopCurrent")
            usual = self.call(exchange, modes.CU_STREAM_CAPTURE_MODE_RELAXED)
            stack.callback(self.call, exchange, usual)
            yield

    def event(self, stream: int) -> int:
        """Whoever leaves work on a stream records this afterwards."""
        if stream not in self._events:
            made = self.call("cuEventCreate", self.driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            self._events.setdefault(stream, int(made))
        return self._events[stream]

    def finish(self) -> None:
        """Wait for all that insitu has launched."""
        for event in list(self._events.values()):
            self.call("cuEventSynchronize", event)

    def release_with(self, owner: object, name: str, handle: Any) -> None:
        """Hand `handle` to a driver function when `owner` is gone and the GPU is done with it."""
        self.when_gone(owner, partial(self.call, name, handle))

    def when_gone(self, owner: object, release: Callable[[], object]) -> None:
        weakref.finalize(owner, self._release, release).atexit = False

    def _release(self, release: Callable[[], object]) -> None:
        with self.current():
            self.finish()
            release()


@cache
def default_driver() -> Any:
    if clash := [x for x in _FOR_CUDA_12 if any(importlib.metadata.distributions(name=x))]:
        raise Error(
            f"insitu uses CUDA 13, whose libraries clash with those of {' and '.join(clash)}:"
            " make an environment without CUDA 12, with jax[cuda13] in place of jax[cuda12]"
        )
    try:
        from cuda.bindings import driver
    except ImportError:
        raise Error(MISSING_EXTRA) from None
    return driver


@cache
def default_device(ordinal: int) -> Device:
    return Device(default_driver(), ordinal, open_library)


def device_of_rank(local_rank: int) -> Device:
    """The ranks on a machine take its GPUs in turn."""
    return default_device(local_rank % count_devices(default_driver()))


class Allocation:
    """Memory on the device, freed with this object. The device must be current."""

    def __init__(self, device: Device, size: int) -> None:
        self.device, self.size = device, size
        try:  # In whole words, as an atomic operation on a byte takes the word around it.
            self.address = int(device.call("cuMemAlloc", max(size + -size % 4, 4)))
        except Error as error:
            raise Error(f"{error}: {size:,} bytes were asked for") from None
        device.release_with(self, "cuMemFree", self.address)


def upload(device: Device, address: int, array: Array, stream: int) -> None:
    """The array is contiguous, and may be changed as soon as this returns."""
    if array.nbytes:
        device.call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, stream)
        device.call("cuStreamSynchronize", stream)


def download(device: Device, array: Array, address: int, stream: int) -> Array:
    """Fill a contiguous array, once the stream's earlier work is done."""
    if array.nbytes:
        device.call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, stream)
    device.call("cuStreamSynchronize", stream)
    return array
