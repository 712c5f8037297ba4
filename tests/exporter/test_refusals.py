"""What cannot be exported gets a clear error, and leaves the files as they were."""

import errno
from pathlib import Path

import jax
import numpy as np
import pytest
from children import THREADED, in_child

import insitu

X = np.ones(3, np.float32)
SUMMED = """HloModule m, replica_count=2
sum { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY e { x = f32[9] parameter(0) ROOT y = f32[9] all-reduce(x), replica_groups={}, to_apply=sum }
"""


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_refused(message, *arguments, **options):
    before = files()
    with pytest.raises(insitu.Error, match=message):
        insitu.export(*arguments, **{"name": "step", "output": "build", **options})
    assert files() == before


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: jax.pure_callback(np.sin, x, x), r"(?s)a callback.*test_refusals\.py:\d+"),
        (lambda x: jax.debug.print("{}", x, ordered=True), "a callback"),
        (lambda x: jax.ffi.ffi_call("mine", x)(x), "mine"),
        (lambda x: jax.lax.rng_uniform(x[0], x[1], (3,)), "hidden state"),
    ],
)
def test_a_function_that_needs_the_host(fn, message):
    assert_refused(message, fn, X)


def test_a_program_for_several_devices():
    assert_refused("cannot export a collective.*\n.* all-reduce", SUMMED)
    assert_refused("several devices", "HloModule m, replica_count=2\n" + THREADED)
    code = """
        import jax
        jax.config.update("jax_num_cpu_devices", 2)
        mesh, P = jax.sharding.Mesh(jax.devices(), "d"), jax.sharding.PartitionSpec
        total = lambda x: jax.lax.psum(x, "d")
        fn = jax.shard_map(total, mesh=mesh, in_specs=P("d"), out_specs=P())
        try:
            insitu.export(fn, np.ones(4), name="step")
        except insitu.Error as error:
            print(error)"""
    assert "collectives" in in_child(code)


@pytest.mark.parametrize(
    "name", ["", "2x", "a-b", "../a", "é", "a\n", "int", "class", "main", "_f", "exp", "memcpy", 3]
)
def test_a_bad_name(name):
    assert_refused("cannot be the name of the C function", THREADED, name=name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": None}, "needs a name"),
        ({"target": "wasm32"}, "64-bit"),
        ({"target": "thumbv7em-none-eabi"}, "64-bit"),
        ({"target": "i686-linux-gnu"}, "64-bit"),
        ({"target": "x86_64-linux-gnux32"}, "64-bit"),
        ({"target": "aarch64_be-linux-gnu"}, "x86_64 or aarch64"),
        ({"target": "aarch64-linx-gnu"}, "no known system"),
        ({"target": 'x86_64-linux"'}, "not the name of a target"),
        ({"target": "x86_64-linux-gnu", "cpu": "pentium3"}, "no x86_64 CPU"),
        ({"target": "aarch64-linux-gnu", "cpu": "znver3"}, "no aarch64 CPU"),
        ({"cpu": "*/"}, "not the name of a CPU"),
        ({"target": "aarch64-none-elf", "threads": 2}, "only on Linux and macOS"),
        ({"threads": 0}, "from 1 to 256"),
        ({"threads": "2"}, "from 1 to 256"),
        ({"rounding": ""}, "rounding must be"),
        ({"donate_argnums": 0}, "only a function"),
    ],
)
def test_a_bad_option(options, message):
    assert_refused(message, THREADED, **options)


def test_an_argument_by_keyword():
    assert_refused("no option 'x'", lambda x: x, x=X)


def test_only_an_earlier_export_is_replaced():
    for fn in (jax.numpy.sin, jax.numpy.isnan):
        export = insitu.export(fn, X, name="step", output="build")
    assert "bool *result" in export.header.read_text()
    export.header.write_text("int step(void);")
    assert_refused("did not write build/step.h", THREADED)
    assert_refused("cannot write", THREADED, output=export.header)


def test_a_full_disk_leaves_the_last_export_whole(monkeypatch):
    def write_half(path, data):
        write(path, data[:9] if path.suffix == ".h" else data)
        if path.suffix == ".h":
            raise OSError(errno.ENOSPC, "No space left on device")

    write = Path.write_bytes
    insitu.export(jax.numpy.sin, X, name="step", output="build")
    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert_refused("cannot write build/step.h: No space", THREADED)
