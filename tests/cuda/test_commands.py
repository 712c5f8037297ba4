"""Each kind of command: its result, its update after an allocation moves, and its edges."""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from command_kinds import (
    ADD_PTX,
    HANDLER,
    KINDS,
    RANK,
    A,
    adding,
    branch,
    for_interpreter,
    loop,
    module,
    on_slices,
)
from jax import lax
from on_device import check, commands_of, compile_for, cpu_hlo, floats, integers
from simulator import simulated_device
from support import assert_same, random_arguments

import insitu
from insitu.callouts.callout import GPU_TARGETS, TARGETS
from insitu.cuda import backend, blocks, graphs, recorder
from insitu.cuda import commands as c
from insitu.cuda.arrays import DeviceArray
from insitu.cuda.libraries import convolutions, dots
from insitu.executable import Executable
from insitu.hlo import HloError, parse
from insitu.profiler import profile_of
from insitu.reference import interpret
from insitu.runtime.graph import execution_graph

Handler = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.POINTER(ctypes.c_size_t))
CALL = f"custom-call(a), {HANDLER}"


@pytest.fixture(autouse=True)
def a_node_for_everything(monkeypatch):
    monkeypatch.setattr(blocks, "NODE_WORK", -1)
    monkeypatch.setattr(recorder, "MIN_DRIVER_COPY_BYTES", 1)
    monkeypatch.setattr(dots, "MIN_MULTIPLY_ADDS", 0)
    monkeypatch.setattr(convolutions, "MIN_MULTIPLY_ADDS", 0)
    yield
    TARGETS.pop("doubled", None)
    GPU_TARGETS.pop("doubled", None)


@pytest.fixture(params=KINDS)
def kind(request, monkeypatch):
    """The process pretends to be one of several ranks, for the module that asks."""
    world = SimpleNamespace(rank=RANK, running=nullcontext)
    world.communicator = SimpleNamespace(allgather=lambda mine: [mine])
    monkeypatch.setattr(backend, "world_of", lambda _: world)
    monkeypatch.setattr(backend, "peers_of", lambda _: SimpleNamespace(watched=nullcontext))
    return KINDS[request.param]


def register_doubling(device, also=lambda stream: None):
    """A handler that launches a kernel. Returns the addresses that it is called with."""
    with device.current():
        code = device.call("cuModuleLoadData", ADD_PTX.encode() + b"\0")
        add, calls = device.call("cuModuleGetFunction", code, b"add"), []

    def doubled(stream, buffers):
        calls.append(tuple(buffers[:2]))
        arguments = (buffers[0], *calls[-1]), (ctypes.c_uint64,) * 3
        device.call("cuLaunchKernel", add, 1, 1, 1, 256, 1, 1, 0, stream, arguments, 0)
        also(stream)

    insitu.register_custom_call("doubled", Handler(doubled), backend="cuda")
    return calls


def arguments_for(hlo, seed=0):
    x, _, other = random_arguments(hlo, seed)
    return x, np.int32(37 + seed), other


def test_result_is_right_before_and_after_everything_moves(device, kind):
    register_doubling(device)
    executable = compile_for(device, kind.hlo)
    assert [x for x in commands_of(executable, kind.command) if x.name.startswith(kind.name)]
    arguments = [arguments_for(kind.hlo, seed) for seed in range(3)]
    given = [[DeviceArray.of(device, x) for x in each] for each in arguments]
    results = [executable(*each) for each in given]
    for got, each in zip(results, arguments, strict=True):
        assert_same(got, interpret(parse(for_interpreter(kind.hlo)), *each))


def test_program_from_the_cache_runs_without_the_passes(device, kind, tmp_path, monkeypatch):
    monkeypatch.setenv("INSITU_CACHE", str(tmp_path))
    monkeypatch.setattr(backend.CudaCommandBuffer, "_usual_device", lambda _: device)
    register_doubling(device)
    cold = insitu.compile(kind.hlo, backend="cuda")
    monkeypatch.setattr("insitu.executable.plan", None)
    warm, arguments = insitu.compile(kind.hlo, backend="cuda"), arguments_for(kind.hlo)
    assert str(warm.commands) == str(cold.commands)
    assert_same(warm(*arguments), interpret(parse(for_interpreter(kind.hlo)), *arguments))


