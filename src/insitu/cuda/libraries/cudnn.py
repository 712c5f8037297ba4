"""Convolutions and their two gradients, through cuDNN's graph API."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from insitu.cuda.libraries.calls import Addresses, Enqueue, LibraryCall
from insitu.cuda.libraries.session import WORKSPACE_ALIGNMENT, Session
from insitu.errors import Error
from insitu.hlo.shape import DTYPES, Dims, row_major_strides

MIN_WORKSPACE_BYTES = 4 << 20

# For each direction: its operation, the two arrays that it reads, and the one that it writes.
_DIRECTIONS = {
    "Forward": ("conv_fprop", "xwy"),
    "BackwardData": ("conv_dgrad", "ywx"),
    "BackwardFilter": ("conv_wgrad", "xyw"),
}
# The first two round differently, and spread a NaN beyond its windows.
_INEXACT = "FFT", "WINOGRAD", "DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION"


@dataclass(frozen=True)
class Convolution(LibraryCall):
    """Relates images x, filters w and outputs y. Their dimensions are in cuDNN's order, NCHW.

    It has several feature groups if the filters have fewer channels than the images.
    """

    direction: str
    x: Dims
    w: Dims
    y: Dims
    padding: Dims  # on both sides
    strides: Dims
    dilations: Dims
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
        graph, arrays = self._best_graph(session.library("cudnn"), session.handle("cudnn"))
        size = graph.get_workspace_size()

        def enqueue(at: Addresses) -> None:
            workspace = session.workspace(at.workspace, self.workspace_bytes, size)
            places = dict(zip(arrays, (*at.operands, *at.results), strict=True))
            graph.execute(places, workspace, handle=session.handle("cudnn"))

        return enqueue

    def _best_graph(self, cudnn: Any, handle: int) -> tuple[Any, list[Any]]:
        """A deterministic engine if there is one, and then one that the arena has room for."""
        barred = [*_INEXACT, *["TENSOR_CORE"] * (self.dtype == "f32" and not self.tf32)]
        for notes in ([*barred, "NONDETERMINISTIC"], barred):
            for room in (self.workspace_bytes - WORKSPACE_ALIGNMENT, 1 << 62):
                try:
                    graph, arrays = self._graph(cudnn, handle)
                    graph.deselect_numeric_notes([getattr(cudnn.numerical_note, x) for x in notes])
                    graph.deselect_workspace_greater_than(room)
                    graph.check_support()
                    graph.build_plans()
                    return graph, arrays
                except cudnn.cudnnGraphNotSupportedError as error:
                    reason = str(error)
        raise Error(f"cuDNN has no engine for {self!r}: {reason}")

    def _graph(self, cudnn: Any, handle: int) -> tuple[Any, list[Any]]:
        dtype = cudnn.data_type.DOUBLE if self.dtype == "f64" else cudnn.data_type.FLOAT
        graph = cudnn.pygraph(io_data_type=dtype, compute_data_type=dtype, handle=handle)
        operation, roles = _DIRECTIONS[self.direction]
        *given, (dims, strides) = (self._layout(getattr(self, role)) for role in roles)
        operands = [graph.tensor(*layout, dtype) for layout in given]
        result = getattr(graph, operation)(
            *operands, padding=[*self.padding], stride=[*self.strides], dilation=[*self.dilations]
        )
        result.set_output(True).set_data_type(dtype).set_dim(dims).set_stride(strides)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        return graph, [*operands, result]

    def _layout(self, dims: Dims) -> tuple[list[int], list[int]]:
        if not self.channels_last:
            return [*dims], [*row_major_strides(dims)]
        first, *spatial, channels = row_major_strides((dims[0], *dims[2:], dims[1]))
        return [*dims], [first, channels, *spatial]
