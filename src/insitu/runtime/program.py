"""A planned program, and what a back end must offer to run it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from insitu.callouts import Host
from insitu.hlo import Instruction, Module
from insitu.memory.assignment import Assignment
from insitu.memory.ordering import Causes
from insitu.passes import Pass
from insitu.passes.collectives import Network
from insitu.passes.fuse import FusionLimits
from insitu.runtime.arena import Arena
from insitu.runtime.thunks import Thunk


@dataclass(frozen=True)
class Program:
    module: Module  # in normal form, fused and scheduled
    assignment: Assignment
    causes: Causes
    thunks: list[Thunk]
    arena: Arena


class CommandBuffer(Protocol):
    """A program's thunks, recorded for a device."""

    stack_bytes: int  # scratch memory outside the arena
    host: Host

    def adopt(self, array: Any) -> Any:
        """An argument in the form that `__call__` takes, if it is another library's array."""

    def __call__(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """Run on arrays whose shapes and types have been checked."""


class Backend(Protocol):
    fusion_limits: FusionLimits
    spare_bytes: int  # of scratch memory that it would give for thunks to run side by side
    threads: int  # that can each take a tile of a loop
    network: Network
    timed: bool  # whether its programs have clocks for the profiler

    @property
    def cache_key(self) -> str | None:
        """All that the code depends on, other than the program. None if it cannot be stored."""

    @property
    def passes(self) -> list[Pass]:
        """They rewrite a simplified module into the forms that this target runs best."""

    def scratch_size(self, inst: Instruction, threads: int) -> int:
        """The bytes of scratch memory that the instruction's thunk needs, on so many threads."""

    def can_share_buffer(self, inst: Instruction, operand: int, result: int) -> bool:
        """Whether the instruction's thunk may write a result over an operand that dies in it."""

    def record(self, program: Program) -> CommandBuffer: ...
