"""A machine, with what LLVM needs to know of it."""

from __future__ import annotations

from dataclasses import dataclass

from insitu.machine import Machine


@dataclass(frozen=True)
class Target(Machine):
    triple: str
    cpu: str
    features: str
    has_fma: bool = True
    math_prefix: str = ""  # of the names in its C math library

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_aarch64(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"
