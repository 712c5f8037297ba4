"""What differs between the operating systems on which generated code can use threads."""

from __future__ import annotations

from dataclasses import dataclass

import llvmlite.binding as llvm

from insitu.codegen.target import Target
from insitu.errors import Error


@dataclass(frozen=True)
class Platform:
    monotonic_clock: int  # CLOCK_MONOTONIC
    room_section: str  # a name for a writable section, in the form that its object files allow


_LINUX, _MACOS = Platform(1, ".data.room"), Platform(6, "__DATA,__room")
_BY_NAME_IN_LLVM = {"linux": _LINUX, "darwin": _MACOS, "macosx": _MACOS}


def platform_of(target: Target) -> Platform:
    if platform := _BY_NAME_IN_LLVM.get(llvm.get_triple_parts(target.triple).OS):
        return platform
    raise Error(f"insitu's threads run only on Linux and macOS, and {target.triple} is neither")
