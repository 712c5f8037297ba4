"""A simulated library stands in for one of NVIDIA's bindings, whose types and enums it shares."""

import ctypes
import importlib
import operator
import re
from contextlib import contextmanager
from functools import cache, partial
from itertools import count

import ml_dtypes
import numpy as np

from simulator.errors import DeviceFault, Refusal, require
from simulator.graphs import Work

DATA_TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
_NUMBERS = count(0x7F00_0000_0000, 64)  # too wide for an int, as real addresses are


def exported(*names):
    """The functions that a method stands for."""

    def mark(method):
        method.exports = [*getattr(method, "exports", ()), *names]
        return method

    return mark


def _check_arguments(function, arguments):
    """Against the C types in the first line of the real function's docstring."""
    parameters = re.findall(r"[^, ][^,]*", re.search(r"\((.*?)\)", function.__doc__)[1])
    for parameter, argument in zip(parameters, arguments, strict=True):
        if kind := parameter.rpartition(" ")[0]:
            limit = 2**31 if kind == "int" else 2**63
            assert -limit <= operator.index(argument) < limit, f"{parameter} is given {argument}"


def read(address, dtype, length=None):
    """Host memory."""
    size = np.dtype(dtype).itemsize * (length or 1)
    values = np.frombuffer(ctypes.string_at(address, size), dtype)
    return values.tolist() if length else values[0].item()


def write(address, dtype, values):
    data = np.array(values, dtype).tobytes()
    ctypes.memmove(address, data, len(data))


class Thing:
    """A handle or a descriptor."""

    stream = 0

    def __init__(self, **fields):
        vars(self).update(fields)


class Library:
    BINDINGS = ""  # the module

    def __init__(self, driver):
        self.driver, self.things = driver, {}

    @classmethod
    @cache
    def exports(cls):
        methods = (getattr(cls, name) for name in dir(cls))
        marked = [method for method in methods if isinstance(getattr(method, "exports", 0), list)]
        return {name: method for method in marked for name in method.exports}

    def __getattr__(self, name):
        real = getattr(importlib.import_module(self.BINDINGS), name)
        if name in self.exports():
            return partial(self._call, name, real)
        assert isinstance(real, type) or name.endswith("_dtype"), f"{name} is not simulated"
        return real

    def _call(self, name, real, *arguments):
        _check_arguments(real, arguments)
        with self.entered(name):
            return self.exports()[name](self, *arguments)

    @contextmanager
    def entered(self, name):
        with self.driver.exclusive(name):
            try:
                self.driver.admit(name)
                self.name = name
                yield
            except Refusal as refusal:
                self.driver.refusals.append(f"{name}: {refusal}")
                raise

    def make(self, **fields):
        number = next(_NUMBERS)
        self.things[number] = Thing(**fields)
        return number

    def forget(self, thing):
        del self.things[thing]

    def submit(self, stream, run, workspace=None, size=0):
        """Queue a kernel. It spoils its workspace, as a real one may."""
        name = self.name

        def work():
            if size:
                self.driver.memory.view(workspace, size)[:] = 0xFF
            with np.errstate(all="ignore"):
                run()

        self.driver.submit(stream, Work("kernel", name, work))

    def forbid_capture(self, stream):
        require(not self.driver.stream(stream).capture, f"{self.name} waits for the GPU")

    def array(self, address, dtype, dims, strides=None):
        """Device memory. Strides are in elements, and row-major by default."""
        size = np.dtype(dtype).itemsize
        strides = strides or [int(np.prod(dims[n + 1 :])) for n in range(len(dims))]
        if address % size:
            raise DeviceFault(f"misaligned array at {address:#x}")
        extent = 1 + sum((dim - 1) * stride for dim, stride in zip(dims, strides, strict=True))
        memory = self.driver.memory.view(address, extent * size).view(dtype)
        return np.ndarray(dims, dtype, memory.view(np.uint8), 0, [s * size for s in strides])

    def matrices(self, address, dtype, rows, columns, leading, stride=0, batch=1):
        """Column-major, as [batch, rows, columns]."""
        if leading < rows:
            raise DeviceFault(f"a leading dimension of {leading} for {rows} rows")
        return self.array(address, dtype, (batch, rows, columns), (stride, 1, leading))

    def store(self, target, values, *sources):
        if any(np.may_share_memory(target, source) for source in sources):
            raise DeviceFault("a library's result overlaps its operand")
        target[...] = values
