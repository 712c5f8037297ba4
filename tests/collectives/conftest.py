import os
import subprocess
import sys
from pathlib import Path

import pytest

from insitu.collectives.launch import launcher

ROOT = Path(__file__).parents[2]
PATHS = [ROOT / "src", ROOT / "tests", ROOT / "tests/collectives", ROOT / "tests/cuda"]


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    """Runs Python with these arguments, on that many ranks if a number is given.

    All ranks and jobs share a compile cache, so that each program is compiled once.
    """
    cache = {"INSITU_CACHE": str(tmp_path_factory.mktemp("cache"))}

    def run(*arguments, ranks=None, **variables):
        mpiexec, environment = launcher()
        environment |= {"PYTHONPATH": os.pathsep.join(map(str, PATHS)), "JAX_PLATFORMS": "cpu"}
        environment |= {"INSITU_THREADS": "1", "INSITU_MPI_TIMEOUT": "200", **cache, **variables}
        command = [*([mpiexec, "-n", str(ranks)] if ranks else []), sys.executable, *arguments]
        return subprocess.run(
            list(map(str, command)), env=environment, capture_output=True, text=True, timeout=400
        )

    return run
