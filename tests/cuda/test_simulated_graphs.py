"""The simulator runs graphs as a driver does, and refuses what a driver refuses."""

import threading

import numpy as np
import pytest
from cuda.bindings import driver as cu
from raw_driver import RawDriver
from simulator import DeviceFault, Driver

APPEND_DIGIT = """
  ld.global.b32 %r0, [%x]; cvt.u32.u64 %r1, %y; mad.lo.s32 %r0, %r0, 10, %r1;
  st.global.b32 [%x], %r0;
"""
SET_HANDLE = """
  {.param .b64 handle; .param .b32 value; st.param.b64 [handle], %y; st.param.b32 [value], %r0;
   call.uni cudaGraphSetConditional, (handle, value);}
"""
COUNT_DOWN = f"ld.global.b32 %r0, [%x]; sub.s32 %r1, %r0, 1; st.global.b32 [%x], %r1; {SET_HANDLE}"
CAPTURE_MODE = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


class Digits(RawDriver):
    """Each node appends a digit to a number, which so tells what ran and in what order."""

    def __init__(self, driver):
        super().__init__(driver)
        self.graph, self.append = self.cuGraphCreate(0), self.kernel(APPEND_DIGIT)
        self.number = self.put(np.zeros(1, np.int32))

    def add_digit(self, digit, after=(), graph=None):
        return self.add_kernel(graph or self.graph, list(after), self.append, self.number, digit)

    def result(self):
        return self.get(self.number, 1)[0]

    def add_control(self, kind, value, size):
        """A conditional node whose handle is set to `value`, and to one less on each trip."""
        handle = self.cuGraphConditionalHandleCreate(self.graph, self.context, 0, 0)
        setter = self.kernel(COUNT_DOWN), self.put(np.array([value], np.int32)), handle
        first = self.add_kernel(self.graph, [], *setter)
        bodies = self.add_conditional(self.graph, [first], kind, handle, size)
        for n, body in enumerate(bodies):
            self.add_digit(n + 1, graph=body)
        if kind == "WHILE":
            self.add_kernel(bodies[0], [], *setter)


def test_nodes_run_in_every_order_that_the_edges_allow():
    orders = set()
    for seed in range(30):
        d = Digits(Driver(seed))
        d.add_digit(2, after=[d.add_digit(1)])
        d.add_digit(3)
        d.run(d.graph)
        orders.add(d.result())
    assert orders == {123, 132, 312}


@pytest.mark.parametrize(
    ("kind", "value", "size", "want"),
    [
        ("WHILE", 3, 1, 111),
        ("WHILE", 0, 1, 0),
        ("IF", 7, 2, 1),
        ("IF", 0, 2, 2),
        ("IF", 0, 1, 0),
        ("SWITCH", 2, 3, 3),
        ("SWITCH", 3, 3, 0),
    ],
)
def test_conditional_nodes(driver, kind, value, size, want):
    d = Digits(driver)
    d.add_control(kind, value, size)
    d.run(d.graph)
    assert d.result() == want


def test_update_reaches_only_later_launches(driver):
    d = Digits(driver)
    node = d.add_digit(1)
    executable = d.cuGraphInstantiate(d.graph, 0)
    d.cuGraphLaunch(executable, 0)
    d.cuGraphExecKernelNodeSetParams(executable, node, d.kernel_parameters(d.append, d.number, 2))
    d.cuGraphLaunch(executable, 0)
    assert d.result() == 12


def test_captured_graph_is_a_child_whose_topology_is_fixed(driver):
    d = Digits(driver)
    stream = d.cuStreamCreate(1)

    def captured(*digits):
        d.cuStreamBeginCapture(stream, CAPTURE_MODE)
        for digit in digits:
            d.launch(d.append, d.number, digit, stream=stream)
        return d.cuStreamEndCapture(stream)

    node = d.cuGraphAddChildGraphNode(d.graph, [], 0, captured(1, 2))
    executable = d.run(d.graph)
    d.cuGraphExecChildGraphNodeSetParams(executable, node, captured(3, 4))
    d.cuGraphLaunch(executable, 0)
    assert d.result() == 1234
    with pytest.raises(RuntimeError):
        d.cuGraphExecChildGraphNodeSetParams(executable, node, captured(5))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda d: d.cuGraphAddChildGraphNode(d.cuGraphCreate(0), [], 0, d.graph),
        lambda d: d.cuGraphClone(d.graph),
        lambda d: [d.cuGraphInstantiate(d.graph, 0) for _ in range(2)],
        lambda d: d.add_control("WHILE", 1, 2),
        lambda d: d.add_digit(1, after=[d.add_digit(2, graph=d.cuGraphCreate(0))]),
        lambda d: d.add_digit(1, after=[d.add_digit(2)] * 2),
        lambda d: d.launch(d.append, d.number, threads=1025),
        lambda d: d.launch(d.append, d.number, blocks=0),
        lambda d: d.cuMemAlloc(0),
        lambda d: d.cuMemAlloc(1 << 50),
        lambda d: d.cuMemsetD32Async(d.number + 1, 0, 1, 0),
        lambda d: d.cuStreamBeginCapture(0, CAPTURE_MODE),
        lambda d: d.cuModuleLoadData(b"not PTX\0"),
    ],
)
def test_misuse_is_refused(driver, misuse):
    d = Digits(driver)
    d.add_control("IF", 1, 1)
    with pytest.raises(RuntimeError, match="CUDA_ERROR"):
        misuse(d)


@pytest.mark.parametrize(
    "conflict",
    [lambda d: d.cuCtxSynchronize(), lambda d: d.cuMemAlloc(4), lambda d: d.cuMemFree(d.number)],
)
def test_call_that_conflicts_with_a_capture_spoils_it(driver, conflict):
    d = Digits(driver)
    d.cuStreamBeginCapture(stream := d.cuStreamCreate(1), CAPTURE_MODE)
    with pytest.raises(RuntimeError, match="CAPTURE_UNSUPPORTED"):
        conflict(d)
    with pytest.raises(RuntimeError, match="CAPTURE_INVALIDATED"):
        d.cuStreamEndCapture(stream)


def test_each_thread_needs_its_own_current_context(driver):
    Digits(driver)
    statuses = []
    thread = threading.Thread(target=lambda: statuses.append(driver.cuMemAlloc(4)[0]))
    thread.start()
    thread.join()
    assert statuses == [cu.CUresult.CUDA_ERROR_INVALID_CONTEXT]


def test_handle_that_nothing_sets_is_a_fault(simulated):
    d = Digits(simulated)
    handle = d.cuGraphConditionalHandleCreate(d.graph, d.context, 0, 0)
    d.add_conditional(d.graph, [], "IF", handle)
    with pytest.raises(DeviceFault, match="no kernel has set"):
        d.run(d.graph)


def test_node_that_was_not_updated_after_a_free_is_a_fault(simulated):
    d = Digits(simulated)
    d.add_digit(1)
    d.cuMemFree(d.number)
    with pytest.raises(DeviceFault, match="out of bounds"):
        d.run(d.graph)


def test_work_on_another_stream_is_not_seen_without_a_wait(simulated):
    d = Digits(simulated)
    stream, event = d.cuStreamCreate(1), d.cuEventCreate(0)
    d.launch(d.append, d.number, 7, stream=stream)
    assert d.result() == 0
    d.cuEventRecord(event, stream)
    d.cuStreamWaitEvent(0, event, 0)
    assert d.result() == 7
