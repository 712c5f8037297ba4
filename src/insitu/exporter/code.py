"""A planned program as object code that defines one symbol, and needs nothing from insitu."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from insitu.callouts import is_callout
from insitu.callouts.host import RNG_STATE
from insitu.codegen.function import Function, Values
from insitu.codegen.target import Target
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER, Value
from insitu.collectives.link import Link
from insitu.cpu import native
from insitu.cpu.backend import check_stack
from insitu.cpu.commands import ENTRY, External
from insitu.cpu.lapack_symbols import SYMBOL_PREFIX
from insitu.cpu.launch import on_stack
from insitu.cpu.recorder import Recording
from insitu.cpu.support import LINE, RUN_TASKS, autotune, pool
from insitu.cpu.support.interrupts import ALLOW_INTERRUPTS
from insitu.cpu.support.system import flush_subnormals
from insitu.errors import Error
from insitu.exporter import x86
from insitu.exporter.parameters import Parameter
from insitu.hlo import HloError, Module
from insitu.hlo.ops import AMONG_DEVICES
from insitu.hlo.shape import PRED, S32, S64
from insitu.runtime.program import Program

WRONG_CPU, BAD_SCRATCH = 1, 2  # what the function returns


@dataclass(frozen=True)
class Code:
    object: bytes
    scratch_bytes: int
    stack_bytes: int
    workers: int
    lapack: list[str]  # the symbols that it needs from there

    @property
    def libraries(self) -> list[str]:
        return (
            ["-llapack", "-lblas"] * bool(self.lapack) + ["-pthread"] * bool(self.workers) + ["-lm"]
        )


def compile_for_linking(
    program: Program, parameters: Sequence[Parameter], name: str, target: Target
) -> Code:
    _refuse_what_needs_a_host(program.module)
    unit = Unit(target)
    recording = _Standalone(program, unit, parameters)
    check_stack(unit)
    has_pool = RUN_TASKS in unit.declarations
    if has_pool:
        pool.define(unit)
        autotune.define(unit)
    _define_without_interrupts(unit)
    imports = [symbol for symbol in native.imports_of(unit) if symbol.startswith(SYMBOL_PREFIX)]
    lapack = {symbol: f"{symbol.removeprefix(SYMBOL_PREFIX)}_" for symbol in imports}
    if name in (*lapack.values(), *native.imports_of(unit)):
        raise Error(f"{name!r} cannot be the name of the C function, which calls another {name}")
    arena_bytes = program.arena.size
    return Code(
        native.linkable_code(unit.text(), target, {ENTRY: name, **lapack}, f"{name}."),
        max(0 if recording.has_arena_on_stack else arena_bytes, LINE),  # C has no empty arrays.
        unit.stack_bytes + arena_bytes * recording.has_arena_on_stack,
        (target.threads - 1) * has_pool,
        sorted(lapack.values()),
    )


def _refuse_what_needs_a_host(module: Module) -> None:
    for inst in (x for computation in module.computations for x in computation.instructions):
        if is_callout(inst):
            raise HloError(inst, "cannot export a callback, a custom call or a feed")
        if inst.opcode == RNG_STATE:
            raise HloError(inst, "cannot export a generator with hidden state: pass it a key")
        if inst.opcode in AMONG_DEVICES:
            raise HloError(inst, "cannot export a collective, or a program for several devices")
    if Link.of(module):
        raise Error("cannot export a program for several devices")


def _define_without_interrupts(unit: Unit) -> None:
    if ALLOW_INTERRUPTS in unit.declarations:
        f = Function(unit, [S64], S64)
        f.returns(f.index(0))
        unit.define(f, ALLOW_INTERRUPTS)


class _Standalone(Recording):
    """Its entry is the function in the header, and its constants are part of its code."""

    def __init__(self, program: Program, unit: Unit, parameters: Sequence[Parameter]) -> None:
        self._parameters, self._tables = parameters, dict[Hashable, str]()
        super().__init__(program, unit)

    def external(self, f: Function, key: Hashable, external: External) -> Value:
        assert isinstance(external, np.ndarray | np.generic)
        if key not in self._tables:
            self._tables[key] = self.unit.table(external)
        return f.symbol(self._tables[key])

    def define_entry(self, body: str) -> None:
        f = Function(self.unit, [POINTER] * (len(self._parameters) + 1), S32)
        *pointers, scratch = f.parameters

        def run() -> Values:
            table = self._table_of(f, pointers)
            restore = flush_subnormals(f, True)
            f.call(body, table, scratch)
            restore()
            return [f.constant(S32, 0)]

        def run_if_fit() -> Values:
            is_fit = x86.is_cpu_fit(f) if f.target.is_x86 else f.constant(PRED, True)
            return f.switch(is_fit, [run, lambda: [f.constant(S32, WRONG_CPU)]])

        is_bad = scratch.equals(0) | (scratch.cast("ptrtoint", S64) & LINE - 1).differs(0)
        f.returns(
            *f.switch(is_bad, [lambda: [f.constant(S32, BAD_SCRATCH)], run_if_fit], rare=True)
        )
        if f.target.is_x86:
            f.attributes += f" {x86.BASELINE}"
        self.unit.define(f, ENTRY)

    def _table_of(self, f: Function, pointers: Values) -> Value:
        """What the body takes: a pointer to each argument, and then to each result."""
        assignment = self.program.assignment
        first_result = len(assignment.arguments)
        slots = [f.constant(POINTER, 0)] * (first_result + len(assignment.results))
        for parameter, pointer in zip(self._parameters, pointers, strict=True):
            if parameter.argument:
                slots[parameter.argument.number] = pointer
            if parameter.result:
                slots[first_result + parameter.result.number] = pointer
        return on_stack(f, slots)
