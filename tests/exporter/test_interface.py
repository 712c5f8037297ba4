"""What a C programmer meets: the header, the symbols, and what the function returns."""

import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from children import THREADED
from support import assert_same

import insitu
from benchmarks.from_c import Caller
from insitu.cli import main
from insitu.cpu.native import host_target
from insitu.exporter.code import WRONG_CPU
from insitu.exporter.targets import choose_target

EXAMPLE = Path(__file__).parents[2] / "examples/export"
SQUARE = "ENTRY e { x.1 = f32[99] parameter(0) ROOT y = f32[99] multiply(x.1, x.1) }"
X86 = "x86_64-linux-gnu"

MODES = """
#include <fenv.h>
#include <stdio.h>
#include "square.h"
static _Alignas(64) char scratch[SQUARE_SCRATCH_BYTES + 1];
int main(void) {
    float x[99] = {1e-20f, 1 + 0x1p-23f}, y[99] = {5};
    printf("%d ", square(x, y, scratch + 1) == SQUARE_BAD_SCRATCH);
    printf("%d ", square(x, y, 0) == SQUARE_BAD_SCRATCH && y[0] == 5);
    fesetround(FE_UPWARD);
    printf("%d ", square(x, y, scratch) == 0);
    printf("%d ", y[0] == 0 && y[1] == 1 + 0x1p-22f);
    volatile float tiny = x[0];
    printf("%d", tiny * tiny > 0 && fegetround() == FE_UPWARD);
}
"""


def test_scratch_is_checked_and_the_caller_s_floating_point_mode_is_its_own(machine):
    export = insitu.export(SQUARE, name="square", target=machine.triple)
    Path("main.c").write_text(MODES)
    machine.build("./main", "main.c", export.object, *export.libraries)
    assert machine.run("./main").stdout == b"1 1 1 1 1"


def symbols_of(export):
    lines = subprocess.check_output(["nm", export.object], text=True).splitlines()
    return {line.split()[-1]: line.split()[-2] for line in lines}


@pytest.mark.parametrize("name", ["run", "pool", "f0", "t0", "work"])
def test_the_function_is_the_only_symbol_even_if_the_code_has_its_name_inside(name, native):
    symbols = symbols_of(insitu.export(THREADED, name=name, threads=2))
    assert [x for x, kind in symbols.items() if kind.isupper() and kind != "U"] == [name]


def test_by_default_nothing_is_allocated_and_no_state_is_kept(native):
    symbols = symbols_of(insitu.export(THREADED, name="step"))
    assert {x for x, kind in symbols.items() if kind == "U"} <= {"memcpy", "memset", "memmove"}
    assert {x for x, kind in symbols.items() if kind in "bBdD"} <= {"step.cpu_is_fit"}


@pytest.mark.parametrize(("compiler", "language"), [("cc", "c99"), ("c++", "c++11")])
def test_the_header_compiles_whatever_the_names(compiler, language):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")

    def fn(int, new, scratch, θ, I, M_PI, int32_t, result, *rest):  # noqa: E741
        return int

    class Key(str):
        __repr__ = str.__str__

    odd = ["*/ #error", "/*", "a\n#error", "??/", "*\\\n/", "\0", "\u202e", "\ud7ff", "a b", "a-b"]
    types = [bool, np.int8, np.uint32, np.complex64, np.float16, jnp.bfloat16, jnp.int4, np.float32]
    arguments = [np.zeros(2, dtype) for dtype in types]
    export = insitu.export(fn, *arguments, dict.fromkeys(map(Key, odd), 1.0), name="step")
    Path("main").write_text('#include <complex.h>\n#include <math.h>\n#include "step.h"\n' * 2)
    options = ["-x", language.rstrip("0123456789"), f"-std={language}", "-pedantic", "-Wall"]
    subprocess.run([compiler, *options, "-Werror", "-fsyntax-only", "main"], check=True)
    text = export.header.read_text("utf-8")
    assert len(re.findall(r"(?m)^    .*/\* (in|out) .*\*/$", text)) == len(types) + len(odd) + 1
    assert re.search(r"const float \*array, +/\* in θ: c64\[2\], as pairs", text)


