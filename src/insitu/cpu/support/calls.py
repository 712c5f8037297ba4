"""The way into a program, and the ways in which it calls out."""

from __future__ import annotations

from typing import NoReturn

from insitu.callouts import native as block
from insitu.codegen.function import Function, Values
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER, Value
from insitu.cpu.support import python
from insitu.cpu.support.arenas import ACQUIRE_ARENA, RELEASE_ARENA
from insitu.cpu.support.interrupts import ALLOW_INTERRUPTS, RESTART_TICKS, hold_interrupts
from insitu.cpu.support.system import flush_subnormals
from insitu.errors import Error
from insitu.hlo.shape import S32, S64

RUN_PROGRAM = "insitu_run_program"  # (body(table, arena), table, arena bytes) -> message or null
CALL_OUT = "insitu_call_out"  # (binding, pointers), to the operands and then the results

# The words of a binding. With no native function, Python is called with the pointers. With one,
# it is called only to raise its failure.
PYTHON, FUNCTION, WORDS, VALUES, SOURCES, IS_TYPED, BINDING_WORDS = range(7)


def define(unit: Unit) -> None:
    _run_program(unit)
    _call_out(unit)


def _lack_memory(size: int) -> NoReturn:
    raise Error(f"out of memory: the program needs {size:,} bytes of scratch")


def _run_program(unit: Unit) -> None:
    f = Function(unit, [POINTER, POINTER, S64], POINTER)
    (body, table, size), null = f.parameters, f.constant(POINTER, 0)
    is_needed = size.differs(0)
    acquire = [lambda: [f.call_for(POINTER, ACQUIRE_ARENA, size)], lambda: [null]]
    (arena,) = f.switch(is_needed, acquire)
    frame, outer = f.allocate(python.FRAME_BYTES), python.current_frame(f)
    f.store(frame.offset(python.FRAME_MESSAGE), null)
    python.set_frame(frame)
    restore = flush_subnormals(f, True)

    def fail() -> None:
        lack_memory = python.python_object(f, _lack_memory)
        f.call(python.CALL_PYTHON, lack_memory, size.cast("inttoptr", POINTER))

    def run() -> None:
        f.when(is_needed & arena.equals(0), fail, rare=True)
        f.call(RESTART_TICKS)
        f.call_for(S64, ALLOW_INTERRUPTS, f.index(1))
        f.call(body, table, arena)
        f.call_for(S64, ALLOW_INTERRUPTS, f.index(0))

    unit.declarations["_setjmp"] = "declare i32 @_setjmp(ptr) returns_twice"
    f.when(f.call_for(S32, "_setjmp", frame.offset(python.FRAME_JUMP)).equals(0), run)
    restore()
    python.set_frame(outer)
    f.when(arena.differs(0), lambda: f.call(RELEASE_ARENA, arena))
    f.returns(f.load(frame.offset(python.FRAME_MESSAGE), POINTER))
    unit.define(f, RUN_PROGRAM)


def _call_out(unit: Unit) -> None:
    f = Function(unit, [POINTER, POINTER])
    binding, pointers = f.parameters
    resume = hold_interrupts(f)

    def call_python(argument: Value) -> None:
        f.call(python.CALL_PYTHON, _word(binding, PYTHON).cast("inttoptr", POINTER), argument)

    def call_native() -> None:
        outcome = _call_native(binding, pointers)
        f.when(outcome.differs(0), lambda: call_python(outcome.cast("inttoptr", POINTER)))

    f.switch(_word(binding, FUNCTION).equals(0), [lambda: call_python(pointers), call_native])
    resume()
    unit.define(f, CALL_OUT)


def _word(words: Value, number: Value | int) -> Value:
    return words.f.load(words.offset(number, S64), S64)


def _call_native(binding: Value, pointers: Value) -> Value:
    f, count = binding.f, _word(binding, WORDS)
    function, values, sources = (
        _word(binding, field).cast("inttoptr", POINTER) for field in (FUNCTION, VALUES, SOURCES)
    )
    words = f.emit(f"alloca i64, {count}", POINTER)
    with f.loop(0, count) as each:
        source = _word(sources, each.index)

        def buffer() -> Values:
            return [_word(pointers, source - block.FIRST_BUFFER)]

        bases = [lambda: [f.index(0)], lambda: [words.cast("ptrtoint", S64)], buffer]
        f.store(
            words.offset(each.index, S64), _word(values, each.index) + f.switch(source, bases)[0]
        )
    returned = f.call_for(S64, function, *(_word(words, n) for n in range(block.ARGUMENTS)))
    return _word(binding, IS_TYPED).differs(0).select(returned, _word(words, block.STATUS))
