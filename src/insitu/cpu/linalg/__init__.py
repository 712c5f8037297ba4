"""JAX's LAPACK calls: generated loops for the commonest, and the library for the rest."""

from __future__ import annotations

import math
from collections.abc import Callable

from insitu.codegen.target import Target
from insitu.cpu.launch import Routine, Share, Site, launch
from insitu.cpu.linalg.batches import emit_across_lanes, runs_across_lanes
from insitu.cpu.linalg.blocked import emit_blocked_cholesky, emit_blocked_lu, panel_bytes
from insitu.cpu.linalg.factors import emit_cholesky, emit_lu
from insitu.cpu.linalg.layout import is_blocked, lay_out_calls
from insitu.cpu.linalg.library import LibraryCall
from insitu.cpu.linalg.solves import emit_triangular_solve
from insitu.hlo import Instruction
from insitu.hlo.lapack import TARGETS, LapackCall

__all__ = ["ROUTINES", "lay_out_calls"]

MAX_SHARED_ELEMENTS = 128 * 128  # Threads work together on each larger matrix.
MIN_SHARED_BATCH = 4
LIBRARY_CALL_CYCLES = 2000
_ON_STACK: dict[str, Callable[..., None]] = {"potrf": emit_cholesky, "getrf": emit_lu}
_BLOCKED: dict[str, Callable[..., None]] = {
    "potrf": emit_blocked_cholesky,
    "getrf": emit_blocked_lu,
}


def _call_of(inst: Instruction) -> LapackCall:
    call = LapackCall.of(inst)
    assert call
    return call


def _elements(call: LapackCall) -> int:
    return call.sizes.get("m", call.sizes["n"]) * call.sizes["n"]


def _is_shared(call: LapackCall) -> bool:
    """Whether threads take whole matrices."""
    is_many = not call.is_transposed and math.prod(call.batch) >= MIN_SHARED_BATCH
    return is_many or _elements(call) <= MAX_SHARED_ELEMENTS


def _bytes_of_slot(inst: Instruction, call: LapackCall, target: Target) -> int:
    if call.is_transposed:
        return LibraryCall(call).scratch_bytes
    return panel_bytes(call, target) if is_blocked(inst, call) else 0


def _scratch_size(inst: Instruction, target: Target) -> int:
    call = _call_of(inst)
    slots = min(math.prod(call.batch), target.threads) if _is_shared(call) else 1
    return _bytes_of_slot(inst, call, target) * slots


def _cost(call: LapackCall) -> float:
    """Of one matrix, roughly."""
    n = call.sizes["n"]
    order = call.sizes.get("a", min(call.sizes.get("m", n), n))
    return _elements(call) * (order + 16) / 4 + LIBRARY_CALL_CYCLES * call.is_transposed


def _emit(site: Site) -> None:
    inst, call = site.instruction, _call_of(site.instruction)
    if runs_across_lanes(inst, call):
        emit_across_lanes(site, call)
        return
    count, given = math.prod(call.batch), len(inst.operands)
    shapes = [*(x.shape for x in inst.operands), *(leaf for _, leaf in inst.shape.leaves())]
    library, target = LibraryCall(call) if call.is_transposed else None, site.f.target

    def kernel(share: Share) -> None:
        with share.f.loop(share.begin, share.end) as each:
            pairs = zip(share.arguments, shapes, strict=False)
            arrays = [pointer.offset(each.index * (x.bytes // count)) for pointer, x in pairs]
            slot = share.slot(target.threads) * _bytes_of_slot(inst, call, target)
            mine, is_alone = share.arguments[-1].offset(slot), count == 1 or not _is_shared(call)
            if library:
                library.emit(arrays[:given], arrays[given:], mine)
            elif call.routine == "trsm":
                emit_triangular_solve(call, arrays[0], arrays[1], arrays[-1], is_alone)
            elif is_blocked(inst, call):
                _BLOCKED[call.routine](call, *arrays, mine, is_alone)
            else:
                _ON_STACK[call.routine](call, *arrays)
        share.f.cycles = count * _cost(call) * _is_shared(call)

    launch(site.f, [*site.operands, *site.results, *filter(None, [site.scratch])], count, kernel)


def _can_share(inst: Instruction, operand: int, result: int) -> bool:
    call = _call_of(inst)
    return not call.is_transposed and call.signature.overwrites.get(result) == operand


ROUTINES = dict.fromkeys(TARGETS, Routine(_emit, _scratch_size, _can_share))
