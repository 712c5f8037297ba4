"""Graphs, the rules for building and updating them, and their execution."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from simulator.errors import DeviceFault, require

_UNSET = 0xA5A5A5A5
_KINDS_IN_A_BODY = {"kernel", "empty", "graph", "memset", "memcpy", "conditional"}


@dataclass(frozen=True)
class Work:
    """What a node does, unless it holds other graphs."""

    kind: str
    name: str = ""
    run: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Child:
    graph: "Graph"
    kind = "graph"
    name = ""


@dataclass(eq=False)
class Handle:
    """A conditional's value. Kernels can reach it only while its graph runs."""

    default: int | None
    cell: np.ndarray = field(default_factory=lambda: np.zeros(4, np.uint8))
    is_taken: bool = False

    @property
    def value(self):
        return ctypes.c_uint32.from_buffer(self.cell)


@dataclass(frozen=True)
class Conditional:
    name: str  # if, while or switch
    handle: Handle
    bodies: list["Graph"]
    kind = "conditional"


@dataclass(eq=False)
class Node:
    graph: "Graph"
    work: Work | Child | Conditional
    dependencies: list["Node"]
    bodies_out: object = None  # the array of a conditional's bodies, which the driver owns


@dataclass(eq=False)
class Graph:
    parent: "Graph | None" = None  # the graph of the conditional node whose body this is
    nodes: list[Node] = field(default_factory=list)
    handles: list[Handle] = field(default_factory=list)
    instances: int = 0

    def add(self, work, dependencies):
        require(len(set(dependencies)) == len(dependencies), "a dependency is named twice")
        require(all(node.graph is self for node in dependencies), "an edge from another graph")
        self.nodes.append(Node(self, work, list(dependencies)))
        return self.nodes[-1]

    def add_conditional(self, name, handle, size, dependencies):
        require(
            size >= 1 and size <= {"while": 1, "if": 2}.get(name, size), f"{name} of size {size}"
        )
        require(not handle.is_taken, "the handle belongs to another node")
        node = self.add(Conditional(name, handle, [Graph(self) for _ in range(size)]), dependencies)
        handle.is_taken = True
        return node

    def lineage(self):
        return [self, *self.parent.lineage()] if self.parent else [self]

    def nested(self):
        """This graph, and the bodies of its conditional nodes at any depth."""
        yield self
        for node in self.nodes:
            for body in getattr(node.work, "bodies", ()):
                yield from body.nested()

    @property
    def has_conditionals(self):
        return any(node.work.kind == "conditional" for node in self.nodes)

    def clone(self):
        require(not self.has_conditionals, "a graph with conditionals is copied", "NOT_SUPPORTED")
        copy, twins = Graph(), {}
        for node in self.nodes:
            twins[node] = copy.add(node.work, [twins[other] for other in node.dependencies])
        return copy

    def kinds(self):
        """Of its nodes, and of those in its children."""
        children = (node.work.graph for node in self.nodes if node.work.kind == "graph")
        return {node.work.kind for node in self.nodes}.union(*map(Graph.kinds, children))

    def topology(self):
        number = {node: n for n, node in enumerate(self.nodes)}
        return [(_form(n.work), [number[other] for other in n.dependencies]) for n in self.nodes]


def _form(work):
    """What an update may not change."""
    if work.kind == "conditional":
        return work.name, [body.topology() for body in work.bodies]
    return work.graph.topology() if work.kind == "graph" else work.kind


class Executable:
    """An instantiated graph. Later changes to the graph do not reach it."""

    def __init__(self, graph):
        require(graph.parent is None, "a conditional's body is instantiated")
        is_second = graph.has_conditionals and graph.instances
        require(not is_second, "a graph with conditionals is instantiated twice", "NOT_SUPPORTED")
        for body in list(graph.nested())[1:]:
            require(body.kinds() <= _KINDS_IN_A_BODY, f"a conditional's body holds {body.kinds()}")
        self.graph, self.last_launch = graph, lambda: None
        self.handles = [handle for inner in graph.nested() for handle in inner.handles]
        require(all(handle.is_taken for handle in self.handles), "a handle has no node")
        self.nodes = {inner: list(inner.nodes) for inner in graph.nested()}
        self.work = {node: node.work for nodes in self.nodes.values() for node in nodes}
        graph.instances += 1

    def set_work(self, node, work):
        require(node in self.work, "the node is not in this executable graph")
        require(
            _form(self.work[node]) == _form(work), "an update changes a node's kind or topology"
        )
        self.work[node] = work

    def launch(self, memory, rng, trace):
        """The work of one launch, which later updates do not change."""
        run = _Run(self.nodes, dict(self.work), rng, trace)

        def execute():
            for handle in self.handles:
                handle.value.value = _UNSET if handle.default is None else handle.default
            addresses = [memory.add(handle.cell) for handle in self.handles]
            try:
                run.graph(self.graph)
            finally:
                for address in addresses:
                    memory.free(address)

        return execute


class _Run:
    def __init__(self, nodes, work, rng, trace):
        self.nodes, self.work, self.rng, self.trace = nodes, work, rng, trace

    def graph(self, graph):
        for node in self.order(self.nodes.get(graph, graph.nodes)):
            work = self.work.get(node, node.work)
            if work.kind == "graph":
                self.graph(work.graph)
            elif work.kind == "conditional":
                self.conditional(work)
            else:
                self.trace.append(work)
                work.run()

    def order(self, nodes):
        """Random nodes run as early as their edges allow, which a fair shuffle rarely achieves."""
        done, stack = {}, self.rng.sample(nodes, len(nodes))
        while stack:
            pending = [other for other in stack[-1].dependencies if other not in done]
            if pending:
                stack.append(self.rng.choice(pending))
            else:
                done[stack.pop()] = None
        return done

    def conditional(self, work):
        def value():
            if work.handle.value.value == _UNSET:
                raise DeviceFault(f"no kernel has set the handle of a conditional ({work.name})")
            return work.handle.value.value

        if work.name == "while":
            while value():
                self.graph(work.bodies[0])
        elif (chosen := value() if work.name == "switch" else not value()) < len(work.bodies):
            self.graph(work.bodies[chosen])
