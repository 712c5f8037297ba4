"""Names a module's parameters as the caller of the function knows them.

A module also takes tokens and closed-over arrays, has a parameter for each leaf of a pytree, and
has none for what is static or unused. So its numbers are not those of `donate_argnums`.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from insitu.report.facts import Argument

_PATH = re.compile(r"(\w*)(?:\[(\d+)\])?")


def positional_names(fn: Callable[..., Any]) -> tuple[str, ...]:
    """The last may have a star."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return ()
    positional = (each for each in parameters if each.kind <= each.VAR_POSITIONAL)
    return tuple("*" * (each.kind is each.VAR_POSITIONAL) + each.name for each in positional)


def arguments_of(paths: Sequence[str | None], positional: Sequence[str]) -> list[Argument]:
    """None is for a token or a constant. JAX drops all names in `grad`, or given a reference."""
    from insitu.report.facts import Argument  # Only a report waits for this import.

    def argument(path: str | None) -> Argument:
        if path is not None and not has_names:
            return Argument("one of the arguments")
        if not path or not (start := _PATH.match(path)):
            return Argument("a closed-over array", is_closed_over=True)
        name, index = start.groups()
        if name in positional:
            return Argument(f"argument {positional.index(name)} ({path})")
        if index and f"*{name}" in positional:
            return Argument(f"argument {len(positional) - 1 + int(index)} ({path})")
        return Argument(f"argument {path}")

    has_names = any(paths)
    return list(map(argument, paths))
