"""Calls from a running program into Python, and the way out of a program that has to stop.

Each call of a program has a *frame*, found through a thread-local pointer. When Python raises, the
exception is put aside, and a long jump takes its message to the frame. Hence no generated code
checks for errors.
"""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from insitu.codegen.function import Function
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER, Value
from insitu.cpu import native
from insitu.cpu.support.system import Shared, flush_subnormals
from insitu.hlo.shape import S32, S64

CALL_PYTHON = "call_python"  # (function, pointer), with interrupts held. It gets an int.
LEAVE_PROGRAM = "insitu_leave_program"  # (message), with interrupts held
FRAME_MESSAGE, FRAME_JUMP, FRAME_BYTES = 0, 32, 544
KEPT_FAILURES = 16  # Under jax.jit no one comes for them.

_KEY = Shared("frame_key", 8)
_OBJECT_PREFIX = "insitu_python_"
_objects: dict[str, object] = {}

native.provide(_OBJECT_PREFIX, lambda name: id(_objects[name]))
native.provide("Py", lambda name: native.address_of(ctypes.pythonapi[name]))


class _Failure(NamedTuple):
    message: ctypes.Array[ctypes.c_char]
    exception: BaseException


_failures: deque[_Failure] = deque(maxlen=KEPT_FAILURES)


def put_aside(exception: BaseException) -> int:
    """Gives the address of a message, by which `take_failure` finds the exception again."""
    text = f"insitu: {type(exception).__name__}: {exception}"
    message = ctypes.create_string_buffer(text.encode(errors="replace"))
    _failures.append(_Failure(message, exception))
    return ctypes.addressof(message)


def take_failure(text: str) -> BaseException | None:
    """The exception behind a program's message, which the text includes."""
    for failure in reversed(_failures.copy()):
        if failure.message.value.decode() in text:
            with suppress(ValueError):  # Another thread with the same message may be first.
                _failures.remove(failure)
                return failure.exception
    return None


def python_object(f: Function, function: Callable[..., object]) -> Value:
    """A pointer to a function that lives for ever. Only for code that each process generates."""
    symbol = f"{_OBJECT_PREFIX}{function.__name__}"
    _objects[symbol] = function
    f.unit.declarations[symbol] = f"@{symbol} = external global i8"
    return f.symbol(symbol)


def current_frame(f: Function) -> Value:
    return f.call_for(POINTER, "pthread_getspecific", _KEY.read(f, 0))


def set_frame(frame: Value) -> None:
    frame.f.call("pthread_setspecific", _KEY.read(frame.f, 0), frame)


def start(library: native.Library) -> None:
    ctypes.CDLL(None).pthread_key_create(ctypes.c_void_p(library.address(_KEY.name)), None)


def define(unit: Unit) -> None:
    _KEY.define(unit)
    f = Function(unit, [POINTER])
    frame = current_frame(f)
    f.store(frame.offset(FRAME_MESSAGE), *f.parameters)
    f.call("_longjmp", frame.offset(FRAME_JUMP), f.constant(S32, 1))
    unit.define(f, LEAVE_PROGRAM)

    f = Function(unit, [POINTER, POINTER])
    function, argument = f.parameters
    restore = flush_subnormals(f, False)
    lock = f.call_for(S32, "PyGILState_Ensure")
    result = apply(function, f.call_for(POINTER, "PyLong_FromVoidPtr", argument))

    def leave() -> None:
        message = _message_of_exception(f)
        f.call("PyGILState_Release", lock)
        f.call(LEAVE_PROGRAM, message)

    f.when(result.equals(0), leave, rare=True)
    f.call("Py_DecRef", result)
    f.call("PyGILState_Release", lock)
    restore()
    unit.define(f, CALL_PYTHON, "internal")


def apply(function: Value, argument: Value) -> Value:
    """It uses up the reference to its argument."""
    result = function.f.call_for(POINTER, "PyObject_CallOneArg", function, argument)
    function.f.call("Py_DecRef", argument)
    return result


def take_exception(f: Function) -> Value:
    """Clears Python's error indicator, and gives a reference to the exception that was in it."""
    slots = [f.allocate(8) for _ in range(3)]
    f.call("PyErr_Fetch", *slots)
    f.call("PyErr_NormalizeException", *slots)
    kind, exception, traceback = (f.load(slot, POINTER) for slot in slots)
    f.when(traceback.differs(0), lambda: f.call("PyException_SetTraceback", exception, traceback))
    f.call("Py_DecRef", kind)
    f.call("Py_DecRef", traceback)
    return exception


def _message_of_exception(f: Function) -> Value:
    address = apply(python_object(f, put_aside), take_exception(f))

    def known() -> list[Value]:
        return [f.call_for(S64, "PyLong_AsLongLong", address).cast("inttoptr", POINTER)]

    def unknown() -> list[Value]:
        f.call("PyErr_Clear")
        return [native.c_string(f, "insitu: the program was stopped")]

    (message,) = f.switch(address.differs(0), [known, unknown])
    f.call("Py_DecRef", address)
    return message
