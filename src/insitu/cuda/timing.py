"""The clocks that a profiled program has around its commands, which then run one at a time.

They are kernels that read the GPU's timer, since the body of a loop cannot hold an event.
"""

from __future__ import annotations

from collections.abc import Sequence

from insitu.codegen.timings import Timings, add_time
from insitu.codegen.values import POINTER, Value
from insitu.cuda import commands as c
from insitu.cuda.kernels import Kernels
from insitu.cuda.threads import KernelFunction
from insitu.hlo.shape import S64
from insitu.runtime.thunks import Thunk

_TURN = "the clock"  # a resource


class Clocks:
    """This adds them to `commands`, in place. `table` is where the GPU has the timings."""

    def __init__(self, kernels: Kernels, commands: list[Thunk]) -> None:
        self.timings = Timings(_timed(commands))
        self.table = kernels.layout.reserve(self.timings.words.nbytes)
        starts = kernels.layout.reserve(S64.bytes * len(self.timings.thunks))
        start, stop = _start_kernel(kernels), _stop_kernel(kernels)
        around = {
            command: [
                _clock(start, [starts, number]),
                command,
                _clock(stop, [starts, number, self.table]),
            ]
            for number, command in enumerate(self.timings.thunks)
        }
        for sequence in [commands, *(body for each in around for body in _bodies(each))]:
            sequence[:] = [each for command in sequence for each in around[command]]
        for command in around:
            assert isinstance(command, c.Command)
            command.resources.add(_TURN)


def _bodies(command: Thunk) -> Sequence[list[Thunk]]:
    """A call on slices is one step, though each trip has a body."""
    return () if isinstance(command, c.Sliced) else command.sequences


def _timed(commands: list[Thunk]) -> list[Thunk]:
    found = list(commands)
    for command in found:
        found += [inner for body in _bodies(command) for inner in body]
    return found


def _clock(function: str, arguments: list[c.Argument]) -> c.Launch:
    return c.Launch("clock", function, (1, 1, 1), (1, 1, 1), 0, arguments, resources={_TURN})


def _now(f: KernelFunction) -> Value:
    return f.call_for(S64, "llvm.nvvm.read.ptx.sreg.globaltimer")


def _start_kernel(kernels: Kernels) -> str:
    f = KernelFunction(kernels.unit, 1, 1)
    starts, number = f.parameter(POINTER), f.parameter(S64)
    f.store(starts.offset(number, S64), _now(f))
    return kernels.define(f)


def _stop_kernel(kernels: Kernels) -> str:
    f = KernelFunction(kernels.unit, 1, 1)
    (starts, number, table), end = map(f.parameter, (POINTER, S64, POINTER)), _now(f)
    add_time(table, number, f.load(starts.offset(number, S64), S64), end)
    return kernels.define(f)