def test_clocks_change_no_result_and_count_each_command(device, kind):
    register_doubling(device)
    executable = Executable(parse(kind.hlo), backend.CudaBackend(device, timed=True))
    arguments = arguments_for(kind.hlo)
    assert_same(executable(*arguments), interpret(parse(for_interpreter(kind.hlo)), *arguments))
    steps = profile_of(executable.commands).steps
    assert any(step.calls and step.name.startswith(kind.name) for step in steps)
    assert all(step.seconds >= 0 for step in steps)
    assert not any(step.calls for step in profile_of(executable.commands).steps)


class Launcher:
    """Launches on arrays that a test can move: the three arguments, then the three results."""

    def __init__(self, simulated, hlo):
        self.simulated, self.device = simulated, simulated_device(simulated)
        register_doubling(self.device)
        self.executable, (x, n, other) = compile_for(self.device, hlo), arguments_for(hlo)
        self.arrays = [DeviceArray.of(self.device, each) for each in (x, n, other, x, x, other)]
        self.left = []

    def move(self, number):
        self.left.append(self.arrays[number])
        self.arrays[number] = self.arrays[number].copy()

    def __call__(self):
        """The calls on graphs that it takes."""
        self.simulated.calls.clear()
        with self.device.current():
            addresses = [array.address for array in self.arrays]
            self.executable.commands.launch(self.device, addresses, self.device.stream)
        watched = "cuGraphExec", "cuGraphLaunch", "cuGraphInstantiate"
        return {name: n for name, n in self.simulated.calls.items() if name.startswith(watched)}


def test_only_commands_whose_memory_moved_are_patched(simulated, kind):
    launch = Launcher(simulated, kind.hlo)
    assert launch() == {"cuGraphInstantiate": 1, "cuGraphLaunch": 1}
    assert launch() == {"cuGraphLaunch": 1}
    launch.move(2)
    assert launch() == {"cuGraphExecKernelNodeSetParams": 1, "cuGraphLaunch": 1}
    launch.move(3)
    calls, node = launch(), (kind.patch or kind.node).title().replace("Graph", "ChildGraph")
    assert calls[f"cuGraphExec{node}NodeSetParams"] > (node == "Kernel")  # One is for `later`.
    assert "cuGraphInstantiate" not in calls


def holds(node, kind):
    inner = (each for body in getattr(node.work, "bodies", ()) for each in body.nodes)
    return node.work.kind == kind or any(holds(each, kind) for each in inner)


def test_edges_are_the_conflicts_that_no_other_edge_implies(simulated, kind):
    launch = Launcher(simulated, kind.hlo)
    launch()
    (instance,) = simulated.live(simulated.CUgraphExec)
    nodes, before = instance.graph.nodes, {}
    for node in nodes:
        implied = set().union(*map(before.get, node.dependencies))
        assert implied.isdisjoint(node.dependencies)
        before[node] = implied | {*node.dependencies}

    (negation,) = (x for x in commands_of(launch.executable) if x.name == "loop apart")
    named = {node.work.name: node for node in nodes}
    first, later, apart = named.get("first"), named["later"], named[negation.function]
    assert not before[apart] and not any(apart in earlier for earlier in before.values())
    own = [node for node in nodes if node not in (first, later, apart) and holds(node, kind.node)]
    assert any(node in before[later] and (first in before[node]) == kind.reads for node in own)


def test_addresses_that_take_turns_soon_need_no_patches(simulated):
    launch = Launcher(simulated, KINDS["cuBLAS"].hlo)
    turns = [launch.arrays[3], launch.arrays[3].copy()]
    for number in range(6):
        launch.arrays[3] = turns[number % 2]
        assert (launch() == {"cuGraphLaunch": 1}) == (number > 2)
    np.testing.assert_array_equal(*turns)


def test_instances_are_bounded(simulated):
    launch = Launcher(simulated, KINDS["launch"].hlo)
    turns = [launch.arrays[3].copy() for _ in range(graphs.MAX_INSTANCES + 1)]
    for launch.arrays[3] in turns * 4:
        launch()
    assert len(simulated.live(simulated.CUgraphExec)) == graphs.MAX_INSTANCES


