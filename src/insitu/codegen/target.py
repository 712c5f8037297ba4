"""What the emitters need to know about a processor."""

from __future__ import annotations

from dataclasses import dataclass

from insitu.hlo import DType


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int  # 0 on a GPU, whose threads each take one element
    vector_registers: int
    has_fma: bool = True
    math_prefix: str = ""  # of the names in its C math library
    threads: int = 1  # of a CPU, among which kernels are shared

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_aarch64(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    def lanes(self, dtype: DType) -> int:
        """How many elements fill a vector. Narrow ones count as 32 bits, which they soon become."""
        return max(self.vector_bytes // max(dtype.real.bytes, 4), 1)
