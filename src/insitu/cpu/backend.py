"""The CPU back end."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from insitu.analysis.access import can_share_buffer, routine_in
from insitu.callouts import is_callout
from insitu.callouts.host import RNG_STATE
from insitu.codegen.target import Target
from insitu.codegen.unit import Unit
from insitu.cpu import native, products
from insitu.cpu.callouts import keep_small_callouts_in_registers
from insitu.cpu.collectives import NETWORK, Calls, request_bytes
from insitu.cpu.commands import CpuCommandBuffer, Image
from insitu.cpu.fft import lower_transforms
from insitu.cpu.linalg import lay_out_calls
from insitu.cpu.pairs import transpose_summed_points
from insitu.cpu.parts import PartedUnit
from insitu.cpu.recorder import Recording, routine_for
from insitu.cpu.reductions import split_reductions
from insitu.cpu.resources import thread_count
from insitu.cpu.routines import ROUTINES
from insitu.cpu.sorting import prune_sorts
from insitu.cpu.support.system import THREAD_STACK_BYTES
from insitu.errors import Error
from insitu.hlo import Instruction
from insitu.hlo.ops import AMONG_DEVICES
from insitu.memory.buffers import Space
from insitu.passes import Pass, optional, required
from insitu.passes.active import run_active_members
from insitu.passes.blocks import run_steps_in_blocks
from insitu.passes.columns import split_columns
from insitu.passes.expand.cumulative import use_cumulate
from insitu.passes.fuse import FusionLimits
from insitu.passes.routines import run_routines_on_slices
from insitu.passes.tiling import tile
from insitu.runtime.program import Program

MAX_STACK_BYTES = THREAD_STACK_BYTES // 4


class CpuBackend:
    spare_bytes = 0
    network, calls = NETWORK, Calls

    def __init__(self, target: Target | None = None, timed: bool = False) -> None:
        self.target, self.timed = target or native.host_target(), timed
        self.threads = self.target.threads
        self.fusion_limits = FusionLimits(
            self.target.caches.second,
            padded_products=True,
            several_results=True,
            results_beside_reductions=True,
        )

    @property
    def cache_key(self) -> str:
        types = sorted(dtype.name for dtype in self.network.summed_types)  # A set's order varies.
        network = vars(self.network) | {"summed_types": types}
        return repr((self.target, network))

    @property
    def passes(self) -> list[Pass]:
        return [
            optional(run_active_members),
            optional(split_columns),
            optional(run_steps_in_blocks, self.target),
            required(use_cumulate),
            optional(tile, self.fusion_limits),
            required(lower_transforms, self.target),
            required(lay_out_calls),
            required(split_reductions),  # A long sum has to be blocked.
            required(products.prepare_products, self.target),
            optional(transpose_summed_points),  # After the rules that would fold the transposes.
            optional(prune_sorts),
            optional(run_routines_on_slices),
            optional(keep_small_callouts_in_registers),
        ]

    def scratch_size(self, inst: Instruction, threads: int) -> int:
        inst = routine_in(inst)
        if is_callout(inst) or inst.opcode == RNG_STATE:
            return 0
        if inst.opcode in AMONG_DEVICES:
            return request_bytes(inst, self.network)
        return routine_for(inst).scratch_size(inst, replace(self.target, threads=threads))

    def can_share_buffer(self, inst: Instruction, operand: int, result: int) -> bool:
        routine = ROUTINES.get(inst.opcode)
        return (routine.can_share if routine else can_share_buffer)(inst, operand, result)

    def record(self, program: Program) -> CpuCommandBuffer:
        pool = ThreadPoolExecutor(thread_count())
        try:
            unit = PartedUnit(self.target, pool)
            recording = Recording(program, unit, self.timed, self.network, self.calls)
            objects = unit.objects()
        finally:
            pool.shutdown(cancel_futures=True)  # Ctrl-C does not wait for every part.
        check_stack(unit)
        arguments = enumerate(program.assignment.arguments)
        image = Image(
            objects,
            native.imports_of(unit),
            recording.externals,
            unit.stack_bytes + (self.target.threads - 1) * unit.worker_stack_bytes,
            program.module.result_shapes,
            {buffer.number: n for n, buffer in arguments if buffer.space is Space.RESULT},
        )
        return CpuCommandBuffer(image)


def check_stack(unit: Unit) -> None:
    if unit.stack_bytes > MAX_STACK_BYTES:
        wanted = f"{unit.stack_bytes:,} bytes of stack"
        raise Error(f"the program needs {wanted}, and the limit is {MAX_STACK_BYTES:,}")
