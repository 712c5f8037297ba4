"""Arrays on the GPU, exchanged with JAX, CuPy and PyTorch through DLPack (see dlpack.h)."""

from __future__ import annotations

import ctypes
import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from insitu.cuda.device import Allocation, Device, download, upload
from insitu.errors import Error
from insitu.hlo.shape import DTYPES, Array, Dims, row_major_strides

_CUDA, _CUDA_MANAGED = 2, 13
_LEGACY_STREAM = 1  # insitu's own stream waits for this one.
_KIND_CODES = {"signed": 0, "unsigned": 1, "float": 2, "complex": 5, "pred": 6}
_OTHER_CODES = {
    **{"bf16": 4, "f8e3m4": 7, "f8e4m3": 8, "f8e4m3b11fnuz": 9, "f8e4m3fn": 10},
    **{"f8e4m3fnuz": 11, "f8e5m2": 12, "f8e5m2fnuz": 13, "f8e8m0fnu": 14},
}
_CODES = {
    dtype.numpy: (_OTHER_CODES.get(name, _KIND_CODES[dtype.kind]), 8 * dtype.bytes)
    for name, dtype in DTYPES.items()
    if name in _OTHER_CODES or (dtype.bits and dtype.numpy.isbuiltin == 1)
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("dims", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: object) -> _Tensor:
    return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))


class DeviceArray:
    """A row-major array on a GPU. Any library's `from_dlpack` takes it without a copy."""

    def __init__(
        self, device: Device, address: int, shape: Dims, dtype: np.dtype[Any], owner: object
    ) -> None:
        self.shape, self.dtype, self.address = shape, dtype, address
        self.device, self._owner = device, owner

    @staticmethod
    def empty(device: Device, shape: Dims, dtype: np.dtype[Any]) -> DeviceArray:
        with device.current():
            memory = Allocation(device, math.prod(shape) * dtype.itemsize)
        return DeviceArray(device, memory.address, shape, dtype, memory)

    @staticmethod
    def of(device: Device, values: Any) -> DeviceArray:
        """A copy of an array in the host's memory."""
        array = np.require(np.asarray(values), requirements="C")
        placed = DeviceArray.empty(device, array.shape, array.dtype)
        with device.current():
            upload(device, placed.address, array, device.stream)
        return placed

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def overlaps(self, other: DeviceArray) -> bool:
        return -self.nbytes < self.address - other.address < other.nbytes

    def copy(self) -> DeviceArray:
        device, size = self.device, self.nbytes
        copy = DeviceArray.empty(device, self.shape, self.dtype)
        if size:
            with device.current():
                device.call("cuMemcpyDtoDAsync", copy.address, self.address, size, device.stream)
                device.call("cuStreamSynchronize", device.stream)
        return copy

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)} on GPU {self.device.ordinal})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot become a NumPy array without a copy")
        with self.device.current():
            array = np.empty(self.shape, self.dtype)
            download(self.device, array, self.address, self.device.stream)
        return array.astype(dtype or self.dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self.device.ordinal

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> object:
        """The contents are complete, so no stream has to wait."""
        if copy or (dl_device and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("insitu exports an array only where it is, without a copy")
        if self.dtype not in _CODES:
            raise BufferError(f"DLPack cannot hold {self.dtype}")
        # NumPy makes the capsule, whose deleter keeps this array alive, and never reads the data.
        carrier = f"<u{self.dtype.itemsize}" if self.dtype.itemsize <= 8 else "<c16"
        interface = {"data": (self.address, False), "shape": self.shape, "typestr": carrier}
        holder = SimpleNamespace(__array_interface__={**interface, "version": 3}, array=self)
        capsule = np.asarray(holder).__dlpack__()
        tensor = _tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code, tensor.bits = _CODES[self.dtype]
        return capsule


def gpu_of(array: Any) -> int | None:
    """The number of the GPU that holds it."""
    kind, ordinal = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (0, 0)
    return int(ordinal) if kind in (_CUDA, _CUDA_MANAGED) else None


def from_dlpack(array: Any, device: Device) -> DeviceArray:
    """A view of another library's array. The capsule is not consumed, but kept as its owner."""
    if (ordinal := array.__dlpack_device__()[1]) != device.ordinal:
        raise Error(f"the array is on GPU {ordinal}, but the program is on GPU {device.ordinal}")
    if isinstance(array, DeviceArray):
        return array
    try:
        capsule = array.__dlpack__(stream=_LEGACY_STREAM)
    except BufferError as error:
        raise Error(f"the array cannot be exported: {error}") from None
    tensor = _tensor_in(capsule)
    if tensor.lanes != 1 or (tensor.code, tensor.bits) not in _DTYPES:
        raise Error(f"unknown DLPack type {tensor.code} of {tensor.bits} bits")
    dims = tuple(tensor.dims[: tensor.rank])
    if tensor.strides and math.prod(dims):
        strides = zip(tensor.strides[: tensor.rank], row_major_strides(dims), dims, strict=True)
        if any(found != wanted and size > 1 for found, wanted, size in strides):
            raise Error("an array on the GPU must be contiguous and row-major")
    address, dtype = tensor.data + tensor.byte_offset, _DTYPES[tensor.code, tensor.bits]
    return DeviceArray(device, address, dims, dtype, capsule)
