"""A recording as text: its graph, a command to a line, and then its PTX."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from insitu.cuda import commands as c
from insitu.cuda.recorder import Recording
from insitu.runtime.graph import execution_graph
from insitu.runtime.thunks import Thunk

_KINDS: dict[type[Thunk], str] = {
    c.Memcpy: "memcpy node",
    c.Memset: "memset node",
    c.ComputationId: "memset node",
    c.Traced: "child graph",
    c.Callback: "on the host",
    c.While: "WHILE node",
    c.Switch: "SWITCH node",
    c.HostWhile: "loop on the host",
    c.HostSwitch: "branch on the host",
}


def describe(recording: Recording) -> str:
    is_split = any(map(c.needs_host, recording.commands))
    title = "CUDA graphs, with the host between them:" if is_split else "One CUDA graph:"
    return "\n".join([title, *_lines(recording.commands, "  "), "", recording.ptx])


def _lines(commands: Sequence[Thunk], indent: str) -> Iterator[str]:
    for number, earlier in enumerate(execution_graph(commands)):
        command = commands[number]
        assert isinstance(command, c.Command)
        after = f", after {', '.join(map(str, earlier))}" if earlier else ""
        yield f"{indent}{number}. {command.name}: {_kind(command)}{after}"
        for n, body in enumerate(() if isinstance(command, c.Sliced) else command.sequences):
            yield from [f"{indent}  body {n}:"] * (len(command.sequences) > 1)
            yield from _lines(body, indent + "    ")


def _kind(command: Thunk) -> str:
    if isinstance(command, c.Launch):
        size = f"{math.prod(command.grid)} x {math.prod(command.block)} threads"
        shared = f", {command.shared_bytes:,} bytes shared" if command.shared_bytes else ""
        return f"kernel {command.function}, {size}{shared}"
    if isinstance(command, c.Repeat):
        return f"unrolled {command.trips} times"
    if isinstance(command, c.Sliced):
        return f"{_kind(command.bodies[0][0])}, on other slices in each trip"
    if isinstance(command, c.Traced) and not command.call.traceable:
        return "called between graphs"
    return _KINDS[type(command)]
