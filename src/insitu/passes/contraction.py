"""Decides which products are rounded only once, together with the sum that takes them.

That is so only for a product that nothing else observes. Later passes compute some instructions
more than once, so the choice is made before them and noted on the product, as a number that its
copies inherit. In the end either every copy is contracted or none is.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count

from insitu.analysis.combiners import plain_opcode
from insitu.analysis.loops import state_size
from insitu.hlo import Builder, Computation, Instruction, Module
from insitu.hlo.attributes import IN_A_FOLD
from insitu.hlo.builder import build
from insitu.hlo.shape import F32, F64
from insitu.passes.editor import Editor

Path = list[Instruction]  # a product, any reshapes and negations of it, and what takes those
_SUMS = ("add", "subtract")


def choose_contractions(module: Module) -> None:
    loops = (x for each in module.computations for x in each.instructions if x.opcode == "loop")
    carried = {x.attrs["body"]: x.attrs["body"].parameters[: state_size(x)] for x in loops}
    numbers = count(IN_A_FOLD + 1)
    for computation in module.computations:
        offered = defaultdict[Instruction, list[Instruction]](list)
        for product, *_, taker in _private_products(computation):
            offered[taker].append(product)
        waits = _waits(computation, carried.get(computation, []))
        for taker, products in offered.items():
            if taker.opcode in _SUMS:
                max(products, key=waits.__getitem__).attrs["contraction"] = next(numbers)
            elif taker.opcode == "reduce" and plain_opcode(taker.attrs["to_apply"]) == "add":
                taker.attrs["to_apply"] = _contracting_sum(taker)
                for product in (x for x in products if x.shape.rank):
                    product.attrs["contraction"] = IN_A_FOLD


def sum_of_products(b: Builder, x: Instruction, y: Instruction, axes: Iterable[int]) -> Instruction:
    """What is left of a dot, whose products nothing can observe."""
    terms, zero = b.op("multiply", x, y, contraction=IN_A_FOLD), b.full(x.shape.with_dims(()), 0)
    return b.op("reduce", terms, zero, dimensions=tuple(axes), to_apply=_contracting_sum(terms))


def _contracting_sum(like: Instruction) -> Computation:
    scalars = [like.shape.with_dims(())] * 2
    return build(scalars, lambda b, xs: b.op("add", *xs, contraction=IN_A_FOLD), "add", like.origin)


def contract(module: Module) -> None:
    """Turn each chosen pair into a `multiply-add`."""
    paths = {path[0]: path for each in module.computations for path in _private_products(each)}
    copies = defaultdict[int, list[Path]](list)
    for computation in module.computations:
        for inst in computation.instructions:
            if inst.attrs.get("contraction", IN_A_FOLD) != IN_A_FOLD:
                copies[inst.attrs.pop("contraction")].append(paths.get(inst, [inst]))
    pairs = {
        path[-1]: path
        for group in copies.values()
        if all(path[-1].opcode in _SUMS for path in group)
        for path in group
    }
    for computation in module.computations if pairs else ():
        with Editor(computation) as b:
            for total in filter(pairs.__contains__, b.live(_SUMS)):
                b.become(total, _multiply_add(Builder(b.origin), pairs[total]))


def _private_products(computation: Computation) -> Iterator[Path]:
    users = computation.users()
    for inst in computation.instructions:
        if inst.opcode == "multiply" and inst.shape.dtype in (F32, F64):
            path = [inst]
            while len(users[path[-1]]) == 1:
                path += users[path[-1]]
                if path[-1].opcode not in ("reshape", "negate"):
                    yield path
                    break


def _waits(computation: Computation, state: list[Instruction]) -> dict[Instruction, int]:
    """How far each value is down a loop's recurrence, which contraction should shorten."""
    waits = dict.fromkeys(computation.instructions, 0)
    waits.update((x, 1) for x in state if x.shape.dtype.is_float)
    for inst in computation.instructions if state else ():
        if longest := max(map(waits.__getitem__, inst.operands), default=0):
            waits[inst] = longest + 1
    return waits


def _multiply_add(b: Builder, path: Path) -> Instruction:
    product, total = path[0], path[-1]
    side = total.operands.index(path[-2])
    signs = [1, -1 if total.opcode == "subtract" else 1]
    signs[side] *= (-1) ** sum(x.opcode == "negate" for x in path)
    operands = [
        *(b.reshape(x, total.shape.dims) for x in product.operands),
        total.operands[1 - side],
    ]
    return b.op("multiply-add", *operands, signs=(signs[side], signs[1 - side]))
