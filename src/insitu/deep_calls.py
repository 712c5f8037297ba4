"""Makes deep recursion, as in tracing and compiling, about a tenth faster.

CPython keeps frames in blocks of 16 KiB, and maps and unmaps one each time that a call crosses the
end of a block. A huge frame gets a huge block, the rest of which holds all the frames above it.
"""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_FRAME_WORDS = 1 << 16  # Blocks are powers of two, so as much again is left.


def call_with_room(function: Callable[[], T]) -> T:
    return function()


call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=_FRAME_WORDS)
