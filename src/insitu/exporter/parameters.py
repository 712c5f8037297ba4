"""The pointers that an exported function takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from insitu.hlo import Shape
from insitu.hlo.shape import TOKEN
from insitu.memory.buffers import Space
from insitu.runtime.program import Program


@dataclass(frozen=True)
class Leaf:
    number: int  # among the arguments' leaves, or among the results'
    name: str  # as the user has it
    shape: Shape


@dataclass(frozen=True)
class Parameter:
    """It has both leaves if the argument is donated."""

    argument: Leaf | None
    result: Leaf | None

    @property
    def first(self) -> Leaf:
        leaf = self.argument or self.result
        assert leaf
        return leaf


def parameters_of(
    program: Program, argument_names: Sequence[str], result_names: Sequence[str]
) -> list[Parameter]:
    """Those of the arguments, and then those of the other results. A token has none."""
    arguments = _leaves(program.module.argument_shapes, argument_names, "argument")
    results = dict(enumerate(_leaves(program.module.result_shapes, result_names, "result")))
    parameters = [
        Parameter(leaf, results.pop(buffer.number) if buffer.space is Space.RESULT else None)
        for leaf, buffer in zip(arguments, program.assignment.arguments, strict=True)
    ]
    parameters += [Parameter(None, leaf) for leaf in results.values()]
    return [parameter for parameter in parameters if parameter.first.shape.dtype is not TOKEN]


def _leaves(shapes: Sequence[Shape], names: Sequence[str], kind: str) -> list[Leaf]:
    """The names may run out."""
    numbered = [f"{kind}[{n}]" if len(shapes) > 1 else kind for n in range(len(names), len(shapes))]
    return list(map(Leaf, range(len(shapes)), [*names, *numbered], shapes))
