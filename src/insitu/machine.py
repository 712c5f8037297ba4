"""What passes and emitters know of a processor's caches, vector units and threads."""

from __future__ import annotations

from dataclasses import dataclass

from insitu.hlo import DType

KIB, MIB = 1024, 1024**2


@dataclass(frozen=True)
class Caches:
    """The bytes that a loop can count on keeping at each level."""

    first: int = 32 * KIB
    second: int = 256 * KIB
    last: int = 12 * MIB

    @staticmethod
    def within(first: int, second: int, last: int) -> Caches:
        """Of caches with these sizes. Blocks above the defaults have not been seen to gain."""
        most = Caches()
        return Caches(
            min(first, most.first), min(second // 2, most.second), min(last * 3 // 8, most.last)
        )


@dataclass(frozen=True, kw_only=True)
class Machine:
    vector_bytes: int  # 0 on a GPU, whose threads each take one element
    vector_registers: int
    threads: int = 1  # of a CPU, among which kernels are shared
    caches: Caches = Caches()
    bytes_per_cycle: int = 16  # that stream through the second cache
    task_cycles: int = 12_000  # Less work is not worth handing to another thread.

    def lanes(self, dtype: DType) -> int:
        """How many elements fill a vector. Narrow ones count as 32 bits, which they soon become."""
        return max(self.vector_bytes // max(dtype.real.bytes, 4), 1)
