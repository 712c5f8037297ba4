"""`insitu.jit` on JAX's GPU arrays, and DLPack with other libraries. Most of this needs --gpu."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from on_device import compile_for, cpu_hlo, floats
from simulator import simulated_device

import insitu
from insitu.cpu.support.python import take_failure
from insitu.cuda.arrays import DeviceArray
from insitu.frontend import cuda_handler

X, W = floats(40, 30), floats(30, 30) / 6


@pytest.fixture
def gpu(request):
    if not request.config.getoption("--gpu", False):
        pytest.skip("needs --gpu")
    return jax.devices("cuda")[0]


def rollout(w, xs):
    return jax.lax.scan(lambda h, x: (jnp.tanh(w @ h + x), h), xs[0], xs)[1].sum(1)


def words(*values):
    return (ctypes.c_uint64 * len(values))(*values)


class Caller:
    """Calls a program as XLA does, with a frame that names a stream."""

    def __init__(self, simulated):
        self.device = simulated_device(simulated)
        self.executable = compile_for(self.device, cpu_hlo(lambda x: x[::-1] * 2, X))
        query = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64))
        self.functions = {
            10: query(lambda fields: fields.__setitem__(3, self.stream)),
            23: query(lambda fields: fields.__setitem__(3, 0)),
        }
        addresses = (ctypes.cast(self.functions.get(n), ctypes.c_void_p).value for n in range(24))
        self.api = words(*(address or 0 for address in addresses))
        entry = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)
        self.run = entry(cuda_handler.connect(self.executable)[1])
        self.change_stream()

    def change_stream(self):
        with self.device.current():
            self.stream = int(self.device.call("cuStreamCreate", 0))

    def __call__(self, *arrays, waits=True):
        """Gives the error, if there is one."""
        frame = words(0, 0, ctypes.addressof(self.api), 0)
        if message := self.run(words(*(x.address for x in arrays)), frame):
            return take_failure(message.decode())
        if waits:
            with self.device.current():
                self.device.call("cuStreamSynchronize", self.stream)


def test_repeated_call_is_launched_without_python_on_the_stream_that_the_frame_names(simulated):
    call, in_python = Caller(simulated), []
    launch = call.executable.commands.launch
    call.executable.commands.launch = lambda *given: in_python.append(step) or launch(*given)
    arrays, want = [DeviceArray.of(call.device, X) for _ in range(2)], X
    for step in range(8):
        if step == 6:
            call.change_stream()
        assert call(*arrays) is None
        np.testing.assert_array_equal(arrays[1], want := want[::-1] * 2)
        arrays.reverse()
    assert in_python == [0, 1, 2, 6]
    assert simulated.contexts() == [0]


def test_release_waits_for_a_launch_from_native_code(simulated):
    call = Caller(simulated)
    x, y = (DeviceArray.of(call.device, X) for _ in range(2))
    call(x, y)
    call(x, y, waits=False)
    assert simulated.stream(call.stream).queue
    del x
    assert not simulated.stream(call.stream).queue and not simulated.calls["cuCtxSynchronize"]


def test_call_on_another_stream_waits_for_the_one_before(simulated):
    call = Caller(simulated)
    x, y, z = (DeviceArray.of(call.device, X) for _ in range(3))
    call(x, y, waits=False)
    call.change_stream()
    call(y, z)
    np.testing.assert_array_equal(z, 4 * X)
    assert not simulated.calls["cuCtxSynchronize"]


@pytest.mark.parametrize("function", ["cuGraphLaunch", "cuCtxPushCurrent"])
def test_failed_launch_is_an_error_from_either_path(simulated, function):
    call = Caller(simulated)
    arrays = [DeviceArray.of(call.device, X) for _ in range(2)]
    for _ in range(2):
        simulated.failures[function] = "UNKNOWN"
        assert isinstance(error := call(*arrays), insitu.Error) and function in str(error)
        simulated.failures.clear()
        assert call(*arrays) is None


def test_function_lowers_for_a_gpu_to_one_call():
    def fn(w):
        return jnp.linalg.cholesky(w[:4, :4] @ w[:4, :4].T)

    text = insitu.jit(fn).trace(W).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call") == 1 and "insitu_run" in text


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: jax.grad(lambda *x: f(*x).sum())])
def test_jit_runs_on_the_gpu(gpu, transform):
    want = transform(rollout)(*jax.device_put((W, X), jax.devices("cpu")[0]))
    fast = transform(insitu.jit(rollout))
    for got in [fast(*jax.device_put((W, X), gpu)) for _ in range(3)]:
        assert got.devices() == {gpu}
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4)


def test_profile_on_the_gpu(gpu):
    profile = insitu.profile(rollout, *jax.device_put((W, X), gpu))
    assert sum(step.seconds for step in profile.steps) > 0 and "test_jax_on_gpu" in str(profile)


def test_calls_are_ordered_with_xlas_own_work(gpu):
    step = insitu.jit(lambda x: x.at[0].add(1), donate_argnums=0)
    x = jax.device_put(np.zeros((4, 1 << 20), np.int32), gpu)
    for _ in range(20):
        x = step(x) + 2
    assert np.asarray(x)[:, -1].tolist() == [60, 40, 40, 40]


def test_callback_runs_between_graphs_and_its_error_comes_back(gpu):
    def checked(x):
        if x[0] < 0:
            raise KeyError("negative")
        return np.asarray(x) + 1

    fast = insitu.jit(lambda x: jax.pure_callback(checked, x, x * 2) * 3)
    np.testing.assert_array_equal(fast(jax.device_put(np.ones(3, np.float32), gpu)), [9] * 3)
    with pytest.raises(Exception, match="negative"):
        fast(jax.device_put(-np.ones(3, np.float32), gpu)).block_until_ready()


@pytest.mark.parametrize("name", ["jax.numpy", "cupy", "torch"])
def test_dlpack_in_and_out(gpu, name):
    library = pytest.importorskip(name)
    executable = insitu.compile(cpu_hlo(lambda x: x[::-1] * 2, X), backend="cuda")
    given = library.from_dlpack(DeviceArray.of(executable.commands.device(0), X))
    result = library.from_dlpack(executable(given + 1)[0])
    np.testing.assert_array_equal(result.tolist(), (X[::-1] + 1) * 2)
    if name != "jax.numpy":
        with pytest.raises(insitu.Error, match="contiguous"):
            executable(given.T)
