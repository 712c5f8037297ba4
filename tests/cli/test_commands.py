import json
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from children import python

import insitu
from insitu.cli import main

HLO = """HloModule m
ENTRY main {
  x = f32[200] parameter(0)
  y = bf16[2] parameter(1)
  at = s32[] constant(4)
  two = f32[2] convert(y)
  new = f32[200] dynamic-update-slice(x, two, at), metadata={source_file="model.py" source_line=9}
  minus = bf16[2] negate(y)
  ROOT both = (f32[200], bf16[2]) tuple(new, minus)
}"""

SCRIPT = """
import sys
import jax, numpy as np
from helper import bump

def example():
    return (lambda x: jax.numpy.cumsum(x)), (np.ones(100, np.float32),)

if __name__ == "__main__":
    x = np.zeros(500)
    print(sys.argv[1:], bump(x, 3).sum(), "insitu_run" in bump.lower(x, 3).compile().as_text())
    if "fail" in sys.argv:
        raise KeyError("its own fault")
    sys.exit(3)
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    Path("m.hlo").write_text(HLO)
    Path("script.py").write_text(SCRIPT)
    Path("helper.py").write_text("import jax\n@jax.jit\ndef bump(x, i): return x.at[i].add(1)")
    np.save("x.npy", np.zeros(200, np.float32))
    np.save("y.npy", np.array([1, 2], ml_dtypes.bfloat16))
    yield
    sys.modules.pop("helper", None)


def test_run_saves_or_prints_the_results(capsys):
    assert main(["run", "m.hlo", "--input", "x.npy", "--input", "y.npy", "--output", "out"]) == 0
    new, minus = np.load("out").values()
    assert new[3:7].tolist() == [0, 1, 2, 0] and minus.view(ml_dtypes.bfloat16).tolist() == [-1, -2]
    assert main(["run", "m.hlo", "--input", "out"]) == 0
    assert "result 1: bfloat16[2]\n[1 2]" in capsys.readouterr().out


def test_inputs_may_be_compressed_and_big_endian(capsys):
    np.savez_compressed("x.npz", np.full(200, 7, ">f4"))
    assert main(["run", "m.hlo", "--input", "x.npz", "y.npy"]) == 0
    assert "[7. 7. 7. 7. 1. 2. 7." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run absent.hlo", "cannot read absent.hlo"),
        ("run absent.py", "cannot read absent.py"),
        ("run .", "cannot read"),
        ("run bad.hlo", "bad.hlo:6:"),
        ("run m.hlo", "takes 2 arrays"),
        ("run m.hlo --input y.npy x.npy", "argument 0 is"),
        ("run m.hlo --input m.hlo", "cannot read m.hlo as NumPy"),
        ("run m.hlo --input torn.npy", "cannot read torn.npy as NumPy"),
        ("run m.hlo --input notes.zip", "cannot read notes.zip as NumPy"),
        ("run m.hlo --input x.npy y.npy --output no/such/folder", "cannot write"),
        ("run m.hlo --backend tpu", "unknown backend"),
        ("run --stages script.py", "not for a script"),
        ("run feed.hlo", "waits for an infeed"),
        ("explain m.hlo --html no/such/folder", "cannot write"),
        ("bench script.py", "script.py:NAME"),
        ("bench script.py:absent", "no function"),
    ],
)
def test_bad_input_is_one_clear_error(arguments, message, capsys):
    Path("bad.hlo").write_text(HLO.replace("convert", "concert"))
    Path("torn.npy").write_bytes(Path("x.npy").read_bytes().replace(b"(200,)", b"((200,"))
    with zipfile.ZipFile("notes.zip", "w") as archive:
        archive.writestr("notes.txt", "no array")
    Path("feed.hlo").write_text(
        "ENTRY e { t = token[] after-all() ROOT x = (s32[], token[]) infeed(t) }"
    )
    assert main(arguments.split()) == 1
    error = capsys.readouterr().err
    assert error.startswith("insitu: ") and message in error and "Traceback" not in error


def test_explain_prints_the_report_the_stages_and_a_page(capsys):
    assert main(["explain", "m.hlo", "--stages", "--html", "page.html"]) == 0
    out = capsys.readouterr().out
    assert "// after flatten\n" in out and ": unchanged" in out
    assert str(insitu.compile(Path("m.hlo")).report) in out
    assert "model.py:9" in Path("page.html").read_text()


def test_profile_and_trace(capsys):
    assert main(["run", "m.hlo", "--input", "x.npy", "y.npy", "--profile", "--trace", "t"]) == 0
    assert "copy f32[200]" in capsys.readouterr().out
    events = json.loads(Path("t").read_text())["traceEvents"]
    assert {event["ph"] for event in events} == {"X"}
    assert "model.py:9" in [event["args"]["source"] for event in events]


def test_a_script_runs_on_insitu_with_its_arguments_and_status(capsys):
    assert main(["run", "script.py", "--output", "7"]) == 3
    assert capsys.readouterr().out == "['--output', '7'] 1.0 True\n"
    assert main(["run", "script.py", "fail"]) == 1
    error = capsys.readouterr().err
    assert "KeyError: 'its own fault'" in error and "runpy" not in error


def test_a_script_s_profile_has_its_functions_and_their_steps(capsys):
    assert main(["run", "--profile", "--trace", "t", "script.py"]) == 3
    lines = capsys.readouterr().out.splitlines()
    (row,) = (line.split() for line in lines if line.endswith("  bump"))
    assert min(map(float, row[:2])) > 0 and row[3] == "1"
    assert any("copy f32" in line and "helper.py:3" in line for line in lines)
    assert json.loads(Path("t").read_text())["traceEvents"]


def test_explain_reports_on_each_function_of_a_script(capsys):
    assert main(["explain", "script.py", "--html", "page.html"]) == 3
    out = capsys.readouterr().out
    assert "\nbump, called at script.py:11: 1 copy" in out and "helper.py:3" in out
    assert "helper.py:3" in Path("page.html").read_text()


@pytest.mark.parametrize("program", ["m.hlo", "m.hlo --input x.npy y.npy", "script.py:example"])
def test_bench_checks_and_times(program, capsys):
    assert main(["bench", *program.split()]) == 0
    out = capsys.readouterr().out
    assert "run (ms)" in out and out.endswith("the results agree\n")


def test_bench_fails_if_the_results_differ(capsys):
    Path("drift.py").write_text(
        "import itertools\ntraces = itertools.count()\ndef fn(x): return x + next(traces)"
    )
    assert main(["bench", "drift.py:fn", "--input", "x.npy"]) == 1
    assert "result 0 differs in 200 of 200" in capsys.readouterr().out


def test_a_script_may_configure_jax_before_importing_it():
    Path("wide.py").write_text(
        "import os; os.environ['JAX_ENABLE_X64'] = '1'\n"
        "import jax\n"
        "print(jax.lax.fori_loop(0, 99, lambda _, x: x + 1, jax.numpy.zeros(1)).dtype)"
    )
    lines = python("-m", "insitu", "explain", "wide.py").stdout.splitlines()
    assert lines[0] == "float64" and lines[-1].startswith("scan, called at wide.py:3: No copies")


def test_help_imports_nothing_heavy():
    done = python("-X", "importtime", "-m", "insitu", "--help")
    assert "explain" in done.stdout and "numpy" not in done.stderr