def test_graph_is_recorded_again_if_the_driver_refuses_a_patch(simulated):
    launch = Launcher(simulated, KINDS["copy"].hlo)
    launch()
    simulated.failures["cuGraphExecMemcpyNodeSetParams"] = "INVALID_VALUE"
    launch.arrays[3] = DeviceArray.of(launch.device, np.zeros((16, 16), np.float32))
    assert launch()["cuGraphInstantiate"] == 1
    np.testing.assert_array_equal(*(np.asarray(launch.arrays[n])[8:] for n in (0, 3)))


@pytest.mark.parametrize(("spare_bytes", "roots"), [(0, 2), (backend.SPARE_BYTES, 3)])
def test_reusing_memory_adds_no_edge_while_there_is_some_to_spare(monkeypatch, spare_bytes, roots):
    monkeypatch.setattr(backend.CudaBackend, "spare_bytes", spare_bytes)

    def fn(x, y, z):
        return jnp.sort(x).sum(0), jnp.sort(y).sum(0), z * 2

    hlo = cpu_hlo(fn, *[integers(9, 4, 100)] * 2, floats(90))
    edges = execution_graph(compile_for(None, hlo).commands.recording.commands)
    assert edges.count([]) == roots


def test_reusing_memory_adds_no_edge_in_a_loop_either():
    def fn(x, steps):
        return lax.fori_loop(0, steps, lambda _, x: x * jnp.sort(x).sum() * jnp.sort(-x).sum(), x)

    hlo = cpu_hlo(fn, floats(200), np.int32(1))
    (body,) = commands_of(compile_for(None, hlo), c.While)[0].bodies
    pairs = zip(body, execution_graph(body), strict=True)
    waits = [
        {body[n].name.split()[0] for n in earlier}
        for x, earlier in pairs
        if x.name.endswith("runs of 1")
    ]
    assert len(waits) > 1 and not any({"sort", "reduce"} & names for names in waits)


def test_program_with_no_work_launches_nothing(simulated):
    hlo = "HloModule m ENTRY main { x = f32[0] parameter(0)  ROOT y = f32[0] negate(x) }"
    assert compile_for(simulated_device(simulated), hlo)(floats(0))[0].shape == (0,)
    assert not simulated.calls["cuGraphLaunch"]


@pytest.mark.parametrize("opcode", ["replica-id", "partition-id"])
def test_computation_id_of_a_lone_device_is_zero(device, opcode):
    hlo = f"HloModule m ENTRY main {{ ROOT id = u32[] {opcode}() }}"
    assert compile_for(device, hlo)() == (0,)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('name = "add"', "needs the strings"),
        ('name = "add", kernel_data = "x", grid_x = 0', "grid_x"),
        ('name = "add", kernel_data = "x", output_indices = array<i32: 7>', "output_indices"),
    ],
)
def test_bad_description_of_a_kernel_is_refused(config, message):
    with pytest.raises(HloError, match=message):
        compile_for(None, module("y = " + adding("a", "own", config)))


def test_missing_kernel_is_an_error(device):
    hlo = module("y = " + adding("a", "own", 'name = "absent", kernel_data = "PTX"'))
    with pytest.raises(insitu.Error, match="cuModuleGetFunction"):
        compile_for(device, hlo)(*random_arguments(hlo))


def test_handler_that_takes_a_stream_is_traced_once_for_each_set_of_addresses(device):
    hlo = f"HloModule m ENTRY e {{ a = {A} parameter(0)  z = {A} {CALL}  ROOT y = {A} negate(z) }}"
    traces, executable = register_doubling(device), compile_for(device, hlo)
    arguments = [DeviceArray.of(device, *random_arguments(hlo, seed)) for seed in range(2)]
    calls = [(x, x.copy()) for x in arguments]  # A result that each call made could land anywhere.
    for x, result in calls * 2:
        with device.current():
            executable.commands.launch(device, [x.address, result.address], device.stream)
        np.testing.assert_array_equal(result, -2 * np.asarray(x))
    assert [given for given, _ in traces] == [x.address for x, _ in calls]
    with pytest.raises(insitu.Error, match="only on a GPU"):
        insitu.compile(hlo)(*random_arguments(hlo))


IN_CONTROL_FLOW = [
    (loop("abs(n)", f"a = A negate(v)  w = A {CALL}"), c.HostWhile),
    (loop("constant(30)", f"a = A negate(v)  w = A {CALL}"), c.Repeat),
    (branch(f"ROOT y = {A} {CALL}"), c.HostSwitch),
]


