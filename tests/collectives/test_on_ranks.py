"""Real MPI jobs. Each is started once, and runs many checks."""

from pathlib import Path

import numpy as np
import pytest
from hlo_programs import PROGRAMS as HLO_PROGRAMS
from jax_calls import CHECKS
from jax_programs import PROGRAMS as JAX_PROGRAMS

SCRIPT = Path(__file__).with_name("on_each_rank.py")
SUM = """HloModule m, replica_count=2
add {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}
ENTRY e {
  x = f32[3] parameter(0)
  ROOT sum = f32[3] all-reduce(x), to_apply=add
}"""


def test_four_ranks_match_the_interpreter_and_jax_on_mpi_and_on_simulated_nccl(start):
    job = start(SCRIPT, "hlo", "cuda", "jax", ranks=4)
    names = [*HLO_PROGRAMS, *HLO_PROGRAMS, *JAX_PROGRAMS]
    assert job.stdout.splitlines() == [f"passed {name}" for name in names], job.stderr


def test_two_ranks_match_jax(start):
    job = start(SCRIPT, "jax", "calls", "examples", ranks=2)
    names = [*JAX_PROGRAMS, *CHECKS, "examples"]
    assert job.stdout.splitlines() == [f"passed {name}" for name in names], job.stderr


def test_without_ranks_threads_stand_for_the_devices(start):
    job = start(Path(__file__).with_name("on_threads.py"), JAX_NUM_CPU_DEVICES="4")
    assert job.returncode == 0, job.stderr


def test_the_command_starts_ranks_and_splits_and_stacks_arrays(start, tmp_path):
    (tmp_path / "sum.hlo").write_text(SUM)
    np.save(tmp_path / "x.npy", np.float32([[1, 2, 3], [10, 20, 30]]))
    files = ["--input", tmp_path / "x.npy", "--output", tmp_path / "sum.npz"]
    job = start("-m", "insitu", "run", "-n", 2, tmp_path / "sum.hlo", *files)
    assert job.returncode == 0, job.stderr
    assert np.load(tmp_path / "sum.npz")["arr_0"].tolist() == [[11, 22, 33]] * 2


def test_the_command_refuses_a_count_that_does_not_fit(tmp_path, capsys):
    from insitu.cli import main

    (tmp_path / "sum.hlo").write_text(SUM)
    assert main(["run", "-n", "3", str(tmp_path / "sum.hlo")]) == 1
    assert "is for 2 devices" in capsys.readouterr().err


PRELUDE = f"""
import os, numpy as np, insitu
rank, x, SUM = int(os.environ["PMI_RANK"]), np.ones(3, np.float32), {SUM!r}
add = insitu.compile(SUM)
"""


def test_faults_that_every_rank_sees_are_errors_that_it_can_catch(start):
    script = """
def attempt(executable):
    try:
        executable(x)
    except insitu.Error as error:
        os.write(1, f"{rank}: {error}\\n".encode())

attempt(insitu.compile(SUM.replace("add(a", "multiply(a")) if rank else add)
attempt(insitu.compile(SUM.replace("count=2", "count=4")))
assert add(x)[0].tolist() == [2, 2, 2]
if rank == 0:
    attempt(add)
"""
    job = start("-c", PRELUDE + script, ranks=2)
    for rank in (0, 1):
        assert f"{rank}: ranks 0 and 1 are calling different programs" in job.stdout
        assert f"{rank}: the program is for 4 devices, but 2 ranks run it" in job.stdout
    assert "0: rank 1 has ended" in job.stdout
    assert job.returncode == 0, job.stderr


IN_A_BRANCH = (
    SUM.replace("ENTRY e", "sum").replace("ROOT sum", "ROOT y")
    + """
skip {
  x = f32[3] parameter(0)
}
ENTRY e {
  x = f32[3] parameter(0)
  id = u32[] replica-id()
  p = pred[] convert(id)
  ROOT y = f32[3] conditional(p, x, x), true_computation=skip, false_computation=sum
}"""
)
CALLS_OUT = SUM.replace(
    "ROOT sum = f32[3] all-reduce(x)",
    'y = f32[3] custom-call(x), custom_call_target="check"\n  ROOT sum = f32[3] all-reduce(y)',
)
FAULTS = {
    "raises before MPI starts": ("assert rank == 0, 'no data'\nadd(x)", "no data"),
    "raises in a callback": (
        "insitu.register_custom_call('check', lambda x: x * (1 // (1 - rank)))\n"
        f"insitu.compile({CALLS_OUT!r})(x)",
        "rank 1 ends the job",
    ),
    "takes another branch": (
        f"add(x)\ninsitu.collectives.world.join().timeout = 1\ninsitu.compile({IN_A_BRANCH!r})(x)",
        "gave up after waiting 1 s",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_on_one_rank_ends_them_all(start, name):
    script, message = FAULTS[name]
    job = start("-c", f"{PRELUDE}{script}\nadd(x)\nprint('went on')", ranks=2)
    assert message in job.stderr
    assert "went on" not in job.stdout


def test_the_command_passes_on_any_text_and_reports_a_rank_that_is_killed(start, tmp_path):
    script = "print('50 \\xb5s', flush=True)\nadd(x)\nif rank: os.kill(os.getpid(), 9)\nadd(x)"
    (tmp_path / "dies.py").write_text(PRELUDE + script)
    job = start("-m", "insitu", "run", "-n", 2, tmp_path / "dies.py")
    assert job.returncode != 0
    assert "a rank died" in job.stderr
    assert job.stdout.count("50 µs") == 2
