"""JAX's LAPACK calls: generated loops for middling matrices, and the library for the rest."""

from __future__ import annotations

import math
from collections.abc import Callable

from insitu.codegen.target import Target
from insitu.cpu.launch import Routine, Share, Site, launch
from insitu.cpu.linalg.batches import emit_across_lanes, runs_across_lanes
from insitu.cpu.linalg.factors import emit_cholesky, emit_lu
from insitu.cpu.linalg.layout import lay_out_calls
from insitu.cpu.linalg.library import LibraryCall
from insitu.cpu.linalg.solves import emit_triangular_solve
from insitu.hlo import Instruction
from insitu.hlo.lapack import TARGETS, LapackCall

__all__ = ["ROUTINES", "lay_out_calls"]

MAX_SHARED_ELEMENTS = 128 * 128  # For larger matrices the library uses threads of its own.
COST_PER_LIBRARY_CALL = 2000
_GENERATED: dict[str, Callable[..., None]] = {
    "potrf": emit_cholesky,
    "getrf": emit_lu,
    "trsm": emit_triangular_solve,
}


def _call_of(inst: Instruction) -> LapackCall:
    call = LapackCall.of(inst)
    assert call
    return call


def _elements(call: LapackCall) -> int:
    return call.sizes.get("m", call.sizes["n"]) * call.sizes["n"]


def _is_shared(call: LapackCall) -> bool:
    return not call.is_transposed or _elements(call) <= MAX_SHARED_ELEMENTS


def _scratch_size(inst: Instruction, target: Target) -> int:
    call = _call_of(inst)
    slots = min(math.prod(call.batch), target.threads) if _is_shared(call) else 1
    return LibraryCall(call).scratch_bytes * slots if call.is_transposed else 0


def _cost(call: LapackCall) -> float:
    """Of one matrix, roughly."""
    n = call.sizes["n"]
    order = call.sizes.get("a", min(call.sizes.get("m", n), n))
    return _elements(call) * (order + 16) / 4 + COST_PER_LIBRARY_CALL * call.is_transposed


def _emit(site: Site) -> None:
    inst, call = site.instruction, _call_of(site.instruction)
    if runs_across_lanes(inst, call):
        emit_across_lanes(site, call)
        return
    count, given = math.prod(call.batch), len(inst.operands)
    shapes = [*(x.shape for x in inst.operands), *(leaf for _, leaf in inst.shape.leaves())]
    library = LibraryCall(call) if call.is_transposed else None

    def kernel(share: Share) -> None:
        with share.f.loop(share.begin, share.end) as each:
            pairs = zip(share.arguments, shapes, strict=False)
            arrays = [pointer.offset(each.index * (x.bytes // count)) for pointer, x in pairs]
            if library:
                mine = share.arguments[-1].offset(
                    share.slot(share.f.target.threads) * library.scratch_bytes
                )
                library.emit(arrays[:given], arrays[given:], mine)
            else:
                _GENERATED[call.routine](call, *arrays)
        share.f.cost = count * _cost(call) * _is_shared(call)

    launch(site.f, [*site.operands, *site.results, *filter(None, [site.scratch])], count, kernel)


def _can_share(inst: Instruction, operand: int, result: int) -> bool:
    call = _call_of(inst)
    return not call.is_transposed and call.signature.overwrites.get(result) == operand


ROUTINES = dict.fromkeys(TARGETS, Routine(_emit, _scratch_size, _can_share))
