"""Calling a compiled program: arrays, threads, errors, and what works without a GPU."""

import gc
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from on_device import compile_for, cpu_hlo, floats
from raw_driver import RawDriver
from simulator import Driver, simulated_device

import insitu
from insitu.cli import main
from insitu.cuda import backend
from insitu.cuda.arrays import DeviceArray, from_dlpack
from insitu.cuda.device import default_driver

ADD = """
HloModule m
ENTRY main {
  x = f32[4,50] parameter(0)
  y = f32[4,50] parameter(1)
  z = f32[4,50] reverse(y), dimensions={0,1}
  ROOT sum = f32[4,50] add(x, z)
}"""
DONATING = ADD.replace("HloModule m", "HloModule m, input_output_alias={ {}: (0, {}, may-alias) }")
X, Y = floats(4, 50), floats(4, 50, seed=1)
SUM = X + Y[::-1, ::-1]


def foreign(array):
    """Offers nothing but DLPack."""
    return SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)


def test_numpy_in_gives_numpy_out(device):
    (result,) = compile_for(device, ADD)(X, np.asfortranarray(Y))
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, SUM)


def test_arrays_on_the_gpu_stay_there(device):
    x = DeviceArray.of(device, X)
    (result,) = compile_for(device, ADD)(foreign(x), Y)
    assert result.__dlpack_device__() == (2, 0)
    np.testing.assert_array_equal(result, SUM)
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize("dtype", [bool, np.int16, ml_dtypes.bfloat16, np.float64, np.complex128])
@pytest.mark.parametrize("dims", [(), (3, 1, 2)])
def test_dlpack_shares_memory_and_keeps_it_alive(device, dtype, dims):
    values = floats(*dims).astype(dtype)
    array = DeviceArray.of(device, values)
    address, view = array.address, from_dlpack(foreign(array), device)
    del array
    gc.collect()
    assert (view.address, view.dtype, view.shape) == (address, values.dtype, dims)
    np.testing.assert_array_equal(view, values)


def test_misaligned_view_is_copied_first(device):
    whole = DeviceArray.of(device, np.append(np.float32(0), X))
    view = DeviceArray(device, whole.address + 4, X.shape, X.dtype, whole)
    np.testing.assert_array_equal(compile_for(device, ADD)(view, Y)[0], SUM)


def test_donated_array_is_updated_in_place_unless_it_is_given_twice(device):
    executable, x = compile_for(device, DONATING), DeviceArray.of(device, X)
    (twice,) = executable(x, x)
    (once,) = executable(x, Y)
    assert twice.address != x.address == once.address
    np.testing.assert_array_equal(twice, X + X[::-1, ::-1])
    np.testing.assert_array_equal(once, SUM)


def test_wrong_shape_on_the_gpu_is_refused(device):
    with pytest.raises(insitu.Error, match=r"argument 0 is f32\[50\]"):
        compile_for(device, ADD)(foreign(DeviceArray.of(device, X[0])), Y)


def test_threads_may_share_an_executable(device):
    executable = compile_for(device, ADD)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: executable(X * n, Y)[0], range(8)))
    for n, result in enumerate(results):
        np.testing.assert_array_equal(result, X * n + Y[::-1, ::-1])


def test_everything_is_freed_with_the_executable(simulated):
    device = simulated_device(simulated)
    compile_for(device, ADD)(X, Y)
    gc.collect()
    with device.current():
        assert simulated.memory.used == 0
    assert not simulated.live(simulated.CUgraphExec) and not simulated.live(simulated.CUmodule)


@pytest.mark.parametrize(
    ("driver_options", "message"),
    [
        ({"devices": 0}, "no CUDA device"),
        ({"version": 12_080}, r"supports CUDA 12\.8, and 13\.0 is needed"),
        ({"capability": (7, 5)}, "compute capability 7"),
        ({"capacity": 1000}, "out of memory on the GPU.*bytes"),
    ],
)
def test_unusable_gpu_is_an_error_that_says_why(driver_options, message):
    with pytest.raises(insitu.Error, match=message):
        compile_for(simulated_device(Driver(**driver_options)), ADD)(X, Y)


