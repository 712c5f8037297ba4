"""NCCL's own rules and faults, on two simulated GPUs. tests/collectives has each collective."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from insitu.collectives.launch import launcher

HERE = Path(__file__).parent


def on_two_ranks(*checks, **variables):
    mpiexec, environment = launcher()
    paths = HERE.parents[1] / "src", HERE.parent, HERE
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "INSITU_MPI_TIMEOUT": "100"}
    command = [mpiexec, "-n", "2", sys.executable, str(HERE / "on_ranks.py"), *checks]
    return subprocess.run(
        command, env=environment | variables, capture_output=True, text=True, timeout=300
    )


def test_transfers_and_captures_work_until_a_rank_waits_in_vain():
    checks = "transfers", "captures", "sharded_jit", "gpu_of_its_own", "patience"
    job = on_two_ranks(*checks, "stall")
    assert job.stdout.splitlines()[: len(checks)] == [f"passed {name}" for name in checks], (
        job.stderr
    )
    assert job.returncode and "rank 1 ends the job: gave up after waiting 1 s" in job.stderr


def test_ranks_on_two_machines_whose_mpi_has_a_low_thread_level():
    variables = {"MPIR_CVAR_NUM_CLIQUES": "2", "MPI4PY_RC_THREAD_LEVEL": "funneled"}
    job = on_two_ranks("gpu_of_its_own", "main_thread_only", **variables)
    assert job.returncode == 0, job.stderr


def test_error_inside_nccl_ends_the_job():
    job = on_two_ranks("failure")
    assert job.returncode and "rank 1 ends the job: NCCL failed with status 6" in job.stderr


def test_two_real_gpus(request, device):
    if not request.config.getoption("--gpu", False) or device.call("cuDeviceGetCount") < 2:
        pytest.skip("needs --gpu, and two of them")
    job = on_two_ranks("--gpu", "transfers", "sharded_jit")
    assert job.returncode == 0, job.stderr
