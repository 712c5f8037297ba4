"""Records commands as a CUDA graph once, and afterwards patches the nodes whose memory moved."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from insitu.cuda import commands as c
from insitu.cuda.nodes import Allocations, Code, Node, node_for
from insitu.errors import Error
from insitu.runtime.graph import execution_graph
from insitu.runtime.thunks import Thunk

MAX_INSTANCES = 4


class Graph:
    """Commands that the GPU runs without the host. It is recorded at its first launch.

    A caller's allocator often takes turns among a few addresses. So a set of addresses that comes
    back gets an instance of its own, which then needs no more patches.
    """

    def __init__(self, code: Code, commands: Sequence[Thunk]) -> None:
        self._code, self._commands = code, commands
        self.instances: dict[Allocations, Instance] = {}  # the latest last
        self._left: deque[Allocations] = deque(maxlen=MAX_INSTANCES)

    def __call__(self, allocations: Allocations, stream: int) -> None:
        instance = self.instances.pop(allocations, None) or self._instance_for(allocations)
        self.instances[allocations] = instance
        self._code.device.call("cuGraphLaunch", instance.executable, stream)

    def _instance_for(self, allocations: Allocations) -> Instance:
        gets_its_own = allocations in self._left and len(self.instances) < MAX_INSTANCES
        if self.instances and not gets_its_own:
            self._left.append(next(iter(self.instances)))
            if (oldest := self.instances.pop(self._left[-1])).follow(allocations):
                return oldest
        return Instance(self._code, self._commands, allocations)


class _Site(NamedTuple):
    """Where nodes are being added."""

    graph: Any
    handles: dict[c.Handle, Any]
    trip: int = 0  # of the nearest unrolled loop


class Instance:
    def __init__(self, code: Code, commands: Sequence[Thunk], allocations: Allocations) -> None:
        self._code, self._device, self._allocations = code, code.device, allocations
        self._nodes_using: dict[int, list[Node]] = defaultdict(list)
        self._edges: dict[int, list[list[int]]] = {}  # by a sequence's id, as each trip asks again
        graph = self._device.call("cuGraphCreate", 0)
        self._device.release_with(self, "cuGraphDestroy", graph)
        self._add_sequence(_Site(graph, {}), commands, [])
        self.executable = self._device.call("cuGraphInstantiate", graph, 0)
        self._device.release_with(self, "cuGraphExecDestroy", self.executable)

    def follow(self, allocations: Allocations) -> bool:
        """Patch the nodes whose allocations have moved. If that fails, the instance is spoilt.

        The driver refuses a copy to another kind of memory, and a library's choice of more kernels.
        """
        moved = (n for n in self._nodes_using if allocations[n] != self._allocations[n])
        nodes = dict.fromkeys(node for n in moved for node in self._nodes_using[n])
        if not all(each.is_patchable for each in nodes):
            return False
        for each in nodes:
            update = f"cuGraphExec{each.kind}NodeSetParams"
            parameters = each.parameters(allocations)
            try:
                self._device.call(update, self.executable, each.node, *parameters)
            except Error:
                return False
        self._allocations = allocations
        return True

    def _add_sequence(self, site: _Site, commands: Sequence[Thunk], after: list[Any]) -> list[Any]:
        """Returns the nodes that whatever follows must wait for."""
        device, site = self._device, site._replace(handles=dict(site.handles))
        for command in commands:
            if isinstance(command, c.While | c.Switch):
                create = "cuGraphConditionalHandleCreate"
                site.handles[command.handle] = device.call(create, site.graph, device.context, 0, 0)
        if id(commands) not in self._edges:
            self._edges[id(commands)] = execution_graph(commands)
        edges, ends = self._edges[id(commands)], list[list[Any]]()
        for command, earlier in zip(commands, edges, strict=True):
            needed = [node for n in earlier for node in ends[n]] if earlier else after
            ends.append(self._add(site, command, needed))
        followed = {n for earlier in edges for n in earlier}
        last = [node for n, nodes in enumerate(ends) if n not in followed for node in nodes]
        return last or [device.call("cuGraphAddEmptyNode", site.graph, after, len(after))]

    def _add(self, site: _Site, command: Thunk, after: list[Any]) -> list[Any]:
        match command:
            case c.Repeat(bodies=[body], trips=trips):
                for trip in range(trips):
                    after = self._add_sequence(site._replace(trip=trip), body, after)
                return after
            case c.Sliced(bodies=bodies):
                return self._add_sequence(site, bodies[site.trip], after)
            case c.While() | c.Switch():
                return [self._add_conditional(site, command, after)]
        each = node_for(self._code, command, site.handles)
        add, parameters = f"cuGraphAdd{each.kind}Node", each.parameters(self._allocations)
        each.node = self._device.call(add, site.graph, after, len(after), *parameters)
        for allocation in {place.allocation for place in each.places}:
            self._nodes_using[allocation].append(each)
        return [each.node]

    def _add_conditional(self, site: _Site, command: c.While | c.Switch, after: list[Any]) -> Any:
        device, kind = self._device, "WHILE" if isinstance(command, c.While) else "SWITCH"
        p, kinds = device.driver.CUgraphNodeParams(), device.driver.CUgraphConditionalNodeType
        p.type = device.driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        p.conditional.type = getattr(kinds, f"CU_GRAPH_COND_TYPE_{kind}")
        p.conditional.handle, p.conditional.ctx = site.handles[command.handle], device.context
        p.conditional.size = len(command.bodies)
        node = device.call("cuGraphAddNode", site.graph, after, None, len(after), p)
        for number, body in enumerate(command.bodies):
            self._add_sequence(_Site(p.conditional.phGraph_out[number], site.handles), body, [])
        return node
