"""This rank's NCCL communicators, and the watch that keeps a missing rank from becoming a hang.

Each rank has one GPU, and MPI introduces the ranks. NCCL itself waits for ever, on the host and on
the GPU, so a thread looks for its errors and ends the job if no operation finishes for too long.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import Structure, byref, c_int, c_ubyte, c_uint32, c_void_p
from functools import cache
from typing import Any, NamedTuple

from insitu.collectives.world import join
from insitu.cuda.device import Device
from insitu.errors import Error
from insitu.hlo.groups import Groups

_TICK_SECONDS = 0.2
_IN_PROGRESS = 7  # the one status beside 0 that is no error


class UniqueId(Structure):
    _fields_ = (("bytes", c_ubyte * 128),)


class Channel(NamedTuple):
    """What needs a communicator of its own. No groups means all the ranks."""

    groups: Groups
    tag: int = 0


class Peers:
    def __init__(self, device: Device) -> None:
        self.device, self.world, self._nccl = device, join(), device.open_library("nccl")
        self.communicators: dict[Channel, c_void_p] = {}
        flags = device.driver.CU_MEMHOSTALLOC_PORTABLE | device.driver.CU_MEMHOSTALLOC_DEVICEMAP
        self._progress_address = int(device.call("cuMemHostAlloc", 4, flags))
        self._is_watching, self._last_progress = False, 0.0
        threading.Thread(target=self._watch, name="insitu NCCL watch", daemon=True).start()

    def call(self, function: str, *arguments: Any) -> None:
        """Through ctypes, for which a Python integer is a C `int`."""
        if status := getattr(self._nccl, function)(*arguments):
            raise Error(f"nccl reported an error ({function}: status {status})")

    def connect(self, channel: Channel) -> None:
        """All ranks do so together."""
        if channel not in self.communicators:
            groups, name = channel.groups or (tuple(range(self.world.size)),), UniqueId()
            members = self.world.subgroup(groups)
            if members.rank == 0:
                self.call("ncclGetUniqueId", byref(name))
            members.Bcast(name.bytes)
            made = c_void_p()
            self.call("ncclCommInitRank", byref(made), members.size, name, members.rank)
            self.communicators[channel] = made

    def report_progress(self, stream: int) -> None:
        """When the stream gets here, the GPU sets a word of the host's memory."""
        self.device.call("cuMemsetD32Async", self._progress_address, 1, 1, stream)

    @contextmanager
    def watched(self) -> Iterator[None]:
        self._last_progress, self._is_watching = time.monotonic(), True
        try:
            yield
        finally:
            self._is_watching = False

    def _watch(self) -> None:
        progress = c_uint32.from_address(self._progress_address)
        with self.world.fatal():
            while True:
                time.sleep(_TICK_SECONDS)
                if not self._is_watching:
                    continue
                if progress.value:
                    progress.value, self._last_progress = 0, time.monotonic()
                self._check_communicators()
                self.world.check_patience(time.monotonic() - self._last_progress)

    def _check_communicators(self) -> None:
        status = c_int()
        for communicator in list(self.communicators.values()):
            self.call("ncclCommGetAsyncError", communicator, byref(status))
            if status.value not in (0, _IN_PROGRESS):
                raise Error(f"NCCL failed with status {status.value}: has another rank died?")


@cache
def peers_of(device: Device) -> Peers:
    """The device must be current."""
    return Peers(device)
