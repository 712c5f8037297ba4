"""Loads PTX modules, and runs their kernels on the host."""

import ctypes
import math
import threading
import time
from functools import cache, cached_property, lru_cache
from itertools import count

import llvmlite.binding as llvm
import numpy as np

from insitu.cpu.native import host_target
from simulator import ptx
from simulator.errors import DeviceFault, require
from simulator.layout import Fault, Launch
from simulator.memory import aligned_bytes
from simulator.scheduler import SHADOW_ENTRIES, SHADOW_ENTRY_BYTES, scheduler_text
from simulator.translate import ENTRY, Layout, Translation

MAX_THREADS, MAX_BLOCK, MAX_GRID = 1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535)
DEFAULT_SHARED_BYTES, MAX_SHARED_BYTES = 48 * 1024, 227 * 1024
MAX_PARAMETER_BYTES = 32764


class _Host:
    """The scheduler and every kernel translated so far, as code in this process."""

    def __init__(self):
        self.target, self.names, self.lock = host_target(), count(), threading.Lock()
        self.quick = self.machine(0)
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self.machine(0))
        run = self.load(scheduler_text(self.target), self.machine(2), "simulator_run")
        self.run = ctypes.CFUNCTYPE(None, ctypes.POINTER(Launch))(run)

    def machine(self, level):
        target = llvm.Target.from_triple(self.target.triple)
        return target.create_target_machine(self.target.cpu, self.target.features, level)

    def load(self, text, machine, name):
        with self.lock:
            module = llvm.parse_assembly(text, llvm.create_context())
            module.triple, module.data_layout = self.target.triple, str(machine.target_data)
            module.verify()
            self.engine.add_object_file(llvm.ObjectFileRef.from_data(machine.emit_object(module)))
            self.engine.finalize_object()
            return self.engine.get_function_address(name)


_host = cache(_Host)


@lru_cache(maxsize=2048)
def _compiled(text):
    name = f"kernel{next(_host().names)}"
    return _host().load(text.replace(ENTRY, name), _host().quick, name)


class Module:
    def __init__(self, text, memory):
        self.program, self.layout = ptx.parse(text), Layout()
        routines = self.program.routines.values()
        inner = [s for routine in routines for s in routine.body if isinstance(s, ptx.Variable)]
        variables = [v for v in self.program.variables + inner if v.space in ("global", "const")]
        offsets = [self.layout.of(variable) for variable in variables]
        block = aligned_bytes(self.layout.size)
        block[:] = 0
        for variable, offset in zip(variables, offsets, strict=True):
            block[offset:][: len(variable.initial)] = np.frombuffer(variable.initial, np.uint8)
        self.address = memory.add(block) if block.size else 0
        self.kernels = {r.name: Kernel(self, r) for r in routines if r.is_kernel}
        self.is_loaded = True


class Kernel:
    def __init__(self, module, routine):
        self.module, self.routine, self.name = module, routine, routine.name
        self.max_dynamic_shared = None
        size = sum(parameter.size for parameter in routine.parameters)
        if size > MAX_PARAMETER_BYTES:
            raise ptx.PtxError(f"{self.name} has {size} bytes of parameters")

    @cached_property
    def translation(self):
        return Translation(self.module.program, self.routine, self.module.layout)

    @cached_property
    def address(self):
        return _compiled(self.translation.text())

    def check_launch(self, grid, block, dynamic_shared):
        limits, static = self.routine.limits, self.translation.shared.size
        for sizes, bounds in ((grid, MAX_GRID), (block, MAX_BLOCK)):
            fits = all(1 <= size <= bound for size, bound in zip(sizes, bounds, strict=True))
            require(fits, f"{self.name} is launched with the dimensions {sizes}")
        most = math.prod(limits.get("maxntid", [MAX_THREADS]))
        require(math.prod(block) <= most, f"{self.name} takes {most} threads at most")
        required = (*limits.get("reqntid", block), 1, 1)[:3]
        require(block == required, f"{self.name} needs blocks of {required}")
        room = self.max_dynamic_shared or DEFAULT_SHARED_BYTES - static
        require(dynamic_shared <= room, f"{self.name} asks for too much shared memory")

    def pack(self, values):
        """The parameters in one block, from the bytes of each."""
        spans, block = (
            self.translation.parameter_spans,
            aligned_bytes(self.translation.parameters.size),
        )
        require(len(values) == len(spans), f"{self.name} takes {len(spans)} parameters")
        for value, (offset, size) in zip(values, spans, strict=True):
            require(len(value) == size, f"{self.name} takes {size} bytes where it got {len(value)}")
            block[offset : offset + size] = np.frombuffer(value, np.uint8)
        return block


class Processor:
    """Runs kernels over one memory."""

    def __init__(self, memory, rng, finds_races):
        self.memory, self.rng, self.clock = memory, rng, 0
        self.shadow = (
            np.zeros(SHADOW_ENTRIES * SHADOW_ENTRY_BYTES, np.uint8) if finds_races else None
        )

    def run(self, kernel, grid, block, dynamic_shared, parameters):
        if not kernel.module.is_loaded:
            raise DeviceFault(f"the module of {kernel.name} has been unloaded")
        translation, table, launch = kernel.translation, self.memory.table(), Launch()
        launch.kernel, launch.globals = kernel.address, kernel.module.address
        launch.nctaid_x, launch.nctaid_y, launch.nctaid_z = grid
        launch.ntid_x, launch.ntid_y, launch.ntid_z = block
        launch.parameters, launch.parameter_bytes = parameters.ctypes.data, parameters.size
        launch.frame_bytes = -(-translation.frame.size // 64) * 64
        frames = aligned_bytes(launch.frame_bytes * math.prod(block))
        for name in translation.called:  # Each routine starts at its top.
            frames.view(np.int64)[translation.frame.place(name) // 8 :: launch.frame_bytes // 8] = 0
        static = translation.shared.size
        launch.dynamic_shared = -(-static // 128) * 128
        launch.shared_bytes = launch.dynamic_shared + dynamic_shared if dynamic_shared else static
        shared = aligned_bytes(launch.shared_bytes)
        launch.frames, launch.shared = frames.ctypes.data, shared.ctypes.data
        launch.allocations, launch.allocation_count = table.ctypes.data, len(table)
        launch.shadow = 0 if self.shadow is None else self.shadow.ctypes.data
        launch.random, launch.clock = self.rng.getrandbits(62), self.clock
        launch.globaltimer = time.monotonic_ns()
        _host().run(launch)
        self.clock = launch.clock
        if launch.fault:
            raise DeviceFault(self.describe(kernel, launch))

    def describe(self, kernel, launch):
        def quote(thread, statement):
            return f"thread {thread}: {' '.join(kernel.translation.statements[statement].split())}"

        what = Fault(launch.fault).name.lower().replace("_", " ")
        block = launch.ctaid_x, launch.ctaid_y, launch.ctaid_z
        text = f"{what} in {kernel.name}, block {block}, "
        text += quote(launch.fault_thread, launch.fault_statement)
        if launch.fault == Fault.DATA_RACE:
            text += f", after {quote(launch.rival_thread, launch.rival_statement)}"
        address, offset = launch.fault_address, launch.fault_address - launch.shared
        if 0 <= offset <= MAX_SHARED_BYTES and not self.memory.start_of(address):
            return f"{text} (offset {offset} of {launch.shared_bytes} shared bytes)"
        return f"{text} ({self.memory.describe(address)})" if address else text
