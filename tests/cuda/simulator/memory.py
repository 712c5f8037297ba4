"""Device memory. Its addresses are the host's, but only what lies in an allocation is valid."""

from bisect import bisect_right, insort

import numpy as np

from simulator.errors import DeviceFault, require

ALIGNMENT = 256


def aligned_bytes(size):
    """Memory in which every float is a NaN, so that reading it before writing it shows."""
    padded = np.full(size + ALIGNMENT, 0xFF, np.uint8)
    start = -padded.ctypes.data % ALIGNMENT
    return padded[start:][:size]


class Memory:
    def __init__(self, capacity):
        self.capacity, self.used = capacity, 0
        self.blocks, self._starts, self._table = {}, [], None
        self._freed = []  # kept, so that no test depends on whether an address comes back

    def allocate(self, size):
        require(size > 0, "an allocation of 0 bytes")
        require(self.used + size <= self.capacity, f"{size} bytes do not fit", "OUT_OF_MEMORY")
        return self.add(aligned_bytes(size))

    def add(self, block):
        address = block.ctypes.data
        self.blocks[address], self._table = block, None
        self.used += block.size
        insort(self._starts, address)
        return address

    def free(self, address):
        require(address in self.blocks, f"{address:#x} is not an allocation")
        self._freed.append(self.blocks.pop(address))
        self.used -= self._freed[-1].size
        self._starts.remove(address)
        self._table = None

    def start_of(self, address, size=1):
        """The allocation that holds these bytes, if there is one."""
        start = self._starts[bisect_right(self._starts, address) - 1] if self._starts else None
        return (
            start if start and start <= address <= start + self.blocks[start].size - size else None
        )

    def check(self, address, size):
        require(self.start_of(address, size), f"no allocation holds {size} bytes at {address:#x}")

    def view(self, address, size):
        if not (start := self.start_of(address, size)):
            raise DeviceFault(f"out of bounds: {size} bytes at {self.describe(address)}")
        return self.blocks[start][address - start :][:size]

    def describe(self, address):
        if not self._starts:
            return hex(address)
        start = min(self._starts, key=lambda s: max(s - address, address - s - self.blocks[s].size))
        return (
            f"{address:#x}, offset {address - start} of an allocation of {self.blocks[start].size}"
        )

    def table(self):
        """The start and the end of each allocation, in order."""
        if self._table is None:
            spans = [(start, start + self.blocks[start].size) for start in self._starts]
            self._table = np.array([(0, 0), *spans], np.int64)
        return self._table
