"""The libraries' bindings and handles, and what one program's plans own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

from insitu.cuda.device import Allocation, Device

WORKSPACE_ALIGNMENT = 256


class _Shared:
    """What the sessions of a device share, since a handle takes 0.1 s and megabytes to make."""

    def __init__(self) -> None:
        self.handles: dict[str, int] = {}
        self.lock = threading.RLock()  # A handle has one stream and one workspace at a time.


_SHARED: WeakKeyDictionary[Device, _Shared] = WeakKeyDictionary()


class Session:
    """Hold `lock` and set `stream` to use it. It must outlive the graphs captured through it."""

    def __init__(self, device: Device) -> None:
        shared = _SHARED.setdefault(device, _Shared())
        self.device, self.library, self.stream = device, device.open_library, 0
        self.lock, self._handles = shared.lock, shared.handles
        self._overflow: dict[tuple[int, int], Allocation] = {}

    def handle(self, name: str) -> int:
        """A library's handle, on this session's stream."""
        library = self.library(name)
        if name not in self._handles:
            self._handles[name] = library.create_handle() if name == "cudnn" else library.create()
        if name != "cublasLt":  # Each of its calls takes a stream.
            library.set_stream(self._handles[name], self.stream)
        return self._handles[name]

    def own(self, thing: int, destroy: Callable[[int], None]) -> int:
        """Returns `thing`, which is destroyed when the session is gone."""
        self.device.when_gone(self, partial(destroy, thing))
        return thing

    def workspace(self, address: int, offered: int, needed: int) -> int:
        """The arena's workspace, or memory outside it where a library asks for more than that."""
        skipped = -address % WORKSPACE_ALIGNMENT
        if skipped + needed <= offered:
            return address + skipped
        if (address, needed) not in self._overflow:
            self._overflow[address, needed] = Allocation(self.device, needed)
        return self._overflow[address, needed].address
