"""A module to HLO text."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

from insitu.hlo import spellings
from insitu.hlo.ir import Computation, Instruction, Module, callees_first
from insitu.hlo.literals import format_literal
from insitu.hlo.ops import OPS
from insitu.hlo.shape import Shape

Names = dict[Any, str]


def format_module(module: Module) -> str:
    header = dict(module.attrs)
    if module.aliases:
        header["input_output_alias"] = spellings.format_aliasing(tuple(module.aliases.items()))
    computations = module.computations
    names = _unique_names(computations)
    parts = [f"HloModule {module.name}" + "".join(f", {k}={v}" for k, v in header.items())]
    for computation in computations:
        local = _unique_names(computation.instructions)
        lines = [f"{'ENTRY ' * (computation is module.entry)}{names[computation]} {{"]
        for inst in computation.instructions:
            text = _format_instruction(inst, local, names) + _format_source(inst.source)
            lines.append(f"  {'ROOT ' * (inst is computation.root)}{text}")
        parts.append("\n".join([*lines, "}"]))
    return "\n\n".join(parts) + "\n"


def fingerprint(top: Computation) -> str:
    """A text that is equal for computations that differ only in names and sources."""
    computations = callees_first(top)
    names = {computation: str(n) for n, computation in enumerate(computations)}
    lines = []
    for computation in computations:
        local = {inst: str(n) for n, inst in enumerate(computation.instructions)}
        lines += [_identify(inst, local, names) for inst in computation.instructions]
        lines.append(local[computation.root])
    return "\n".join(lines)


def _identify(inst: Instruction, local: Names, computations: Names) -> str:
    """Printing a large constant would take seconds."""
    if inst.opcode == "constant" and not inst.shape.is_tuple:
        return f"{inst.shape} {hashlib.sha256(inst.literal.tobytes()).hexdigest()}"
    return _format_instruction(inst, local, computations)


def _unique_names(things: Iterable[Computation | Instruction]) -> Names:
    names: Names = {}
    taken: set[str] = set()
    for thing in things:
        name = thing.name
        while name in taken:
            name = f"{name}.{len(names)}"
        taken.add(name)
        names[thing] = name
    return names


def _format_shape(shape: Shape) -> str:
    if shape.is_tuple:
        return f"({', '.join(map(_format_shape, shape.elements))})"
    return str(shape) + (spellings.format_ints(shape.layout) if shape.layout else "")


def _format_instruction(inst: Instruction, local: Names, computations: Names) -> str:
    inside = ", ".join(local[operand] for operand in inst.operands)
    defaults, trailing = OPS[inst.opcode].defaults, []
    for key, value in inst.attrs.items():
        if key == "literal":
            inside = format_literal(value)
        elif key == "number":
            inside = str(value)
        elif (key, value) not in defaults.items():
            trailing.append(f", {key}={_format_attribute(key, value, computations)}")
    if inst.control_predecessors:
        earlier = ", ".join(local[other] for other in inst.control_predecessors)
        trailing.append(f", control-predecessors={{{earlier}}}")
    return f"{local[inst]} = {_format_shape(inst.shape)} {inst.opcode}({inside}){''.join(trailing)}"


def _format_attribute(key: str, value: Any, computations: Names) -> str:
    if key in spellings.COMPUTATION_ATTRIBUTES:
        return computations[value]
    if key in spellings.COMPUTATION_LIST_ATTRIBUTES:
        return "{" + ", ".join(computations[each] for each in value) + "}"
    return spellings.SPELLINGS[key].format(value) if key in spellings.SPELLINGS else str(value)


def _format_source(source: str | None) -> str:
    if source is None:
        return ""
    file, _, line = source.rpartition(":")
    escaped = file.encode().decode("latin-1").encode("unicode_escape").decode().replace('"', '\\"')
    return f', metadata={{source_file="{escaped}" source_line={line}}}'