def assert_doubles(executable, hlo):
    want = interpret(parse(for_interpreter(hlo)), *arguments_for(hlo))
    assert_same(executable(*arguments_for(hlo)), want)


@pytest.mark.parametrize(
    ("hlo", "command"), [(module(f"y = {A} {CALL}"), c.Callback), *IN_CONTROL_FLOW]
)
def test_python_runs_between_graphs(device, hlo, command):
    insitu.register_custom_call("doubled", lambda x: x * 2)
    assert_doubles(executable := compile_for(device, hlo), hlo)
    assert commands_of(executable, command)


def test_native_code_for_the_host_sees_the_layouts_that_it_declared(device):
    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
    def copy_memory(out, inputs):
        ctypes.memmove(out, inputs[0], 3)

    insitu.register_custom_call("doubled", copy_memory)
    hlo = """ENTRY e {
      x = u4[2,3] parameter(0)
      ROOT y = u8[3] custom-call(x), custom_call_target="doubled",
        operand_layout_constraints={u4[2,3]{0,1}}
    }"""
    x = np.array([[1, 2, 3], [4, 5, 6]], jnp.uint4)
    assert compile_for(device, hlo)(x)[0].tolist() == [0x41, 0x52, 0x63]


@pytest.mark.parametrize(("hlo", "command"), IN_CONTROL_FLOW)
def test_host_drives_what_is_around_a_capture_that_no_body_can_hold(simulated, hlo, command):
    device = simulated_device(simulated)
    register_doubling(device, lambda stream: device.call("cuLaunchHostFunc", stream, id, 0))
    assert_doubles(executable := compile_for(device, hlo), hlo)
    assert commands_of(executable, command)


def test_program_from_the_cache_binds_its_handler_anew(simulated, tmp_path, monkeypatch):
    """And it can still be recorded again, for a capture that no body can hold."""
    device, hlo = simulated_device(simulated), IN_CONTROL_FLOW[0][0]
    monkeypatch.setenv("INSITU_CACHE", str(tmp_path))
    monkeypatch.setattr(backend, "default_device", lambda _: device)
    stale = register_doubling(device)
    insitu.compile(hlo, backend="cuda")
    register_doubling(device, lambda stream: device.call("cuLaunchHostFunc", stream, id, 0))
    monkeypatch.setattr("insitu.executable.plan", None)
    assert_doubles(executable := insitu.compile(hlo, backend="cuda"), hlo)
    assert commands_of(executable, c.HostWhile) and not stale


def test_what_no_body_can_hold_is_found_inside_a_child_graph(simulated):
    device, hlo = simulated_device(simulated), IN_CONTROL_FLOW[0][0]
    with device.current():
        stream, mode = device.call("cuStreamCreate", 1), simulated.thread_mode()
        device.call("cuStreamBeginCapture", stream, mode)
        device.call("cuLaunchHostFunc", stream, id, 0)
        inner = device.call("cuGraphInstantiate", device.call("cuStreamEndCapture", stream), 0)
    register_doubling(device, lambda stream: device.call("cuGraphLaunch", inner, stream))
    assert_doubles(executable := compile_for(device, hlo), hlo)
    assert commands_of(executable, c.HostWhile)


@pytest.mark.parametrize("on_gpu", [True, False])
def test_custom_call_works_on_slices(device, on_gpu):
    insitu.register_custom_call("doubled", lambda x: x * 2)
    kernel = adding("rows", "own").replace(A, "").replace("256 : i32", "128 : i32")
    hlo = on_slices("made = f32[8,16] " + (kernel if on_gpu else f"custom-call(rows), {HANDLER}"))
    assert_doubles(executable := compile_for(device, hlo), hlo)
    assert len(commands_of(executable, c.Sliced)) == on_gpu


def test_random_state_lasts_from_call_to_call(device):
    hlo = "HloModule m ENTRY main { ROOT s = u64[2] rng-get-and-update-state(), delta=4 }"
    executable = compile_for(device, hlo)
    assert [executable()[0].tolist() for _ in range(2)] == [[0x7012395, 0], [0x7012399, 0]]


def test_fill_that_no_memset_can_make_is_a_kernel(device):
    hlo = "HloModule m ENTRY e { k = f64[] constant(0.1)  ROOT y = f64[99] broadcast(k) }"
    assert not commands_of(check(device, hlo), c.Memset)
