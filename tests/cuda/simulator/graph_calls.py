"""The driver's functions for graphs and stream capture."""

import ctypes
import threading

from cuda.bindings import driver as cu

from simulator import operations
from simulator.errors import require
from simulator.graphs import Child, Executable, Graph, Handle, Work

_BODIES_OFFSET = 16  # of phGraph_out, which the bindings do not let Python set


class GraphCalls:
    """A part of `Driver`."""

    def kernel_work(self, p):
        kernel = self.find(cu.CUfunction, p.func)
        grid, block = (p.gridDimX, p.gridDimY, p.gridDimZ), (p.blockDimX, p.blockDimY, p.blockDimZ)
        return operations.launch(
            self.processor, kernel, grid, block, p.sharedMemBytes, p.kernelParams
        )

    def copy_work(self, p, context):
        self.check_context(context)
        return operations.copy_node(self.memory, p)

    def fill_work(self, p, context):
        self.check_context(context)
        return operations.fill_node(self.memory, p)

    def child_work(self, graph):
        return Child(self.find(cu.CUgraph, graph).clone())

    def nodes(self, handles, count):
        require(count <= len(handles or ()), "there are fewer dependencies than their count")
        return [self.find(cu.CUgraphNode, handle) for handle in (handles or ())[:count]]

    def add(self, graph, dependencies, count, work):
        node = self.find(cu.CUgraph, graph).add(work, self.nodes(dependencies, count))
        return self.handle(cu.CUgraphNode, node)

    def set_work(self, executable, node, work):
        self.find(cu.CUgraphExec, executable).set_work(self.find(cu.CUgraphNode, node), work)

    # Building

    def cuGraphCreate(self, flags):
        return self.handle(cu.CUgraph, Graph())

    def cuGraphClone(self, graph):
        return self.handle(cu.CUgraph, self.find(cu.CUgraph, graph).clone())

    def cuGraphDestroy(self, handle):
        graph = self.find(cu.CUgraph, handle)
        require(graph.parent is None, "a conditional's body is destroyed")
        for inner in graph.nested():
            for thing in (inner, *inner.nodes):
                self.objects.pop(self.numbers.pop(id(thing), None), None)

    def cuGraphAddEmptyNode(self, graph, dependencies, count):
        return self.add(graph, dependencies, count, Work("empty"))

    def cuGraphAddKernelNode(self, graph, dependencies, count, p):
        return self.add(graph, dependencies, count, self.kernel_work(p))

    def cuGraphAddMemcpyNode(self, graph, dependencies, count, p, context):
        return self.add(graph, dependencies, count, self.copy_work(p, context))

    def cuGraphAddMemsetNode(self, graph, dependencies, count, p, context):
        return self.add(graph, dependencies, count, self.fill_work(p, context))

    def cuGraphAddChildGraphNode(self, graph, dependencies, count, child):
        return self.add(graph, dependencies, count, self.child_work(child))

    def cuGraphConditionalHandleCreate(self, graph, context, default, flags):
        self.check_context(context)
        graph = self.find(cu.CUgraph, graph)
        handle = Handle(default if flags & cu.CU_GRAPH_COND_ASSIGN_DEFAULT else None)
        graph.handles.append(handle)
        return cu.CUgraphConditionalHandle(handle.cell.ctypes.data)

    def cuGraphAddNode(self, graph, dependencies, edge_data, count, p):
        is_conditional = p.type == cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        require(is_conditional, "other nodes have calls of their own", "NOT_SUPPORTED")
        graph, p = self.find(cu.CUgraph, graph), p.conditional
        self.check_context(p.ctx)
        handles = {h.cell.ctypes.data: h for outer in graph.lineage() for h in outer.handles}
        require(int(p.handle) in handles, "the handle is not of this graph or of one around it")
        name = p.type.name.removeprefix("CU_GRAPH_COND_TYPE_").lower()
        node = graph.add_conditional(
            name, handles[int(p.handle)], p.size, self.nodes(dependencies, count)
        )
        bodies = [int(self.handle(cu.CUgraph, body)) for body in node.work.bodies]
        node.bodies_out = (ctypes.c_void_p * len(bodies))(*bodies)
        field = ctypes.c_void_p.from_address(p.getPtr() + _BODIES_OFFSET)
        field.value = ctypes.addressof(node.bodies_out)
        return self.handle(cu.CUgraphNode, node)

    def cuGraphGetNodes(self, graph, count=0):
        nodes = self.find(cu.CUgraph, graph).nodes
        return [self.handle(cu.CUgraphNode, node) for node in nodes[:count]], len(nodes)

    def cuGraphChildGraphNodeGetGraph(self, node):
        return self.handle(cu.CUgraph, self.find(cu.CUgraphNode, node).work.graph)

    def cuGraphNodeGetType(self, node):
        kind = self.find(cu.CUgraphNode, node).work.kind
        return getattr(cu.CUgraphNodeType, f"CU_GRAPH_NODE_TYPE_{kind.upper()}")

    # Capture

    def cuStreamBeginCapture(self, handle, mode):
        stream = self.stream(handle)
        is_default = stream is self.default_stream
        require(not is_default, "the default stream is captured", "STREAM_CAPTURE_UNSUPPORTED")
        require(not stream.capture, "the stream is being captured already", "ILLEGAL_STATE")
        stream.capture, stream.frontier = Graph(), []
        stream.mode, stream.thread, stream.is_spoilt = mode, threading.get_ident(), False

    def cuStreamEndCapture(self, handle):
        stream = self.stream(handle)
        require(stream.capture, "the stream is not being captured", "ILLEGAL_STATE")
        graph, stream.capture = stream.capture, None
        require(not stream.is_spoilt, "a call has spoilt the capture", "STREAM_CAPTURE_INVALIDATED")
        return self.handle(cu.CUgraph, graph)

    # Executable graphs

    def cuGraphInstantiate(self, graph, flags):
        return self.handle(cu.CUgraphExec, Executable(self.find(cu.CUgraph, graph)))

    def cuGraphExecDestroy(self, executable):
        self.forget(cu.CUgraphExec, executable).graph.instances -= 1

    def cuGraphLaunch(self, handle, stream):
        executable, stream = self.find(cu.CUgraphExec, handle), self.stream(stream)
        if stream.capture:
            child = Child(executable.graph.clone())
            stream.frontier = [stream.capture.add(child, stream.frontier)]
            return
        self.enqueue(stream, executable.last_launch)  # Launches of one graph never overlap.
        self.enqueue(stream, executable.launch(self.memory, self.rng, self.trace))
        executable.last_launch = stream.mark()

    def cuGraphExecKernelNodeSetParams(self, executable, node, p):
        self.set_work(executable, node, self.kernel_work(p))

    def cuGraphExecMemcpyNodeSetParams(self, executable, node, p, context):
        self.set_work(executable, node, self.copy_work(p, context))

    def cuGraphExecMemsetNodeSetParams(self, executable, node, p, context):
        self.set_work(executable, node, self.fill_work(p, context))

    def cuGraphExecChildGraphNodeSetParams(self, executable, node, child):
        self.set_work(executable, node, self.child_work(child))
