"""Runs commands: as one graph if a graph can hold them, and otherwise with the host in between."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from insitu.callouts import Host
from insitu.cuda import commands as c
from insitu.cuda.device import download
from insitu.cuda.graphs import Graph
from insitu.cuda.layout import Place
from insitu.cuda.nodes import Allocations, Code, address_of, library_addresses
from insitu.hlo.shape import Array
from insitu.runtime.thunks import Thunk

Runner = Callable[[Allocations, int], None]  # also takes a stream


def runner_for(code: Code, commands: Sequence[Thunk], host: Host) -> Runner:
    parts: list[Runner] = []
    for on_host, group in groupby(commands, c.needs_host):
        run = list(group)
        parts += [_on_host(code, x, host) for x in run] if on_host else [Graph(code, run)]

    def run_all(allocations: Allocations, stream: int) -> None:
        for part in parts:
            part(allocations, stream)

    return parts[0] if len(parts) == 1 else run_all


def _on_host(code: Code, command: Thunk, host: Host) -> Runner:
    if isinstance(command, c.Callback):
        call, places = command.bind(host, code.device), command.places
        return lambda at, stream: call([address_of(place, at) for place in places], stream)
    bodies = [runner_for(code, body, host) for body in command.sequences]

    def run(allocations: Allocations, stream: int) -> None:
        def read(place: Place, dtype: type) -> int:
            cell: Array = np.empty((), dtype)
            return int(download(code.device, cell, address_of(place, allocations), stream))

        match command:
            case c.Traced(call=call):
                code.tracer.run(call, library_addresses(command, allocations), stream)
            case c.Repeat(trips=trips):
                for _ in range(trips):
                    bodies[0](allocations, stream)
            case c.HostWhile(predicate=predicate):
                condition, step = bodies
                condition(allocations, stream)
                while read(predicate, np.uint8):
                    step(allocations, stream)
                    condition(allocations, stream)
            case c.HostSwitch(selector=selector, is_predicate=True):
                bodies[not read(selector, np.uint8)](allocations, stream)
            case c.HostSwitch(selector=selector):
                bodies[min(read(selector, np.uint32), len(bodies) - 1)](allocations, stream)

    return run
