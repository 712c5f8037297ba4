"""HLO to HLO. Each pass is a function that edits a module in place.

`flatten` comes first, and every later pass keeps its *normal form*:

- There are no calls, and control flow is `loop` and `case`, each with bodies of its own.
- Parameters are arrays. The entry, each loop body and each branch return a `tuple` of arrays.
- Any other tuple is the result of one instruction, and is used only by `get-tuple-element`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from insitu.hlo import Module


class Pass(NamedTuple):
    name: str
    run: Callable[[Module], None]
    is_optional: bool  # Without it a program is slower or larger, but still right.


def required(run: Callable[..., None], *settings: Any) -> Pass:
    return Pass(run.__name__, lambda module: run(module, *settings), False)


def optional(run: Callable[..., None], *settings: Any) -> Pass:
    return required(run, *settings)._replace(is_optional=True)
