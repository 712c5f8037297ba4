"""The handler through which XLA calls compiled programs. It follows xla/ffi/api/c_api.h."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import TYPE_CHECKING

import jax

from insitu.cache import once
from insitu.codegen.function import Function, Values
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER, Value
from insitu.cpu import native
from insitu.cpu.commands import CpuCommandBuffer
from insitu.cpu.support.postponing import POSTPONE_SIGNALS
from insitu.cpu.support.system import Shared
from insitu.executable import Executable
from insitu.frontend import programs
from insitu.hlo.shape import S32, S64
from insitu.memory.buffers import POINTER_BYTES

if TYPE_CHECKING:
    from insitu.runtime.program import Backend

TARGET = "insitu_run"

_TABLE = Shared("programs", POINTER_BYTES)
_NO_PROGRAM = (
    "insitu: this executable calls a function that was compiled in another process, or has been"
    " freed. Store a jax.export of the function in its place"
)

_FRAME_EXTENSION, _FRAME_API, _FRAME_ARGS, _FRAME_RETS, _FRAME_ATTRS = 8, 16, 40, 80, 160
_LIST_SIZE, _LIST_ITEMS = 16, 32
_BUFFER_DATA, _SCALAR_VALUE = 24, 8
_EXTENSION_TYPE, _EXTENSION_METADATA, _IS_METADATA = 8, 24, 1
_METADATA_MAJOR, _METADATA_MINOR, _VERSION = 24, 28, (0, 3)
_API_ERROR_CREATE, _ERROR_ARGS_BYTES, _ABORTED = 48, 28, 10


def backend(mode: str) -> Backend | None:
    """None is the usual one, which only a compile has to import."""
    if mode != "timed":
        return None
    from insitu.cpu.backend import CpuBackend

    return CpuBackend(timed=True)


def connect(executable: Executable) -> tuple[str, int]:
    assert isinstance(executable.commands, CpuCommandBuffer)
    return register("cpu"), executable.commands.address


@cache
def register(platform: str) -> str:
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(_library().address(TARGET)))
    jax.ffi.register_ffi_target(TARGET, capsule, platform)
    return TARGET


@once
def _library() -> native.Library:
    f = Function(Unit(native.host_target()), [POINTER], POINTER)
    (frame,) = f.parameters
    extension = _follow(frame, _FRAME_EXTENSION)
    kind = [lambda: [f.constant(S32, 0)], lambda: [f.load(extension.offset(_EXTENSION_TYPE), S32)]]
    is_query = f.switch(extension.equals(0), kind)[0].equals(_IS_METADATA)
    f.returns(*f.switch(is_query, [lambda: _state_version(extension), lambda: _run(frame)]))
    f.unit.define(f, TARGET)
    _TABLE.define(f.unit)
    library = native.load_cached(f.unit)
    ctypes.c_void_p.from_address(library.address(_TABLE.name)).value = programs.TABLE.ctypes.data
    return library


def _follow(pointer: Value, offset: Value | int) -> Value:
    return pointer.f.load(pointer.offset(offset), POINTER)


def _state_version(extension: Value) -> Values:
    f, metadata = extension.f, _follow(extension, _EXTENSION_METADATA)
    for offset, number in zip((_METADATA_MAJOR, _METADATA_MINOR), _VERSION, strict=True):
        f.store(metadata.offset(offset), f.constant(S32, number))
    return [f.constant(POINTER, 0)]


def _run(frame: Value) -> Values:
    f = frame.f
    lists = [frame.offset(_FRAME_ARGS), frame.offset(_FRAME_RETS)]
    sizes = [f.load(each.offset(_LIST_SIZE), S64) for each in lists]
    table = f.emit(f"alloca ptr, {sizes[0] + sizes[1]}", POINTER)
    _copy_pointers(lists[0], sizes[0], table)
    _copy_pointers(lists[1], sizes[1], table.offset(sizes[0], POINTER))
    ticket = f.load(_follow(_follow(_follow(frame, _FRAME_ATTRS), 0), _SCALAR_VALUE), S64)
    rows = _TABLE.read(f, 0).cast("inttoptr", POINTER)
    row = rows.offset((ticket & programs.ROWS - 1) * programs.ROW_WORDS, S64)
    is_known = f.load(row.offset(programs.TICKET, S64), S64).equals(ticket) & (ticket > 0)
    (message,) = f.switch(
        is_known, [lambda: [_call(row, table, frame)], lambda: [native.c_string(f, _NO_PROGRAM)]]
    )
    return f.switch(
        message.differs(0), [lambda: [_error(frame, message)], lambda: [message]], rare=True
    )


def _call(row: Value, table: Value, frame: Value) -> Value:
    f = row.f
    program = f.load(row.offset(programs.ADDRESS, S64), POINTER)
    donates = f.load(row.offset(programs.DONATES, S64), S64).differs(0)
    context = f.load(row.offset(programs.CONTEXT, S64), POINTER)
    message = f.call_for(POINTER, program, table, frame, context)  # The frame has a GPU's stream.
    f.when(donates & message.equals(0), lambda: f.call(POSTPONE_SIGNALS))
    return message


def _copy_pointers(buffers: Value, count: Value, table: Value) -> None:
    f = table.f

    def copy(state: Values) -> Values:
        at = state[0] * POINTER_BYTES
        f.store(table.offset(at), _follow(_follow(_follow(buffers, _LIST_ITEMS), at), _BUFFER_DATA))
        return [state[0] + 1]

    f.while_loop([f.index(0)], lambda state: state[0] < count, copy)


def _error(frame: Value, message: Value) -> Value:
    f = frame.f
    fields = [f.index(_ERROR_ARGS_BYTES), f.index(0), message, f.index(_ABORTED)]
    arguments = f.allocate(POINTER_BYTES * len(fields))
    for n, value in enumerate(fields):
        f.store(arguments.offset(POINTER_BYTES * n), value)
    return f.call_for(POINTER, _follow(_follow(frame, _FRAME_API), _API_ERROR_CREATE), arguments)
