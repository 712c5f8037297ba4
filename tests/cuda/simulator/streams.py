"""Streams and events. Work waits in its queue until something needs it, so a missing wait shows."""

import threading
from collections import deque
from dataclasses import dataclass

from cuda.bindings.driver import CUstreamCaptureMode

from simulator.errors import require

GLOBAL = CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
RELAXED = CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


class Stream:
    def __init__(self, is_blocking):
        self.is_blocking = is_blocking  # whether it is ordered with the default stream
        self.queue, self.done = deque(), 0
        self.capture, self.frontier = None, []  # the graph being captured, and its last nodes
        self.mode, self.thread, self.is_spoilt = RELAXED, None, False  # of the capture

    def forbids_unsafe_calls(self, thread_mode):
        """Such as cuMemAlloc, to this thread."""
        if not self.capture or RELAXED in (self.mode, thread_mode):
            return False
        return self.thread == threading.get_ident() or self.mode == thread_mode == GLOBAL

    def mark(self):
        """Work that finishes everything which is in the queue now."""
        end = self.done + len(self.queue)

        def reach():
            while self.done < end:
                self.done += 1
                self.queue.popleft()()

        return reach

    def finish(self):
        require(not self.capture, "a capturing stream is waited for", "STREAM_CAPTURE_UNSUPPORTED")
        self.mark()()


@dataclass
class Event:
    reach: object = lambda: None
