"""A simulated library is reached as a real one is: through C function pointers."""

import ctypes
import traceback
from functools import cache
from itertools import count

import ml_dtypes
import numpy as np

from insitu.cuda.libraries.peers import UniqueId
from simulator.errors import DeviceFault, require
from simulator.graphs import Work

DATA_TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
_C_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int, "l": ctypes.c_int64, "s": UniqueId}
_NUMBERS = count(0x7F00_0000_0000, 64)  # too wide for an int, as real addresses are


def c_function(name, signature):
    """Exports a method. The signature has a letter for each pointer, int, long and NCCL id."""

    def mark(method):
        method.exports = [*getattr(method, "exports", ()), (name, signature.replace(" ", ""))]
        return method

    return mark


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
    INVALID = 7  # the status of a refusal

    def __init__(self, driver):
        self.driver, self.things, self._functions = driver, {}, {}

    @classmethod
    @cache
    def exports(cls):
        methods = (getattr(cls, name) for name in dir(cls))
        marked = [method for method in methods if isinstance(getattr(method, "exports", 0), list)]
        return {
            name: (method, signature) for method in marked for name, signature in method.exports
        }

    def __getattr__(self, name):
        if name not in self._functions:
            callback = self._callback(name, *self.exports()[name])
            # Like a function of a CDLL, this one knows nothing of its arguments.
            bare = ctypes.cast(callback, ctypes.CFUNCTYPE(ctypes.c_int))
            bare.argtypes = None
            self._functions[name] = bare, callback
        return self._functions[name][0]

    def _callback(self, name, method, signature):
        def call(*arguments):
            with self.driver.exclusive(name):
                try:
                    self.driver.admit(name)
                    self.name = name
                    method(self, *arguments)
                except Exception:  # It cannot cross the C call.
                    self.driver.refusals.append(f"{name}: {traceback.format_exc()}")
                    traceback.print_exc()
                    return self.INVALID
            return 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *map(_C_TYPES.get, signature))(call)

    def create(self, out, **fields):
        number = next(_NUMBERS)
        self.things[number] = Thing(**fields)
        write(out, np.int64, number)

    def destroy(self, thing):
        del self.things[thing]

    def set_stream(self, handle, stream):
        self.things[handle].stream = stream or 0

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
