"""Starts the ranks of a job on this machine."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from insitu.errors import Error, how_to_install

_FOLDER = "INSITU_RANK_FOLDER"  # has a file for each rank that has ended well, and one more:
_STREAMS = "streams"  # the descriptors that ranks inherit, to use as their outputs
_OUTPUTS = (1, 2)
_FORKING = "mpiexec.gforker"


def launcher() -> tuple[str, dict[str, str]]:
    """The command and its environment. MPICH's forking launcher opens no network port."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if find_spec("mpi4py") and (command := shutil.which(_FORKING, path=path)):
        return command, {"UCX_TLS": "self,sm", **os.environ}
    if find_spec("mpi4py") and (command := shutil.which("mpiexec", path=path)):
        return command, dict(os.environ)
    raise Error(f"several ranks need mpi4py and mpiexec: {how_to_install('mpi')}")


def launch(count: int, command: Sequence[str]) -> int:
    """Run the command as each rank, which must be inside `as_rank`. Returns the exit status."""
    mpiexec, environment = launcher()
    with ExitStack() as stack:
        folder = environment[_FOLDER] = stack.enter_context(TemporaryDirectory(prefix="insitu-"))
        # The forking launcher closes a rank's output at the first byte that is not ASCII.
        streams = [os.dup(stream) for stream in _OUTPUTS if mpiexec.endswith(_FORKING)]
        for stream in streams:
            stack.callback(os.close, stream)
        Path(folder, _STREAMS).write_text(" ".join(map(str, streams)))
        arguments = [mpiexec, "-n", str(count), *command]
        job = stack.enter_context(subprocess.Popen(arguments, env=environment, pass_fds=streams))
        before = signal.signal(signal.SIGTERM, lambda *_: job.send_signal(signal.SIGINT))
        stack.callback(signal.signal, signal.SIGTERM, before)
        status = job.wait()
        # It also ends the job when a signal kills a rank, but reports success.
        if not status and not all(Path(folder, str(rank)).exists() for rank in range(count)):
            raise Error("a rank died, so the job was ended")
    return status if status >= 0 else 128 - status


@contextmanager
def as_rank(rank: int) -> Iterator[None]:
    """Writes straight to the outputs of `launch`, and tells it if the block ends normally."""
    folder = os.environ.pop(_FOLDER, None)
    streams = Path(folder, _STREAMS).read_text().split() if folder else []
    for given, own in zip(streams, _OUTPUTS, strict=False):
        os.dup2(int(given), own)
    yield
    if folder:
        Path(folder, str(rank)).touch()
