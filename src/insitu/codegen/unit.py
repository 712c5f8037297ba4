"""An LLVM module as text. No name from the user's module ever reaches it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from insitu.codegen.target import Target
from insitu.hlo.shape import Array

if TYPE_CHECKING:
    from insitu.codegen.function import Function


class Unit:
    def __init__(self, target: Target) -> None:
        self.target, self.header = target, f'target triple = "{target.triple}"'
        self.declarations: dict[str, str] = {}
        self.definitions: list[str] = []
        self.stack_depths: dict[str, int] = {}  # the stack of each function and those it calls
        self.stack_bytes = self.worker_stack_bytes = 0  # the deepest, of any and of a task
        self.helpers: dict[str, Function] = {}  # defined only once something defined calls them
        self.drafts: dict[Hashable, Any] = {}  # what emitters chose, for equal work that follows
        self.loop_count = 0
        self.pace: str | None = None  # the global that times the loop being written, on the CPU
        self._defined_helpers: set[str] = set()
        self._names: dict[str, str] = {}

    def define(self, f: Function, name: str | None = None, prefix: str = "") -> str:
        """Add a function and return its name. Unnamed ones are internal, and equal ones merge."""
        text = f.text()
        if name is None and text in self._names:
            return self._names[text]
        if name is None:
            name = self._names[text] = f"f{len(self._names)}"
            prefix = f"internal {prefix}"
        self.declarations[name] = ""
        self.definitions.append(f"define {prefix} {f.return_type} @{name}{text}")
        self.stack_depths[name] = f.stack_bytes + f.callee_stack_bytes
        self.stack_bytes = max(self.stack_bytes, self.stack_depths[name])
        for helper in f.helpers:
            if helper not in self._defined_helpers:
                self._defined_helpers.add(helper)
                self.define(self.helpers[helper], helper, "internal")
        return name

    def table(self, array: Array) -> str:
        """The name of a global that holds this array."""
        data = array.tobytes()
        escaped = "\\" + data.hex("\\") if data else ""
        text = f'[{len(data)} x i8] c"{escaped}", align 64'
        if text not in self._names:
            self._names[text] = f"t{len(self._names)}"
            self.definitions.append(f"@{self._names[text]} = internal constant {text}")
        return self._names[text]

    def text(self) -> str:
        return "\n".join(
            [self.header, *filter(None, self.declarations.values()), *self.definitions]
        )
