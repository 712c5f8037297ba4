"""Instructions, computations and modules."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, KeysView, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from insitu.errors import Error
from insitu.hlo.attributes import CALLING, Attributes
from insitu.hlo.shape import Array, Shape, ShapeIndex

QUOTED_COLUMNS = 160


@dataclass(frozen=True, eq=False)
class Document:
    """The text that a module was parsed from."""

    name: str
    text: str = field(repr=False)


class Lines(NamedTuple):
    """The Python that made an instruction, each as file:line."""

    user: str | None = None
    library: str | None = None  # in an installed package that the user's line called


@dataclass(frozen=True, slots=True)
class Origin:
    """Where an instruction came from. Passes hand it on to the instructions they create."""

    document: Document
    offset: int
    lines: Lines = field(default_factory=Lines)

    @property
    def source(self) -> str | None:
        return self.lines.user or self.lines.library

    def called_from(self, caller: Origin | None) -> Origin:
        """JAX records only the innermost frames, and none for a function that it lowers once."""
        if self.lines.user or not caller or not caller.source:
            return self
        lines = Lines(caller.lines.user, self.lines.library or caller.lines.library)
        return Origin(self.document, self.offset, lines)

    @property
    def line(self) -> int:
        return self.document.text.count("\n", 0, self.offset) + 1

    def annotate(self, message: str) -> str:
        """The message behind file:line:column, above the line that it is about."""
        text = self.document.text
        start = text.rfind("\n", 0, self.offset) + 1
        shown = max(start, self.offset - QUOTED_COLUMNS // 2)
        quoted = text[shown : shown + QUOTED_COLUMNS].partition("\n")[0].rstrip()
        lines = [
            f"{self.document.name}:{self.line}:{self.offset - start + 1}: {message}",
            quoted,
            " " * (self.offset - shown) + "^",
        ]
        return "\n".join([*lines, f"from {self.source}"] if self.source else lines)


@dataclass(eq=False, slots=True, repr=False)
class Instruction:
    """One operation."""

    opcode: str
    shape: Shape
    operands: list[Instruction]
    attrs: Attributes
    name: str
    origin: Origin | None = None
    control_predecessors: tuple[Instruction, ...] = ()

    @property
    def called(self) -> Sequence[Computation]:
        """The computations that this instruction runs."""
        if CALLING.isdisjoint(self.attrs):
            return ()
        found: list[Computation] = []
        for value in self.attrs.values():
            if type(value) is Computation:
                found.append(value)
            elif type(value) is tuple and value and type(value[0]) is Computation:
                found += value
        return found

    @property
    def literal(self) -> Array:
        """The value of a constant."""
        return self.attrs["literal"]

    @property
    def source(self) -> str | None:
        return self.origin.source if self.origin else None

    def __repr__(self) -> str:
        return f"%{self.name} = {self.shape} {self.opcode}"


@dataclass(eq=False, slots=True, repr=False)
class Computation:
    """A function. Its instructions are in an order in which they can run."""

    name: str
    parameters: list[Instruction]
    instructions: list[Instruction]
    root: Instruction

    def users(self) -> dict[Instruction, list[Instruction]]:
        """Who uses each instruction: in order, and once for every use."""
        users: dict[Instruction, list[Instruction]] = {inst: [] for inst in self.instructions}
        for inst in self.instructions:
            for operand in inst.operands:
                users[operand].append(inst)
        return users

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclass(eq=False)
class Module:
    """A program. `aliases` gives, for an output, the donated parameter and the part it reuses."""

    name: str
    entry: Computation
    aliases: dict[ShapeIndex, tuple[int, ShapeIndex]] = field(default_factory=dict)
    attrs: dict[str, str] = field(default_factory=dict)
    # The arrays that a caller sees. Passes may give the entry other types with the same bytes.
    argument_shapes: list[Shape] = field(init=False)
    result_shapes: list[Shape] = field(init=False)

    def __post_init__(self) -> None:
        self.note_signature()

    def note_signature(self) -> None:
        self.argument_shapes = [leaf for p in self.entry.parameters for _, leaf in p.shape.leaves()]
        self.result_shapes = [leaf for _, leaf in self.entry.root.shape.leaves()]

    @property
    def computations(self) -> list[Computation]:
        """Every computation that the entry reaches, each after those that it calls."""
        return callees_first(self.entry)


def with_callees(attrs: Attributes, change: Callable[[Computation], Computation]) -> Attributes:
    """With another computation in place of each that they name."""

    def changed(value: object) -> object:
        if type(value) is tuple and value and type(value[0]) is Computation:
            return tuple(map(change, value))
        return change(value) if type(value) is Computation else value

    return cast(Attributes, {key: changed(value) for key, value in attrs.items()})


def instructions_under(*computations: Computation) -> Iterator[Instruction]:
    """Their own, and those of all that they call."""
    return (x for top in computations for each in callees_first(top) for x in each.instructions)


def callees_first(top: Computation) -> list[Computation]:
    def callees(computation: Computation) -> Iterator[Computation]:
        return (callee for inst in computation.instructions for callee in inst.called)

    order, seen, stack = [], {top}, [(top, callees(top))]
    while stack:
        callee = next(stack[-1][1], None)
        if callee is None:
            order.append(stack.pop()[0])
        elif callee not in seen:
            seen.add(callee)
            stack.append((callee, callees(callee)))
    return order


def reachable(
    roots: Iterable[Instruction], leaves: Container[Instruction] = ()
) -> KeysView[Instruction]:
    """The roots and what they are made from, up to and with the leaves. Nearer ones come first."""
    found = dict.fromkeys(roots)
    queue = list(found)
    for inst in queue:
        for operand in () if inst in leaves else inst.operands:
            if operand not in found:
                found[operand] = None
                queue.append(operand)
    return found.keys()


def in_order(
    wanted: Iterable[Instruction], needs: Callable[[Instruction], Sequence[Instruction]]
) -> list[Instruction]:
    """Those that are wanted, in turn, each after any that it needs and that have not come yet."""
    order: dict[Instruction, None] = {}
    waiting = set[Instruction]()
    for top in wanted:
        stack = [top]
        while stack:
            if missing := [x for x in needs(stack[-1]) if x not in order]:
                assert stack[-1] not in waiting, f"{stack[-1]} needs itself"
                waiting.add(stack[-1])
                stack += reversed(missing)
            else:
                order[stack.pop()] = None
    return list(order)


class HloError(Error):
    """An instruction is invalid, or insitu cannot compile it."""

    def __init__(self, inst: Instruction, message: str) -> None:
        message = f"%{inst.name} ({inst.opcode}): {message}"
        super().__init__(inst.origin.annotate(message) if inst.origin else message)
