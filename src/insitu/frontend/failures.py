"""Gives the caller the exception that stopped a program, where XLA would give only its message.

The wrapper that does so is native code, because a Python frame adds a tenth to a small call.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, NoReturn

import jax

from insitu.cache import once
from insitu.codegen.function import Function, Values
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER
from insitu.cpu import native
from insitu.cpu.support import python
from insitu.errors import Error
from insitu.hlo.shape import S64

_WRAPPER = "call_with_own_failures"
_FAST_CALL_WITH_KEYWORDS = 0x82

_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, *[ctypes.py_object] * 2)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def _cause_of(error: BaseException) -> BaseException:
    is_from_xla = isinstance(error, jax.errors.JaxRuntimeError | ValueError)  # by its two paths
    return (is_from_xla and python.take_failure(str(error))) or error


def raise_if_stopped(error: BaseException) -> None:
    """For an error from `jax.jit`: raises Ctrl-C, or insitu's own error, if one is behind it."""
    if isinstance(cause := _cause_of(error), KeyboardInterrupt | Error):
        raise cause from None


def with_own_failures(call: Callable[..., Any]) -> Callable[..., Any]:
    wrapper: Callable[..., Any] = _new_function(_method()[0], call, __name__)
    return wrapper


def _raise_cause(error: BaseException) -> NoReturn:
    raise _cause_of(error)


class _Method(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@once
def _method() -> tuple[int, object]:
    """The address of the wrapper's PyMethodDef, and what keeps it alive."""
    f = Function(Unit(native.host_target()), [POINTER, POINTER, S64, POINTER], POINTER)
    result = f.call_for(POINTER, "PyObject_Vectorcall", *f.parameters)

    def fail() -> Values:
        return [python.apply(python.python_object(f, _raise_cause), python.take_exception(f))]

    f.returns(*f.switch(result.equals(0), [fail, lambda: [result]], rare=True))
    f.unit.define(f, _WRAPPER)
    library = native.load_cached(f.unit)
    method = _Method(b"jit", library.address(_WRAPPER), _FAST_CALL_WITH_KEYWORDS)
    return ctypes.addressof(method), (method, library)
