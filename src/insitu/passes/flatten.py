"""Puts a module in normal form, by inlining calls and taking tuples apart.

Control edges are dropped. They always point backwards in the text, and the only order that a
program can observe, that of its effects, stays the order of the text.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from insitu.hlo import Builder, Computation, Instruction, Module, Shape
from insitu.hlo.attributes import Attributes, Notes
from insitu.hlo.indexing import branches_of
from insitu.hlo.ir import Origin, with_callees
from insitu.hlo.ops import INEXACT
from insitu.hlo.printer import fingerprint
from insitu.hlo.shape import tuple_shape
from insitu.passes.layouts import expand_bitcast

Tree = Any  # an instruction that gives an array, or a tuple of trees

_HINTS = ("sharding", "frontend_attributes", "backend_config", "statistics", "origin")
_DROPPED = {*_HINTS, "output_to_operand_aliasing", *Notes.__optional_keys__}


def flatten(module: Module) -> None:
    """The entry's parameters and results become the leaves of the ones that it had."""
    entry = module.entry
    inputs = [(n, at) for n, p in enumerate(entry.parameters) for at, _ in p.shape.leaves()]
    numbers = {leaf: number for number, leaf in enumerate(inputs)}
    outputs = {at: number for number, (at, _) in enumerate(entry.root.shape.leaves())}
    module.aliases = {(outputs[at],): (numbers[leaf], ()) for at, leaf in module.aliases.items()}
    module.entry = _Flattener().computation(entry, as_tuple=True)


def _leaves(tree: Tree) -> list[Instruction]:
    return [x for part in tree for x in _leaves(part)] if isinstance(tree, tuple) else [tree]


def _assemble(shape: Shape, leaves: Iterator[Instruction]) -> Tree:
    if shape.is_tuple:
        return tuple(_assemble(element, leaves) for element in shape.elements)
    return next(leaves)


def _parameters(b: Builder, like: Instruction) -> Tree:
    b.origin = like.origin
    return _assemble(like.shape, (b.parameter(s, like.name) for _, s in like.shape.leaves()))


def _behind_barrier(b: Builder, x: Instruction) -> Instruction:
    """Only floats are rounded, and only those that a gradient keeps are worth computing twice."""
    return b.op("opt-barrier", x) if x.shape.dtype.kind in INEXACT else x


def _literals(value: Any) -> list[Any]:
    return [x for part in value for x in _literals(part)] if isinstance(value, tuple) else [value]


class _Flattener:
    def __init__(self) -> None:
        self.by_text: dict[str, Computation] = {}
        self.by_original: dict[Computation, Computation] = {}

    def computation(
        self, original: Computation, as_tuple: bool, caller: Origin | None = None
    ) -> Computation:
        b = Builder()
        arguments, b.origin = [_parameters(b, p) for p in original.parameters], caller
        return self.finish(b, original, arguments, as_tuple)

    def finish(
        self, b: Builder, original: Computation, arguments: Sequence[Tree], as_tuple: bool
    ) -> Computation:
        results = _leaves(self.inline(b, original, arguments))
        b.origin = original.root.origin
        root = b.op("tuple", *results) if as_tuple or len(results) != 1 else results[0]
        return b.finish(root, original.name)

    def scalar_function(self, original: Computation) -> Computation:
        """Equal reducers become one, so that equal reductions can be seen to be equal."""
        if original not in self.by_original:
            flat = self.computation(original, as_tuple=False)
            self.by_original[original] = self.by_text.setdefault(fingerprint(flat), flat)
        return self.by_original[original]

    def inline(self, b: Builder, computation: Computation, arguments: Sequence[Tree]) -> Tree:
        values = dict(zip(computation.parameters, arguments, strict=True))
        caller = b.origin
        for inst in computation.instructions:
            if inst not in values:
                b.origin = inst.origin.called_from(caller) if inst.origin else caller
                values[inst] = self.instruction(b, inst, [values[o] for o in inst.operands])
        return values[computation.root]

    def instruction(self, b: Builder, inst: Instruction, given: list[Tree]) -> Tree:
        opcode = inst.opcode
        if opcode == "tuple":
            return tuple(given)
        if opcode == "get-tuple-element":
            return given[0][inst.attrs["index"]]
        if opcode in ("call", "fusion"):
            return self.inline(b, inst.called[0], given)
        if opcode == "opt-barrier":
            return _assemble(inst.shape, (_behind_barrier(b, x) for x in _leaves(given[0])))
        if opcode in ("copy", "domain", "add-dependency"):
            return given[0]
        if opcode == "bitcast":
            return expand_bitcast(b, given[0], inst.operands[0].shape, inst.shape)
        if opcode == "constant" and inst.shape.is_tuple:
            return _assemble(
                inst.shape, (b.constant(np.asarray(x)) for x in _literals(inst.literal))
            )
        if opcode == "select" and inst.shape.is_tuple:
            pairs = zip(_leaves(given[1]), _leaves(given[2]), strict=True)
            return _assemble(inst.shape, (b.select(given[0], x, y) for x, y in pairs))
        shape, operands = inst.shape, _leaves(tuple(given))
        if opcode in ("while", "loop"):
            opcode, shape = "loop", tuple_shape([shape])
            condition = self.computation(inst.attrs["condition"], False, b.origin)
            body = self.computation(inst.attrs["body"], True, b.origin)
            attrs = Attributes(condition=condition, body=body)
        elif opcode in ("conditional", "case"):
            opcode, shape = "case", tuple_shape([shape])
            attrs = {"branch_computations": tuple(self.branches(inst, b.origin))}
        else:
            dropped = Notes.__optional_keys__ if opcode == "custom-call" else _DROPPED
            kept = {key: value for key, value in inst.attrs.items() if key not in dropped}
            attrs = with_callees(cast(Attributes, kept), self.scalar_function)
        if shape.is_tuple:
            shape = tuple_shape(leaf for _, leaf in shape.leaves())
        flat = b.add(Instruction(opcode, shape, operands, attrs, inst.name, b.origin))
        return _assemble(inst.shape, iter(b.elements(flat)))

    def branches(self, inst: Instruction, caller: Origin | None) -> Iterator[Computation]:
        for n, branch in enumerate(branches_of(inst)):
            b = Builder()
            every, b.origin = [_parameters(b, operand) for operand in inst.operands[1:]], caller
            yield self.finish(b, branch, every if inst.opcode == "case" else [every[n]], True)
