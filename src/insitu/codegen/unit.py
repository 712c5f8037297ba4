"""An LLVM module as text. No name from the user's module ever reaches it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, Protocol

from insitu.codegen.target import Target
from insitu.hlo.shape import Array


class Definition(Protocol):
    """A function that has been written."""

    return_type: str
    cycles: float
    stack_bytes: int
    callee_stack_bytes: int

    @property
    def helpers(self) -> Iterable[str]: ...

    def text(self) -> str: ...


class Unit:
    def __init__(self, target: Target) -> None:
        self.target, self.header = target, f'target triple = "{target.triple}"'
        self.declarations: dict[str, str] = {}
        self.definitions: list[str] = []
        self.stack_depths: dict[str, int] = {}  # the stack of each function and those it calls
        self.stack_bytes = self.worker_stack_bytes = 0  # the deepest, of any and of a task
        self.helpers: dict[str, Definition] = {}  # defined only once something defined calls them
        self.drafts: dict[Hashable, Any] = {}  # what emitters chose, for equal work that follows
        self.loop_count = 0
        self.tuned_loop: str | None = (
            None  # the global that times the loop being written, on the CPU
        )
        self.is_quick = False  # whether what is defined now is not worth optimising
        self._names: dict[str, str] = {}

    def define(self, f: Definition, name: str | None = None, prefix: str = "") -> str:
        """Add a function and return its name. Unnamed ones are internal, and equal ones merge."""
        text, is_helper = f.text(), prefix == "internal"
        if name is None:
            name, prefix = self.name_for("f", text), f"internal {prefix}"
            if name in self.stack_depths:
                return name
        self.declarations[name] = ""
        self.stack_depths[name] = f.stack_bytes + f.callee_stack_bytes
        self.stack_bytes = max(self.stack_bytes, self.stack_depths[name])
        for helper in f.helpers:
            if helper not in self.stack_depths:
                self.define(self.helpers[helper], helper, "internal")
        self.add(name, f"define {prefix} {f.return_type} @{name}{text}", is_helper)
        return name

    def table(self, array: Array) -> str:
        """The name of a global that holds this array."""
        data = array.tobytes()
        escaped = "\\" + data.hex("\\") if data else ""
        text = f'[{len(data)} x i8] c"{escaped}", align 64'
        if (name := self.name_for("t", text)) not in self.declarations:
            self.declarations[name] = ""
            self.add(name, f"@{name} = internal constant {text}")
        return name

    def name_for(self, letter: str, text: str) -> str:
        return self._names.setdefault(text, f"{letter}{len(self._names)}")

    def add(self, name: str, text: str, is_helper: bool = False) -> None:
        """The definition of a function or of a global."""
        self.definitions.append(text)

    def text(self) -> str:
        return "\n".join(
            [self.header, *filter(None, self.declarations.values()), *self.definitions]
        )
