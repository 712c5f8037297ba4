"""This process's place among the ranks, and the rules that keep a fault from becoming a hang.

Before each call the ranks *check in*: they tell each other which program they are about to run, or
that they have ended. A fault that all of them see there is an ordinary error. One that a single
rank meets later aborts the job, since the others are waiting for it.
"""

from __future__ import annotations

import atexit
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

import numpy as np

from insitu.errors import Error, how_to_install
from insitu.hlo.groups import Groups
from insitu.hlo.shape import Array

DEFAULT_TIMEOUT_SECONDS = 600

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_VARIABLES = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")
_ENDED = -1
_SPIN_SECONDS, _SHORT_NAP_SECONDS, _LONG_NAP_SECONDS = 0.01, 0.00002, 0.01
_SMALL_BYTES = 1024
_INTERRUPTED = "interrupted, by Ctrl-C or because a rank died"


def is_launched() -> bool:
    """Whether a launcher started this process as one of several. Asking does not start MPI."""
    return any(os.environ.get(name, "1") != "1" for name in _SIZE_VARIABLES)


def local_ranks() -> int:
    """How many share this machine, as far as the launcher says."""
    told = next((os.environ[name] for name in _LOCAL_VARIABLES if name in os.environ), "")
    if not told and "PMI_FD" in os.environ and "SLURM_JOB_ID" not in os.environ:
        told = os.environ.get("PMI_SIZE", "")  # The forking launcher keeps to one machine.
    return max(int(told), 1) if told.isdecimal() else 1


def timeout_seconds() -> float:
    text = os.environ.get("INSITU_MPI_TIMEOUT", str(DEFAULT_TIMEOUT_SECONDS))
    if not text.isdecimal() or not 0 < int(text) < 1 << 31:
        raise Error(f"INSITU_MPI_TIMEOUT must be a whole number of seconds, not {text!r}")
    return int(text)


@cache
def abort_on_uncaught_errors() -> None:
    """Not every launcher ends the other ranks when one exits."""
    show = sys.excepthook

    def show_and_abort(kind: type[BaseException], *rest: Any) -> None:
        show(kind, *rest)
        if issubclass(kind, KeyboardInterrupt):
            print(f"insitu: {_INTERRUPTED}", file=sys.stderr)
        abort()

    sys.excepthook = show_and_abort


def abort(status: int = 1) -> NoReturn:
    """End every rank."""
    sys.stdout.flush()
    sys.stderr.flush()
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        # Another thread may be stuck inside MPI.
        if mpi.Query_thread() == mpi.THREAD_MULTIPLE or mpi.Is_thread_main():
            mpi.COMM_WORLD.Abort(status)
    os.kill(os.getpid(), signal.SIGKILL)  # To a launcher, a signal is always a failure.
    raise SystemExit(status)


def world_of(size: int) -> World:
    """For a program that needs this many ranks."""
    ranks = join().size if is_launched() or "mpi4py.MPI" in sys.modules else 1
    if ranks != size:
        raise Error(
            f"the program is for {size} devices, but {ranks} "
            f"{'rank runs' if ranks == 1 else 'ranks run'} it:"
            f" start it with `insitu run -n {size}` or `mpiexec -n {size}`"
        )
    return join()


@cache
def join() -> World:
    # Starting MPI waits for every rank and holds the GIL. This watchdog needs no GIL.
    faulthandler.dump_traceback_later(timeout_seconds(), exit=True, file=2)
    try:
        from mpi4py import MPI

        return World(MPI)
    except (ImportError, RuntimeError) as error:
        raise Error(f"several ranks need MPI ({error}): {how_to_install('mpi')}") from None
    finally:
        faulthandler.cancel_dump_traceback_later()


class World:
    def __init__(self, mpi: Any) -> None:
        self.mpi, self.timeout, self._lock = mpi, timeout_seconds(), threading.RLock()
        self.communicator = mpi.COMM_WORLD.Dup()
        self.communicator.Set_errhandler(mpi.ERRORS_ARE_FATAL)  # So native code checks nothing.
        self.rank: int = self.communicator.rank
        self.size: int = self.communicator.size
        self.nobody: int = mpi.PROC_NULL
        machine = self.communicator.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank: int = machine.rank
        machine.Free()
        self._takes_any_thread = mpi.Query_thread() >= mpi.THREAD_SERIALIZED
        self._roll_call, self._subgroups = self.communicator.Dup(), dict[Groups, Any]()
        abort_on_uncaught_errors()
        atexit.register(self._leave)

    def subgroup(self, groups: Groups) -> Any:
        """The communicator of this rank's group, or of itself alone. All ranks ask together."""
        if groups not in self._subgroups:
            mine = next((group for group in groups if self.rank in group), (self.rank,))
            self._subgroups[groups] = self.communicator.Split(mine[0], mine.index(self.rank))
        return self._subgroups[groups]

    @contextmanager
    def running(self, digest: int) -> Iterator[None]:
        """Around one call of a program. Threads take turns."""
        if not (self._takes_any_thread or self.mpi.Is_thread_main()):
            raise Error(
                "MPI was started with a thread level below MPI_THREAD_SERIALIZED, so only the"
                " thread that started it can call a program for several ranks"
            )
        with self._lock:
            with self.fatal():
                theirs = self._check_in(digest, is_patient=False)
            if _ENDED in theirs:
                raise Error(f"rank {theirs.index(_ENDED)} has ended, so the program cannot run")
            if len(set(theirs)) > 1:
                other = next(rank for rank, each in enumerate(theirs) if each != theirs[0])
                raise Error(f"ranks 0 and {other} are calling different programs")
            with self.fatal():
                yield

    def gather(self, mine: Array) -> Array:
        """Every rank's array, along a new first axis. All ranks ask together."""
        with self.running(digest=mine.nbytes):
            return self._gather(mine, is_patient=False)

    def check_patience(self, waited: float) -> None:
        if waited > self.timeout:
            raise Error(
                f"gave up after waiting {self.timeout} s for another rank. Do all ranks make the"
                " same calls and take the same branches? INSITU_MPI_TIMEOUT sets the limit"
            )

    @contextmanager
    def fatal(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Error):
                traceback.print_exception(error)
            cause = _INTERRUPTED if isinstance(error, KeyboardInterrupt) else error
            print(f"insitu: rank {self.rank} ends the job: {cause}", file=sys.stderr)
            abort()

    def _check_in(self, digest: int, is_patient: bool) -> list[int]:
        return list(self._gather(np.array(digest, np.int64), is_patient).tolist())

    def _gather(self, mine: Array, is_patient: bool) -> Array:
        theirs = np.empty((self.size, *mine.shape), mine.dtype)
        sent, received = (x.ravel().view(np.uint8) for x in (mine, theirs))
        request, start = self._roll_call.Iallgather(sent, received), time.monotonic()
        # A large message moves only while its ranks are awake.
        longest_nap = _LONG_NAP_SECONDS if mine.nbytes <= _SMALL_BYTES else _SHORT_NAP_SECONDS
        while not request.Test():
            if (waited := time.monotonic() - start) > _SPIN_SECONDS:
                time.sleep(min(waited / 20, longest_nap))
            if not is_patient:
                self.check_patience(waited)
        return theirs

    def _leave(self) -> None:
        """Answer every check-in until all have ended, as long as that takes."""
        with self._lock:
            while not self.mpi.Is_finalized():
                if set(self._check_in(_ENDED, is_patient=True)) == {_ENDED}:
                    return
