"""A GPU, through the CUDA driver. Every call goes through `Device.call`, which checks it."""

from __future__ import annotations

import ctypes
import importlib
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from insitu.errors import Error, how_to_install
from insitu.hlo.shape import Array

MIN_DRIVER_VERSION = 12_080  # the first with SWITCH nodes
MIN_COMPUTE_CAPABILITY = 8
MISSING_EXTRA = f"for the CUDA back end, {how_to_install('cuda')}"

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


class Device:
    """One GPU, and the primary context that JAX, CuPy and PyTorch also use.

    `driver` is `cuda.bindings.driver`, or something that behaves like it. `libraries` is
    `open_library`, or the like.
    """

    def __init__(
        self, driver: Any, ordinal: int = 0, libraries: Callable[[str], Any] = open_library
    ) -> None:
        self.driver, self.ordinal, self.open_library = driver, ordinal, libraries
        self._entries: dict[str, int] = {}
        self._no_capture = threading.Lock()
        self._unreleased: list[Callable[[], object]] = []
        try:
            self.call("cuInit", 0)
        except RuntimeError as error:
            raise Error(f"no CUDA driver was found: {error}") from None
        if (version := self.call("cuDriverGetVersion")) < MIN_DRIVER_VERSION:
            found = f"{version // 1000}.{version % 1000 // 10}"
            raise Error(f"the CUDA driver is too old: it supports CUDA {found}, and 12.8 is needed")
        self.handle = self.call("cuDeviceGet", ordinal)
        if (major := self.attribute("COMPUTE_CAPABILITY_MAJOR")) < MIN_COMPUTE_CAPABILITY:
            raise Error(f"the GPU has compute capability {major}.x, and 8.0 is needed")
        self.context = self.call("cuDevicePrimaryCtxRetain", self.handle)
        with self.current():
            self.stream = int(self.call("cuStreamCreate", 0))

    def call(self, name: str, *arguments: Any) -> Any:
        """What a driver function gives beside its status: nothing, one value or several."""
        status, *values = getattr(self.driver, name)(*arguments)
        if status:
            meaning = _MEANINGS.get(status.name, "the CUDA driver reported an error")
            raise Error(f"{meaning} ({name}: {status.name})")
        return values[0] if len(values) == 1 else tuple(values)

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
        """Makes this the calling thread's device, as most driver calls need."""
        self.call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent")

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Puts off releases, since their wait for the GPU would end a stream's capture."""
        with self._no_capture:
            yield
        self._release()

    def release_with(self, owner: object, name: str, handle: Any) -> None:
        """Hand `handle` to a driver function when `owner` is gone and the GPU is done with it."""
        self.when_gone(owner, partial(self.call, name, handle))

    def when_gone(self, owner: object, release: Callable[[], object]) -> None:
        weakref.finalize(owner, self._release, release).atexit = False

    def _release(self, *releases: Callable[[], object]) -> None:
        self._unreleased += releases
        while self._unreleased and self._no_capture.acquire(blocking=False):
            try:
                with self.current():
                    self.call("cuCtxSynchronize")
                    self._unreleased.pop()()
            finally:
                self._no_capture.release()


@cache
def default_device(ordinal: int = 0) -> Device:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise Error(MISSING_EXTRA) from None
    return Device(driver, ordinal)


class Allocation:
    """Memory on the device, freed with this object. The device must be current."""

    def __init__(self, device: Device, size: int) -> None:
        self.device, self.size = device, size
        try:
            self.address = int(device.call("cuMemAlloc", max(size, 1)))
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
