"""What every library call has, and how an instruction carries one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from insitu.cuda.libraries.session import Session
from insitu.hlo import Builder, Instruction, Shape
from insitu.hlo.attributes import Attributes


class Addresses(NamedTuple):
    operands: Sequence[int]
    results: Sequence[int]
    workspace: int


Enqueue = Callable[[Addresses], None]


@dataclass(frozen=True)
class LibraryCall:
    """All that is known of a call before there is a GPU. Equal calls share a plan."""

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def workspace_bytes(self) -> int:
        """What the arena sets aside. Never 0, so that concurrent calls differ in its address."""
        raise NotImplementedError

    @property
    def traceable(self) -> bool:
        """Whether a graph can hold the call. One that waits for the GPU, or allocates, cannot."""
        return True

    @property
    def is_collective(self) -> bool:
        """Whether all ranks must capture it together, so that it is captured only once."""
        return False

    def plan(self, session: Session) -> Enqueue:
        """Do what cannot be captured. The result puts the call on the session's stream."""
        raise NotImplementedError

    def __str__(self) -> str:
        return f'"{self!r}"'


def library_call(inst: Instruction) -> LibraryCall | None:
    call = inst.attrs.get("library_call")
    return call if isinstance(call, LibraryCall) else None


def add_call(
    b: Builder,
    call: LibraryCall,
    operands: Sequence[Instruction],
    shape: Shape,
    overwrites: int | None = None,
) -> Instruction:
    """`overwrites` is the operand whose memory the first result takes."""
    attrs = Attributes(custom_call_target=call.name, library_call=call)
    if overwrites is not None:
        attrs["output_to_operand_aliasing"] = ((shape.leaves()[0][0], (overwrites, ())),)
    return b.op("custom-call", *operands, shape=shape, **attrs)
