"""Runs a program under conditions that turn a latent fault into a wrong result."""

import ctypes
import mmap
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from insitu.cpu.support import LINE, load_support
from insitu.cpu.support.arenas import SPARE
from insitu.memory.buffers import Buffer, Space
from insitu.runtime.graph import execution_graph
from insitu.runtime.thunks import FillThunk, walk


class HostileBackend:
    """Wraps a back end, to poison its memory and perhaps shuffle its thunks."""

    def __init__(self, backend, rng):
        self.backend, self.rng = backend, rng

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def record(self, program):
        if self.rng.random() < 0.5:
            nested = [inner for thunk in walk(program.thunks) for inner in thunk.sequences]
            for thunks in [*nested, program.thunks]:
                thunks[:] = random_order(thunks, self.rng)
        poison = _poison(program, np.array(self.rng.choice([0xFF, 0x7D]), np.uint8))
        return self.backend.record(replace(program, thunks=poison + program.thunks))


def random_order(thunks, rng):
    """The thunks in an order that their execution graph allows."""
    waiting = dict(enumerate(map(set, execution_graph(thunks))))
    order = []
    while waiting:
        ready = [n for n, earlier in waiting.items() if earlier.isdisjoint(waiting)]
        chosen = ready[-1] if rng.random() < 0.5 else rng.choice(ready)
        order.append(thunks[chosen])
        del waiting[chosen]
    return order


def _poison(program, byte):
    donated = {b.number for b in program.assignment.arguments if b.space is Space.RESULT}
    targets = [Buffer(program.arena.size, "arena")]
    targets += [b for b in program.assignment.results if b.number not in donated]
    root = program.module.entry.root
    return [FillThunk(root, byte, replace(b, pool=None)) for b in targets if b.size]


def fenced(array, at_start=False):
    """A copy that ends, or starts, beside an unreadable page, so that going past it crashes."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for fence in (0, page + size):
        address = ctypes.c_void_p(memory.ctypes.data + fence)
        ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0)
    start = page if at_start else page + size - array.nbytes
    copy = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    return copy


@contextmanager
def fenced_arena(size, at_start=False):
    """Gives the next call on the CPU its arena, unless that is small enough for the stack."""
    block = fenced(np.zeros((LINE + size) // 8, np.int64), at_start)
    block[0] = size
    spare = ctypes.c_void_p.from_address(load_support().address(SPARE.name))
    kept, spare.value = spare.value, block.ctypes.data
    try:
        yield
    finally:
        spare.value = kept


def call_fenced(executable, arguments, at_start):
    """Its results and its arena are fenced too."""
    commands, new_result = executable.commands, executable.commands._output
    with (
        mock.patch.object(commands, "_output", lambda *xs: fenced(new_result(*xs), at_start)),
        fenced_arena(executable.program.arena.size, at_start),
    ):
        return executable(*(fenced(argument, at_start) for argument in arguments))
