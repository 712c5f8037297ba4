"""The mark that says of a `jit` equation that insitu compiles it, and how.

The mark is in the equation's name, which each of JAX's transformations hands on. So the derivative
or the batched form of a marked function is marked too, and insitu needs no rules of its own for
them.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.mlir import ir

from insitu.options import DEFAULTS, Options

_MARKED = re.compile(r"insitu(?:\[(\w+)\])?((?:<\w+=\w+>)*)\((.*)\)((?: [^\s()]+)*)", re.DOTALL)
_OPTION = re.compile(r"<(\w+)=(\w+)>")
_HAS_STRICT_CALLEE, _MODULE_S_MARK = "insitu.strict_rounding", "insitu.mark"
_TICKETS = "insitu.tickets"


@dataclass(frozen=True)
class Mark:
    name: str
    mode: str = ""  # "error" or "strict", as `copies` says, or "timed" to profile
    options: Options = DEFAULTS
    positional: tuple[str, ...] = ()  # the names of the function's parameters

    def __str__(self) -> str:
        mode = f"[{self.mode}]" if self.mode else ""
        options = "".join(f"<{name}={value}>" for name, value in self.options.changed().items())
        return " ".join([f"insitu{mode}{options}({self.name})", *self.positional])

    @staticmethod
    def parse(text: str) -> Mark | None:
        if not (found := _MARKED.fullmatch(text)):
            return None
        options = Options(**dict(_OPTION.findall(found[2])))
        return Mark(found[3], found[1] or "", options, tuple(found[4].split()))


def plain_name(name: str) -> str:
    """Of a function, from any that JAX gives it or its module."""
    name = re.sub(r"[^\w.-]", "_", re.sub(r"^(jit|pmap)[(_]", "", name)).rstrip("_")
    return "<lambda>" if name == "_lambda" else name


def note_callee(module: Any, mark: Mark) -> None:
    """For a marked function that becomes part of another's MLIR module."""
    if mark.options.rounding == "strict":
        module.operation.attributes[_HAS_STRICT_CALLEE] = ir.UnitAttr.get()


def mark_module(module: Any, mark: Mark) -> None:
    """Says that insitu compiles the whole of it."""
    module.operation.attributes[_MODULE_S_MARK] = ir.StringAttr.get(str(mark))


def mark_of(module: Any) -> Mark | None:
    attributes = module.operation.attributes
    return Mark.parse(attributes[_MODULE_S_MARK].value) if _MODULE_S_MARK in attributes else None


def note_ticket(module: Any, ticket: int) -> None:
    """Of a program that the module calls."""
    module.operation.attributes[_TICKETS] = ir.DenseI64ArrayAttr.get([*tickets_of(module), ticket])


def tickets_of(module: Any) -> list[int]:
    attributes = module.operation.attributes
    return list(attributes[_TICKETS]) if _TICKETS in attributes else []


def options_for(module: Any, options: Options) -> Options:
    """A module has one way to round, so it rounds strictly if any function in it does."""
    is_strict = _HAS_STRICT_CALLEE in module.operation.attributes
    return replace(options, rounding="strict") if is_strict else options