def test_the_header_names_the_leaves_of_hlo_and_leaves_out_tokens():
    hlo = """ENTRY e {
      pair.3 = (s32[2,3], token[], f64[]) parameter(0)
      ROOT same = (s32[2,3], token[], f64[]) copy(pair.3)
    }"""
    text = insitu.export(hlo, name="step").header.read_text()
    assert re.findall(r"(?m)^    (.*\S) +/\* (.*) \*/", text) == [
        ("const int32_t *pair_0,", "in pair[0]: s32[2,3]"),
        ("const double *pair_2,", "in pair[2]: f64[]"),
        ("int32_t *result_0,", "out result[0]: s32[2,3]"),
        ("double *result_2,", "out result[2]: f64[]"),
        ("void *scratch", "STEP_SCRATCH_BYTES bytes, aligned to 64"),
    ]


@pytest.mark.parametrize(
    ("cpu", "vector_bytes", "has_fma"),
    [(None, 16, False), ("x86-64-v3", 32, True), ("znver4", 64, True)],
)
def test_a_cpu_s_name_brings_its_features(cpu, vector_bytes, has_fma):
    target = choose_target(X86, cpu, 1)
    assert (target.vector_bytes, target.has_fma) == (vector_bytes, has_fma)


def test_the_default_is_this_machine():
    target, host = choose_target(None, None, 1), host_target()
    assert (target.cpu, target.vector_bytes) == (host.cpu, host.vector_bytes)


def test_a_cpu_that_lacks_a_feature_gets_an_error_and_any_other_the_result(native):
    if not (host_target().is_x86 and shutil.which("qemu-x86_64")):
        pytest.skip("needs x86-64 and qemu-x86_64, which .ci/run installs")
    x = np.linspace(-9, 9, 300, dtype=np.float32)
    cpus = ["x86-64", "x86-64-v2", "x86-64-v3", "znver3", "x86-64-v4"]
    exports = [insitu.export(jnp.exp, x, name=f"f{n}", cpu=cpu) for n, cpu in enumerate(cpus)]
    call = Caller(exports, native)
    runs = {"qemu64": 1, "Nehalem": 2, "max,-avx2": 2, "max,-xsave": 2, "max,-sse4a": 4}
    for model, count in runs.items():
        call.machine = replace(native, emulator=("qemu-x86_64", "-cpu", model))
        for export in exports[:count]:
            assert_same(call(export, [x]), [np.exp(x)])
        for export in exports[count:]:
            with pytest.raises(subprocess.CalledProcessError) as failure:
                call(export, [x])
            assert failure.value.returncode == WRONG_CPU


@pytest.mark.parametrize(
    ("triple", "threads", "magic"),
    [
        ("arm64-apple-macos14", 2, "cffaedfe 0c000001"),
        ("x86_64-apple-darwin", 2, "cffaedfe 07000001"),
        ("x86_64-w64-mingw32", 1, "6486"),
        ("aarch64-none-elf", 1, "7f454c46 02"),
    ],
)
def test_other_systems_get_their_own_format(triple, threads, magic):
    export = insitu.export(THREADED, name="step", target=triple, threads=threads)
    assert export.object.read_bytes().startswith(bytes.fromhex(magic))


def test_the_command_takes_a_file_or_a_function_with_inputs(capsys):
    Path("square.hlo").write_text(SQUARE)
    Path("script.py").write_text("def double(samples): return 2 * samples")
    np.save("x.npy", np.zeros((4, 5), np.int16))
    options = ["--target", "aarch64-linux-gnu", "--cpu", "cortex-a72", "--rounding", "strict"]
    assert main(["export", "square.hlo", "--output", "a/b", "--threads", "2", *options]) == 0
    assert capsys.readouterr().out == "wrote a/b/square.h; link with a/b/square.o -lm\n"
    assert "cortex-a72" in Path("a/b/square.h").read_text()
    assert main(["export", "script.py:double", "--input", "x.npy", "--name", "twice"]) == 0
    assert "in samples: s16[4,5]" in Path("twice.h").read_text()
    for words in (["script.py"], ["script.py:other"], ["square.hlo", "--input", "x.npy"]):
        assert main(["export", *words]) == 1


def test_the_example_tracks_its_target(native):
    assert main(["export", f"{EXAMPLE}/tracker.py:track"]) == 0
    native.build("./tracker", EXAMPLE / "main.c", "-I.", "track.o", "-lm")
    raw, filtered = map(float, re.findall(rb"([\d.]+) m\n", native.run("./tracker").stdout))
    assert filtered < raw / 3
