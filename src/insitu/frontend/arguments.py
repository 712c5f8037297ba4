"""Names a module's parameters as the caller of the function knows them.

A module also takes tokens and closed-over arrays, has a parameter for each leaf of a pytree, and
has none for what is static or unused. So its numbers are not those of `donate_argnums`.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from insitu.report.facts import Argument

_CLOSED_OVER = Argument("a closed-over array", is_closed_over=True)
_UNNAMED = Argument("one of the arguments")  # JAX drops all names in `grad`, or given a reference.
_PATH = re.compile(r"(\w*)(?:\[(\d+)\])?")


def positional_names(fn: Callable[..., Any]) -> tuple[str, ...]:
    """The last may have a star."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return ()
    positional = (each for each in parameters if each.kind <= each.VAR_POSITIONAL)
    return tuple("*" * (each.kind is each.VAR_POSITIONAL) + each.name for each in positional)


def arguments_of(jaxpr: Any, positional: Sequence[str], leading: int) -> list[Argument]:
    """`leading` counts the tokens and the constants that come before the jaxpr's own inputs."""
    paths = jaxpr.jaxpr.debug_info.safe_arg_names(len(jaxpr.in_avals))
    own = [_argument(path, positional) if any(paths) else _UNNAMED for path in paths]
    return [_CLOSED_OVER] * leading + own


def _argument(path: str | None, positional: Sequence[str]) -> Argument:
    if not path or not (start := _PATH.match(path)):
        return _CLOSED_OVER
    name, index = start.groups()
    if name in positional:
        return Argument(f"argument {positional.index(name)} ({path})")
    if index and f"*{name}" in positional:
        return Argument(f"argument {len(positional) - 1 + int(index)} ({path})")
    return Argument(f"argument {path}")
