"""The convolutions of cuDNN's front end, which cannot make a graph without the real library."""

from enum import Enum
from functools import partialmethod
from itertools import product
from typing import NamedTuple

import numpy as np

from simulator.errors import require
from simulator.libraries.base import Library
from simulator.libraries.blas import tf32

_NOTES = "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION FFT NONDETERMINISTIC WINOGRAD"
_ALIGNMENT = 16  # what the front end promises for each tensor
_STAGES = "validate", "build_operation_graph", "create_execution_plans", "check_support"


class Engine(NamedTuple):
    notes: set[str]
    workspace: int = 4096


class NotSupported(Exception):
    pass


class Cudnn(Library):
    cudnnGraphNotSupportedError = NotSupported
    data_type = Enum("data_type", {"FLOAT": np.float32, "DOUBLE": np.float64})
    heur_mode = Enum("heur_mode", "A B FALLBACK")
    numerical_note = Enum("numerical_note", _NOTES)
    engines = (  # as cuDNN may rank them
        Engine({"WINOGRAD"}),
        Engine({"FFT"}),
        Engine({"NONDETERMINISTIC"}),
        Engine(set(), 1 << 26),
        Engine({"TENSOR_CORE", "DOWN_CONVERT_INPUTS"}),
        Engine({"TENSOR_CORE"}),
        Engine(set()),
    )
    last_used = None  # of those

    def create_handle(self):
        with self.entered("create_handle"):
            return self.make()

    def set_stream(self, handle, stream):
        self.things[handle].stream = stream

    def pygraph(self, *, io_data_type, compute_data_type, handle):
        require(handle in self.things and io_data_type is compute_data_type, "not simulated")
        return _Graph(self)


class _Tensor:
    def __init__(self, dims=None, strides=None, data_type=None, is_real=False):
        self.dims, self.strides, self.data_type, self.is_real = dims, strides, data_type, is_real

    def _set(self, field, value):
        setattr(self, field, value)
        return self

    set_output, set_data_type = partialmethod(_set, "is_real"), partialmethod(_set, "data_type")
    set_dim, set_stride = partialmethod(_set, "dims"), partialmethod(_set, "strides")


class _Graph:
    def __init__(self, library):
        self.library, self.engines, self.stages = library, [], []

    def tensor(self, dim, stride, data_type):
        return _Tensor(dim, stride, data_type, is_real=True)

    def _convolution(self, roles, first, second, *, padding, stride, dilation):
        self.roles, self.axes = roles, list(zip(padding, stride, dilation, strict=True))
        self.tensors = dict(zip(roles, (first, second, _Tensor()), strict=True))
        return self.tensors[roles[2]]

    conv_fprop = partialmethod(_convolution, "xwy")
    conv_dgrad = partialmethod(_convolution, "ywx")
    conv_wgrad = partialmethod(_convolution, "xyw")

    def _reach(self, stage):
        require(self.stages == [*_STAGES][: (*_STAGES, stage).index(stage)], f"{stage} is early")
        self.stages.append(stage)

    def validate(self):
        self._reach("validate")
        require(all(x.is_real for x in self.tensors.values()), "the result is virtual")

    def build_operation_graph(self):
        self._reach("build_operation_graph")
        x, w, y = (self.tensors[role].dims for role in "xwy")
        require(all(p >= 0 and min(s, d) > 0 for p, s, d in self.axes), "a bad window")
        sizes = zip(x[2:], w[2:], self.axes, strict=True)
        spatial = [1 + (size + 2 * p - (taps - 1) * d - 1) // s for size, taps, (p, s, d) in sizes]
        self.groups, rest = divmod(x[1], w[1])
        require(
            len(x) in (4, 5) and not rest and y == [x[0], w[0], *spatial], "the shapes disagree"
        )

    def create_execution_plans(self, modes):
        self._reach("create_execution_plans")
        self.engines = self.library.engines

    def deselect_numeric_notes(self, notes):
        self.engines = [x for x in self.engines if x.notes.isdisjoint(n.name for n in notes)]

    def deselect_workspace_greater_than(self, size):
        self.engines = [x for x in self.engines if x.workspace <= size]

    def check_support(self):
        self._reach("check_support")
        if not self.engines:
            raise NotSupported("no execution plans support the graph")

    def build_plans(self):
        self._reach("build_plans")
        self.engine = self.engines[0]

    def get_workspace_size(self):
        return self.engine.workspace

    def execute(self, places, workspace, handle):
        library, tensors = self.library, self.tensors.values()
        require(all(places[x] % _ALIGNMENT == 0 for x in tensors), "a misaligned tensor")

        def run():
            *given, result = (
                library.array(places[x], x.data_type.value, x.dims, x.strides) for x in tensors
            )
            rounds = "TENSOR_CORE" in self.engine.notes and result.dtype == np.float32
            values = [*(tf32(x) if rounds else x for x in given), np.zeros_like(result)]
            made = _convolve(self, dict(zip(self.roles, values, strict=True)), self.roles)
            library.store(result, made, *given)

        with library.entered("execute"):
            library.last_used = self.engine
            library.submit(library.things[handle].stream, run, workspace, self.engine.workspace)


def _convolve(window, arrays, roles):
    """Adds to the last of `roles` the terms of each tap of the filter."""
    x, w, y, groups = *(arrays[role] for role in "xwy"), window.groups
    padded = np.pad(x, [(0, 0), (0, 0), *((p, p) for p, _, _ in window.axes)])
    spatial = "tuv"[: x.ndim - 2]
    letters = {"x": f"ngc{spatial}", "w": "gkc", "y": f"ngk{spatial}"}
    formula = "{},{}->{}".format(*map(letters.get, roles))
    for tap in product(*map(range, w.shape[2:])):
        steps = zip(tap, y.shape[2:], window.axes, strict=True)
        seen = padded[
            (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, (_, s, d) in steps))
        ]
        parts = {"x": seen, "w": w[(..., *tap)], "y": y}
        grouped = {
            role: part.reshape(len(part), groups, -1, *part.shape[2:])
            for role, part in parts.items()
            if role != "w"
        }
        grouped["w"] = parts["w"].reshape(groups, -1, w.shape[1])
        term = np.einsum(formula, grouped[roles[0]], grouped[roles[1]], optimize=True)
        parts[roles[2]] += term.reshape(parts[roles[2]].shape)
    inside = (slice(p, p + size) for (p, _, _), size in zip(window.axes, x.shape[2:], strict=True))
    return padded[(..., *inside)] if roles[2] == "x" else arrays[roles[2]]
