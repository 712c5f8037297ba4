"""The table in which the handler finds a program.

XLA's side of a call can be stored and loaded again, when an address would lead to other code or to
none. So it holds a *ticket*: the number of a row, below a digest of the function. The row repeats
the ticket for as long as its program lives. A script gets the same tickets each time that it runs,
so JAX's own cache can serve the programs around them.
"""

from __future__ import annotations

import itertools
import os
import weakref
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from insitu.errors import Error
from insitu.executable import Executable

TICKET, ADDRESS, CONTEXT, DONATES, ROW_WORDS = range(5)
ROWS = 1 << 18
TABLE = np.zeros((ROWS, ROW_WORDS), np.int64)  # Pages that are never used take no memory.
NO_TICKET = -(10**17)  # As text it is as long as every ticket.

_LEAST_TICKET = 1 << 62
_new_rows = itertools.count()
_free_rows: list[int] = []
_by_ticket: weakref.WeakValueDictionary[int, Compiled] = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Compiled:
    """A program in the table, which it leaves when it is freed.

    It goes among the host callbacks of the XLA program that calls it, and is itself never called.
    XLA keeps those for exactly as long as that program, and runs a program that has any on the
    calling thread. JAX keeps it too, and would pickle it with that program.
    """

    name: str
    executable: Executable
    kept: Any = None  # what the code needs to have kept alive
    ticket: int = NO_TICKET

    def enter(self, address: int, donates: bool, context: int = 0) -> None:
        """Gives it a ticket. `donates` is of the program around it."""
        try:
            row = _free_rows.pop()
        except IndexError:
            row = next(_new_rows)
        if row >= ROWS:
            raise Error(f"more than {ROWS:,} compiled functions are alive: call jax.clear_caches()")
        # A module has only the numbers of its callbacks, so one with any is like no other.
        digest = os.urandom(8) if self.executable.host.callbacks else self.executable.key
        self.ticket = _LEAST_TICKET + int.from_bytes(digest) * ROWS % _LEAST_TICKET + row
        TABLE[row], _by_ticket[self.ticket] = (self.ticket, address, context, donates), self
        weakref.finalize(self, _remove, row).atexit = False

    def __call__(self) -> None:
        raise NotImplementedError

    def __reduce__(self) -> NoReturn:
        raise Error(
            f"an executable that calls insitu's {self.name} cannot be serialised, as that code is"
            " only in this process: store a jax.export of the function, and give its `call` to"
            " insitu.jit"
        )


def with_ticket(ticket: int) -> Compiled:
    return _by_ticket[ticket]


def _remove(row: int) -> None:
    TABLE[row] = -1
    _free_rows.append(row)
