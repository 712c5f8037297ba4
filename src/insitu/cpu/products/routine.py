"""Runs a kOutput fusion: finds the product's operands, and shares its units among threads."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from insitu.analysis.access import can_share_buffer
from insitu.analysis.views import View
from insitu.codegen.elemental import Elements
from insitu.codegen.index import Affine, Index
from insitu.codegen.kernel import emit_at, iteration_dims
from insitu.codegen.memory import Memory
from insitu.codegen.places import offset_of
from insitu.codegen.target import Target
from insitu.codegen.values import POINTER, Value
from insitu.cpu.launch import (
    TASKS_PER_THREAD,
    Draft,
    Routine,
    Share,
    Site,
    draft,
    launch,
)
from insitu.cpu.loops import FusionArguments, emit_loop_kernel
from insitu.cpu.products.blocking import Blocking, Result, choose_blocking, pieces
from insitu.cpu.products.contraction import contraction_of
from insitu.cpu.products.nest import Arrays, Nest
from insitu.cpu.products.tiling import choose_tiling
from insitu.cpu.support import LINE
from insitu.hlo import Computation, Instruction
from insitu.hlo.ir import reachable
from insitu.hlo.ops import PRODUCTS
from insitu.hlo.shape import PRED


@dataclass(frozen=True)
class _Product:
    hero: Instruction  # the product, or its transpose
    views: list[View]  # of a and b
    blocking: Blocking
    staged: dict[Instruction, int]  # where in the scratch space each array that must be made is
    scratch_bytes: int


def _plan(fusion: Instruction, target: Target) -> _Product | None:
    """None for the odd product that is left to a plain loop."""
    steps = fusion.called[0].instructions
    hero = next(inst for inst in steps if inst.opcode in PRODUCTS)
    if hero.shape.dtype is PRED or not all(x.shape.size for x in (hero, *hero.operands)):
        return None
    hero = next((x for x in steps if x.opcode == "transpose" and hero in x.operands), hero)
    contraction, views = contraction_of(hero)
    cycles, tiling = choose_tiling(contraction, target)
    blocking = choose_blocking(tiling, target, cycles, _result(fusion, hero), target.threads)
    views, staged, size = views[::-1] if tiling.swapped else views, {}, blocking.scratch_bytes
    for base in dict.fromkeys(view.base for view in views if view.base.opcode != "parameter"):
        staged[base] = size
        size += pieces(base.shape.bytes, LINE) * LINE
    return _Product(hero, views, blocking, staged, size)


def _unshaped(inst: Instruction) -> Instruction:
    while inst.opcode == "reshape":
        inst = inst.operands[0]
    return inst


def _addend(fusion: Instruction, hero: Instruction) -> int | None:
    """The number of the operand to which the product is added, if that is all that is done."""
    body = fusion.called[0]
    root = _unshaped(body.root)
    terms = [_unshaped(x) for x in root.operands] if root.opcode == "add" else []
    others = (n for n, x in enumerate(body.parameters) if x in terms and hero in terms)
    return next(others, None)


def _result(fusion: Instruction, hero: Instruction) -> Result:
    """It is free if it has room for the sums, and is not an operand that is still needed."""
    is_shared = any(can_share_buffer(fusion, n) for n in range(len(fusion.operands)))
    if fusion.called[0].root.opcode == "pad":
        return Result.TAKEN
    if fusion.shape.dtype is hero.shape.dtype and not is_shared:
        return Result.FREE
    return Result.TAKEN if _addend(fusion, hero) is None else Result.ADDEND


def _scratch_size(fusion: Instruction, target: Target) -> int:
    product = _plan(fusion, target)
    return product.scratch_bytes if product else 0


def _emit(site: Site) -> None:
    """Equal layers share one plan and one kernel."""
    arguments, known = FusionArguments(site), site.f.unit.drafts
    pointers = [*arguments.pointers, site.scratch or site.f.constant(POINTER, 0)]
    key = arguments.key, *(x for x in site.instruction.attrs.items() if x[1] is not arguments.body)
    if key not in known:
        product = _plan(site.instruction, site.f.target)
        known[key] = product and (site.instruction, product, _draft(product, arguments, pointers))
    if not known[key]:
        return emit_loop_kernel(site)
    first, product, kernel = known[key]
    for base, offset in product.staged.items():
        _stage(replace(site, instruction=first), base, offset)
    if arguments.body.root.opcode == "pad":
        _fill_border(arguments)
    kernel.launch(site.f, pointers, math.prod(product.blocking.unit_dims))


def _draft(product: _Product, arguments: FusionArguments, pointers: list[Value]) -> Draft:
    unit, threads = arguments.site.f.unit, product.blocking.threads
    tasks = threads * (TASKS_PER_THREAD if threads == unit.target.threads else 1)

    def kernel(share: Share) -> None:
        _emit_units(product, arguments, share)
        share.f.cycles = tasks * unit.target.task_cycles

    return draft(unit, pointers, math.prod(product.blocking.unit_dims), kernel, threads > 1)


def _fill_border(arguments: FusionArguments) -> None:
    pad = arguments.body.root
    dims = pad.shape.dims

    def kernel(share: Share) -> None:
        f, (e, (result,)) = share.f, arguments.bind(share)
        filler, lanes = e.scalar(pad.operands[1]), f.target.lanes(pad.shape.dtype)
        for axis, p in enumerate(pad.attrs["padding"]):
            outer, inner = math.prod(dims[:axis]), math.prod(dims[axis + 1 :])
            for first, count in ((0, p.low), (dims[axis] - p.high, p.high)):
                if step := math.gcd(count * inner, lanes) * bool(count):
                    with f.loop(0, outer) as m, f.loop(0, count * inner // step) as n:
                        at = (m.index * dims[axis] + first) * inner + n.index * step
                        f.store(result.pointer.offset(at, pad.shape.dtype), filler.spread(step))

    launch(arguments.site.f, arguments.pointers, 1, kernel)


def _stage(site: Site, base: Instruction, offset: int) -> None:
    """Compute an operand that is not a strided view of any array."""
    assert site.scratch
    fusion, body = site.instruction, site.instruction.called[0]
    needed = reachable([base, *body.parameters])
    part = Computation(
        body.name, body.parameters, [x for x in body.instructions if x in needed], base
    )
    alone = replace(fusion, shape=base.shape, attrs={"kind": "kLoop", "calls": part})
    emit_loop_kernel(Site(site.f, alone, site.operands, [site.scratch.offset(offset)], None))


def _emit_units(product: _Product, arguments: FusionArguments, share: Share) -> None:
    f, blocking, root = share.f, product.blocking, arguments.body.root
    e, results = arguments.bind(share)
    scratch = share.arguments[-1]

    def epilogue(at: Affine, sums: Value) -> None:
        e.provide(product.hero, Index(product.hero.shape.dims, at), sums)
        if root.opcode != "pad":
            return emit_at(e, root, Index(iteration_dims(root), at), results)
        index = Index(root.operands[0].shape.dims, at)
        axes = (x + p.low for x, p in zip(index.axes(f), root.attrs["padding"], strict=True))
        results[0].store(Index.at(root.shape.dims, axes).linear, e.at(root.operands[0], index))

    mine = scratch.offset(
        share.slot(blocking.threads) * sum(blocking.scratch_parts), blocking.tiling.dtype
    )
    a, b = (_start_of(view, e, product.staged, scratch) for view in product.views)
    site, addend = arguments.site, _addend(arguments.site.instruction, product.hero)
    adds = blocking.is_direct and addend is not None and site.operands[addend] is site.results[0]
    is_complete = adds or (blocking.is_direct and _unshaped(root) is product.hero)
    arrays = Arrays(a, b, results[0].pointer, mine, adds)
    if is_complete and blocking.tiling.is_general:  # What is left is a few calls to long kernels.
        f.attributes += " noinline optnone"
    nest = Nest(blocking, arrays, None if is_complete else epilogue)
    with f.loop(share.begin, share.end) as unit:
        nest.run_unit(Affine.of(unit.index, share.units - 1))


def _start_of(view: View, e: Elements, staged: dict[Instruction, int], scratch: Value) -> Value:
    base = view.base
    memory = Memory(scratch.offset(staged[base]), base.shape) if base in staged else e.sources[base]
    assert isinstance(memory, Memory)
    return memory.address(offset_of(view, e.scalar))


PRODUCT = Routine(_emit, _scratch_size)