def test_packages_for_cuda_12_are_an_error_that_says_what_to_do(tmp_path, monkeypatch):
    (tmp_path / "jax_cuda12_plugin-0.10.2.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(insitu.Error, match=r"jax-cuda12-plugin.*jax\[cuda13\] in place of"):
        default_driver.__wrapped__()


@pytest.mark.parametrize("mode", ["GLOBAL", "THREAD_LOCAL"])
@pytest.mark.parametrize("in_thread", [False, True])
def test_capture_by_another_library_survives_calls_and_releases(driver, device, mode, in_thread):
    def work():
        np.testing.assert_array_equal(compile_for(device, ADD)(X, Y)[0], SUM)
        gc.collect()

    raw, modes = RawDriver(driver), driver.CUstreamCaptureMode
    theirs = raw.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    raw.cuStreamBeginCapture(theirs, getattr(modes, f"CU_STREAM_CAPTURE_MODE_{mode}"))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result() if in_thread else work()
    raw.cuStreamEndCapture(theirs)
    usual = modes.CU_STREAM_CAPTURE_MODE_GLOBAL
    assert raw.cuThreadExchangeStreamCaptureMode(usual) == usual


@pytest.mark.parametrize(
    "function",
    ["cuModuleLoadData", "cuGraphAddKernelNode", "cuGraphInstantiate", "cuGraphLaunch"],
)
def test_failed_call_is_reported_and_can_be_tried_again(simulated, function):
    executable = compile_for(simulated_device(simulated), ADD)
    simulated.failures[function] = "UNKNOWN"
    with pytest.raises(insitu.Error, match=f"{function}: CUDA_ERROR_UNKNOWN"):
        executable(X, Y)
    simulated.failures.clear()
    np.testing.assert_array_equal(executable(X, Y)[0], SUM)


def test_without_a_gpu_a_program_compiles_but_does_not_run():
    script = f"""
import insitu, numpy as np, os
os.environ["CUDA_VISIBLE_DEVICES"] = ""
executable = insitu.compile({ADD!r}, backend="cuda")
try:
    executable(*np.zeros((2, 4, 50), np.float32))
except insitu.Error as error:
    print(error)
"""
    source = str(sys.modules["insitu"].__path__[0]).removesuffix("insitu")
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=source, capture_output=True, text=True
    )
    assert done.stdout.startswith(("no CUDA driver was found", "no CUDA device was found"))


def test_cache_keeps_back_ends_apart_and_takes_a_long_program(device, tmp_path, monkeypatch):
    def fn(x, steps):
        for _ in range(600):
            x = x[::-1] + 1
        return lax.fori_loop(0, steps, lambda _, x: jnp.fft.fft(x).real, x)

    monkeypatch.setenv("INSITU_CACHE", str(tmp_path))
    monkeypatch.setattr(backend, "default_device", lambda _: device)
    for hlo, arguments, want in (
        (ADD, (X, Y), SUM),
        (cpu_hlo(fn, X * 0, 0), (X * 0, np.int64(0)), 600),
    ):
        insitu.compile(ADD)
        cold, warm = (insitu.compile(hlo, backend="cuda") for _ in range(2))
        assert "program" in vars(cold) and "program" not in vars(warm)
        np.testing.assert_array_equal(warm(*arguments)[0], want)


def test_profile_counts_the_trips_of_a_loop_on_the_gpu(device, tmp_path, capsys, monkeypatch):
    def fn(x, steps):
        return lax.fori_loop(0, steps, lambda _, x: jnp.fft.fft(x).real, x)

    monkeypatch.setattr(backend, "default_device", lambda _: device)
    files = [tmp_path / name for name in ("loop.hlo", "in.npz", "trace.json")]
    files[0].write_text(
        jax.jit(fn)
        .trace(X, np.int32(5))
        .lower(lowering_platforms=("cpu",))
        .as_text(debug_info=True)
    )
    np.savez(files[1], X, np.int32(5))
    options = ["--backend", "cuda", "--profile", "--input", files[1], "--trace", files[2]]
    assert main(["run", *map(str, [*options, files[0]])]) == 0
    assert re.search(r" 5 +cufft\.fft .* at .*test_calls\.py:\d+", capsys.readouterr().out)
    events = json.loads(files[2].read_text())["traceEvents"]
    (loop,) = (event for event in events if event["name"].startswith("while"))
    trips = [event["ts"] - loop["ts"] for event in events if event["name"].startswith("cufft")]
    assert len(trips) == 5 and 0 <= min(trips) <= max(trips) < loop["dur"]


def test_explain_shows_the_graph_and_the_ptx(tmp_path, capsys):
    (tmp_path / "add.hlo").write_text(ADD)
    assert main(["explain", "--backend", "cuda", str(tmp_path / "add.hlo")]) == 0
    shown = capsys.readouterr().out
    assert "One CUDA graph:\n  0. loop" in shown and ".entry k0" in shown
