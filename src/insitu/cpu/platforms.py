"""What differs between the operating systems that insitu runs on."""

from __future__ import annotations

from dataclasses import dataclass

import llvmlite.binding as llvm

from insitu.codegen.target import Target
from insitu.errors import Error


@dataclass(frozen=True)
class Platform:
    monotonic_clock: int  # CLOCK_MONOTONIC
    room_section: str  # a name for a writable section, in the form that its object files allow
    code_model: str  # LLVM's loader adds stubs for far calls to ELF, but not to Mach-O
    enables_avx512_on_use: bool  # so that XCR0 does not show it beforehand


_LINUX = Platform(1, ".data.room", "small", False)
_MACOS = Platform(6, "__DATA,__room", "large", True)
_BY_NAME_IN_LLVM = {"linux": _LINUX, "darwin": _MACOS, "macosx": _MACOS}


def find_platform(target: Target) -> Platform | None:
    return _BY_NAME_IN_LLVM.get(llvm.get_triple_parts(target.triple).OS)


def platform_of(target: Target) -> Platform:
    if platform := find_platform(target):
        return platform
    raise Error(f"insitu has threads only on Linux and macOS, and {target.triple} is neither")
