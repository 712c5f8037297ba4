"""The table in which the handler finds a program.

XLA's side of a call can be stored and loaded again, when an address would lead to other code or to
none. So it holds a *ticket*: the number of a row, below a digest of the function. The row repeats
the ticket for as long as its program lives. A script gets the same tickets each time that it runs,
so JAX's own cache can serve the programs around them.
"""

from __future__ import annotations

import hashlib
import itertools
import weakref

import numpy as np

from insitu.errors import Error

TICKET, ADDRESS, DONATES, ROW_WORDS = range(4)
ROWS = 1 << 18
TABLE = np.zeros((ROWS, ROW_WORDS), np.int64)  # Pages that are never used take no memory.

_new_rows = itertools.count()
_free_rows: list[int] = []


def enter(owner: object, function: bytes, address: int, donates: bool) -> int:
    """Gives a ticket that is good while `owner` lives. `donates` is of the program around it."""
    try:
        row = _free_rows.pop()
    except IndexError:
        row = next(_new_rows)
    if row >= ROWS:
        raise Error(f"more than {ROWS:,} compiled functions are alive: call jax.clear_caches()")
    digest = int.from_bytes(hashlib.sha256(function).digest())
    ticket = (1 + digest % (2**63 // ROWS - 1)) * ROWS + row
    TABLE[row] = ticket, address, donates
    weakref.finalize(owner, _remove, row).atexit = False
    return ticket


def _remove(row: int) -> None:
    TABLE[row] = -1
    _free_rows.append(row)
