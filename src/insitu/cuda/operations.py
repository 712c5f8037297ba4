"""How the GPU runs each kind of operation: as tasks, or as a command of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from insitu.analysis.access import routine_in
from insitu.callouts.callout import GPU_TARGETS, Callout, is_callout
from insitu.callouts.host import RNG_STATE
from insitu.cuda import callouts, reductions, sorting
from insitu.cuda.commands import Command, ComputationId, Traced
from insitu.cuda.fusions import elementwise_task
from insitu.cuda.layout import Places
from insitu.cuda.libraries import LibraryCall, library_call
from insitu.cuda.libraries.nccl import Collective
from insitu.cuda.placement import Unplaced
from insitu.cuda.scatter import scatter_task
from insitu.hlo import HloError, Instruction, Kind, kind_of
from insitu.runtime.thunks import OperationThunk, Thunk


@dataclass(frozen=True)
class Operation:
    steps: Callable[[OperationThunk], Sequence[Thunk]]
    scratch_size: Callable[[Instruction], int] = lambda _: 0


_ELEMENTWISE = Operation(lambda thunk: [elementwise_task(thunk)])
_SCATTER = Operation(lambda thunk: [scatter_task(thunk)])
_FOLD = Operation(reductions.fold_tasks, reductions.scratch_size)
_SORT = Operation(sorting.sort_tasks, sorting.scratch_size)


def operation_for(inst: Instruction) -> Operation:
    inst = routine_in(inst)
    if inst.opcode == "fusion":
        body = inst.called[0]
        if body.root.opcode == "scatter":
            return _SCATTER
        return _FOLD if Kind.REDUCTION in map(kind_of, body.instructions) else _ELEMENTWISE
    if inst.opcode in ("sort", "topk"):
        return _SORT
    name = inst.attrs.get("custom_call_target", inst.opcode)
    if name in GPU_TARGETS:
        return _traced(inst, callouts.HandlerCall.of(Callout.of(inst)))
    if call := library_call(inst) or Collective.of(inst):
        return _traced(inst, call)
    if is_callout(inst):
        return _command(callouts.host_call(inst), for_host=True)
    if name == RNG_STATE:
        return _command(callouts.rng_state(inst), for_host=True)
    if name == callouts.USER_KERNEL:
        return _command(callouts.user_kernel(inst))
    if name == "replica-id":  # The passes make every device number from this one.
        return _command(lambda at: ComputationId(f"rank {inst.name}", at.results[0]))
    raise HloError(inst, f"insitu cannot compile {name} for CUDA")


def _traced(inst: Instruction, call: LibraryCall) -> Operation:
    def make(at: Places) -> Command:
        return Traced(f"{call.name} {inst.name}", call, at)

    steps = _command(make, not call.traceable, call).steps
    return Operation(steps, lambda _: call.workspace_bytes)


def _command(
    make: Callable[[Places], Command], for_host: bool = False, call: LibraryCall | None = None
) -> Operation:
    def steps(thunk: OperationThunk) -> list[Thunk]:
        uses, resources = thunk.own_uses(), thunk.resource_uses()
        name = thunk.instruction.name
        return [Unplaced(name, thunk, make, for_host, call, uses=uses, resources=resources)]

    return Operation(steps)
