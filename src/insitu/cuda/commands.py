"""The commands of a CUDA command buffer. Each is a thunk that becomes nodes of a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from insitu.callouts import Host
from insitu.cuda.device import Device
from insitu.cuda.layout import Place, Places
from insitu.cuda.libraries import LibraryCall
from insitu.hlo.shape import Dims
from insitu.runtime.summaries import Named
from insitu.runtime.thunks import BufferUse, Thunk, walk


@dataclass(eq=False)
class Handle:
    """The value that steers a conditional node. A kernel sets it."""

    name: str


Argument = Place | Handle | int  # of a kernel


@dataclass(eq=False)
class Command(Named):
    uses: list[BufferUse] = field(default_factory=list, kw_only=True)
    resources: set[str] = field(default_factory=set, kw_only=True)

    def own_uses(self) -> list[BufferUse]:
        return self.uses

    def resource_uses(self) -> set[str]:
        return self.resources | super().resource_uses()

    def is_for_host(self) -> bool:
        return False


@dataclass(eq=False)
class Launch(Command):
    function: str
    grid: Dims
    block: Dims
    shared_bytes: int
    arguments: list[Argument]
    image: bytes | None = None  # a user's PTX or cubin, if the kernel is not insitu's own


@dataclass(eq=False)
class Memcpy(Command):
    target: Place
    start: Place  # of what it copies
    size: int


@dataclass(eq=False)
class Memset(Command):
    target: Place
    pattern: int
    width: int  # of the pattern: 1, 2 or 4 bytes
    count: int


@dataclass(eq=False)
class ComputationId(Command):
    """Stores this process's rank, which is known when the graph is recorded."""

    target: Place


@dataclass(eq=False)
class Traced(Command):
    """A library's work, captured from a stream into a child graph."""

    call: LibraryCall
    places: Places

    def is_for_host(self) -> bool:
        return not self.call.traceable


@dataclass(eq=False)
class Callback(Command):
    """Work for the host. Once bound, it takes the addresses of `places` and a stream."""

    places: list[Place]
    bind: Callable[[Host, Device], Callable[[Sequence[int], int], None]]

    def is_for_host(self) -> bool:
        return True


@dataclass(eq=False)
class Nested(Command):
    bodies: list[list[Thunk]]

    @property
    def sequences(self) -> Sequence[list[Thunk]]:
        return self.bodies


@dataclass(eq=False)
class Repeat(Nested):
    """A loop whose one body is recorded once for each trip."""

    trips: int


@dataclass(eq=False)
class Sliced(Nested):
    """A call or a copy on slices that move with a `Repeat`'s counter. Each trip has a body."""


@dataclass(eq=False)
class While(Nested):
    """The commands before it have set the handle, and its one body ends by setting it again."""

    handle: Handle


@dataclass(eq=False)
class Switch(Nested):
    """The commands before it have set the handle to the number of a body."""

    handle: Handle


@dataclass(eq=False)
class HostWhile(Nested):
    """A loop around something that no graph can hold. Its bodies are a condition and a step."""

    predicate: Place

    def is_for_host(self) -> bool:
        return True


@dataclass(eq=False)
class HostSwitch(Nested):
    selector: Place
    is_predicate: bool

    def is_for_host(self) -> bool:
        return True


def calls_in_bodies(commands: Sequence[Thunk]) -> set[Traced]:
    """Those in the body of a conditional node."""
    conditionals = [each for each in walk(commands) if isinstance(each, While | Switch)]
    return {each for each in walk(conditionals) if isinstance(each, Traced)}


def needs_host(command: Thunk) -> bool:
    """Whether it has to run between graphs."""
    return any(isinstance(each, Command) and each.is_for_host() for each in walk([command]))
