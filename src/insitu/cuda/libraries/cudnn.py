"""Convolutions and their two gradients, through cuDNN."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from ctypes import byref, c_double, c_float, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

from insitu.cuda.libraries.calls import Addresses, Enqueue, LibraryCall
from insitu.cuda.libraries.session import WORKSPACE_ALIGNMENT, Session
from insitu.errors import Error
from insitu.hlo.shape import DTYPES, Dims

MIN_WORKSPACE_BYTES = 4 << 20

_DATA_TYPES = {"f32": 0, "f64": 1}
_CROSS_CORRELATION = 1
_DEFAULT_MATH, _FMA_MATH = 0, 3  # The default allows TF32.
_MAX_ALGORITHMS = 16
# The two arrays that each direction reads, then the one that it writes.
_ROLES = {"Forward": "xwy", "BackwardData": "wyx", "BackwardFilter": "xyw"}
# FFT and Winograd algorithms round differently, and spread a NaN beyond its windows.
_DIRECT_ALGORITHMS = {"Forward": (0, 1, 2, 3), "BackwardData": (0, 1), "BackwardFilter": (0, 1, 3)}


class _Performance(ctypes.Structure):
    _fields_ = (
        *(("algorithm", c_int), ("status", c_int), ("time", c_float), ("memory", c_size_t)),
        *(("is_deterministic", c_int), ("math", c_int), ("reserved", c_int * 3)),
    )


def _ints(values: Sequence[int]) -> Any:
    return (c_int * len(values))(*values)


@dataclass(frozen=True)
class Convolution(LibraryCall):
    """Relates images x, filters w and outputs y. Their dimensions are in cuDNN's order, NCHW."""

    direction: str
    x: Dims
    w: Dims
    y: Dims
    padding: Dims  # on both sides
    strides: Dims
    dilations: Dims
    groups: int
    channels_last: bool  # in memory, for all three
    dtype: str
    tf32: bool

    @property
    def name(self) -> str:
        return f"cudnn.convolution{self.direction}"

    @property
    def workspace_bytes(self) -> int:
        """Enough for cuDNN to hold the three arrays in another layout."""
        elements = sum(map(math.prod, (self.x, self.w, self.y)))
        return elements * DTYPES[self.dtype].bytes + MIN_WORKSPACE_BYTES

    def plan(self, session: Session) -> Enqueue:
        first, second, result = (self._array(session, role) for role in _ROLES[self.direction])
        window = self._window(session)
        algorithm, size = self._choose(session, first, second, window, result)
        scalar = c_double if self.dtype == "f64" else c_float

        def enqueue(at: Addresses) -> None:
            workspace = session.workspace(at.workspace, self.workspace_bytes, size)
            session.bound("cudnn")(
                f"cudnnConvolution{self.direction}",
                *(byref(scalar(1)), first, c_void_p(at.operands[0])),
                *(second, c_void_p(at.operands[1]), window, algorithm, workspace, c_size_t(size)),
                *(byref(scalar(0)), result, c_void_p(at.results[0])),
            )

        return enqueue

    def _array(self, session: Session, role: str) -> Any:
        cudnn, dims, dtype = session.library("cudnn"), getattr(self, role), _DATA_TYPES[self.dtype]
        sizes = len(dims), _ints(dims)
        if role == "w":
            made = _descriptor(session, "Filter")
            cudnn.call("cudnnSetFilterNdDescriptor", made, dtype, self.channels_last, *sizes)
        else:
            made = _descriptor(session, "Tensor")
            cudnn.call("cudnnSetTensorNdDescriptorEx", made, self.channels_last, dtype, *sizes)
        return made

    def _window(self, session: Session) -> Any:
        cudnn, made = session.library("cudnn"), _descriptor(session, "Convolution")
        cudnn.call(
            "cudnnSetConvolutionNdDescriptor",
            *(made, len(self.strides), *map(_ints, (self.padding, self.strides, self.dilations))),
            *(_CROSS_CORRELATION, _DATA_TYPES[self.dtype]),
        )
        cudnn.call("cudnnSetConvolutionGroupCount", made, self.groups)
        cudnn.call("cudnnSetConvolutionMathType", made, _DEFAULT_MATH if self.tf32 else _FMA_MATH)
        return made

    def _choose(self, session: Session, *descriptors: Any) -> tuple[int, int]:
        """The algorithm that cuDNN ranks first among those that suit, and its workspace."""
        call, ranked, count = session.bound("cudnn"), (_Performance * _MAX_ALGORITHMS)(), c_int()
        prefix = f"cudnnGetConvolution{self.direction}"
        call(f"{prefix}Algorithm_v7", *descriptors, _MAX_ALGORITHMS, byref(count), ranked)
        direct = _DIRECT_ALGORITHMS[self.direction]
        room = self.workspace_bytes - WORKSPACE_ALIGNMENT
        able = [p for p in ranked[: count.value] if not p.status and p.algorithm in direct]
        if not able:
            raise Error(f"cuDNN has no algorithm for {self!r}")
        best, size = min(able, key=lambda p: (not p.is_deterministic, p.memory > room)), c_size_t()
        call(f"{prefix}WorkspaceSize", *descriptors, best.algorithm, byref(size))
        return best.algorithm, size.value


def _descriptor(session: Session, kind: str) -> Any:
    cudnn = session.library("cudnn")
    made = cudnn.create(f"cudnnCreate{kind}Descriptor")
    return session.own(cudnn, f"cudnnDestroy{kind}Descriptor", made)
