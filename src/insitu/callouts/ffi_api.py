"""What an FFI handler can ask of its caller: the XLA_FFI_Api table of xla/ffi/api/c_api.h.

It is native code, because Python would raise a pending Ctrl-C on entering a callback, and hand the
handler an answer that was never written. Every function takes a struct of its own size, an
extension, and then its fields. A context is the stream, and null on the CPU.
"""

from __future__ import annotations

import ctypes
from typing import Any

import llvmlite.binding as llvm

from insitu.cache import once

_VERSION = 0, 6
# In the order of the header. Some handlers trust the table to be as long as their own header's.
_SLOTS = """
    create_error describe_error destroy_error refuse get_stream refuse refuse refuse refuse refuse
    refuse schedule count_threads create_future set_available set_error refuse get_ordinal
    find_extension get_options refuse
"""
_SPARE_SLOTS = 64
_FRAME_FUTURE = 21
_REFUSAL = "insitu offers FFI handlers no state, user data, allocator, run id or device assignment"
_NO_STREAM = "there is no stream on the CPU"
_NO_ORDINAL = "insitu does not tell a handler the number of its GPU"

# An error is its message and its code. A future is whether it is done, and then its error.
_FUNCTIONS = f"""
declare ptr @calloc(i64, i64)
declare ptr @strdup(ptr)
declare void @free(ptr)
declare i32 @usleep(i32)

@no_options = private constant [6 x i64] [i64 48, i64 0, i64 0, i64 0, i64 0, i64 0]

define internal ptr @new_error(ptr %text, i32 %code) {{
  %error = call ptr @calloc(i64 2, i64 8)
  %message = call ptr @strdup(ptr %text)
  store ptr %message, ptr %error
  %code_at = getelementptr ptr, ptr %error, i64 1
  store i32 %code, ptr %code_at
  ret ptr %error
}}
define internal ptr @unimplemented(ptr %text) {{
  %error = call ptr @new_error(ptr %text, i32 12)
  ret ptr %error
}}
define internal ptr @field(ptr %struct, i64 %number) {{
  %at = getelementptr ptr, ptr %struct, i64 %number
  %value = load ptr, ptr %at
  ret ptr %value
}}
define internal ptr @answer(ptr %arguments, i64 %number, ptr %value) {{
  %at = getelementptr ptr, ptr %arguments, i64 %number
  store ptr %value, ptr %at
  ret ptr null
}}
define internal ptr @finish(ptr %arguments, ptr %error) {{
  %future = call ptr @field(ptr %arguments, i64 2)
  call ptr @answer(ptr %future, i64 1, ptr %error)
  store atomic i64 1, ptr %future release, align 8
  ret ptr null
}}

define ptr @refuse(ptr %arguments) {{
  %error = call ptr @unimplemented(ptr @refusal)
  ret ptr %error
}}
define ptr @create_error(ptr %arguments) {{
  %text = call ptr @field(ptr %arguments, i64 2)
  %code_at = getelementptr ptr, ptr %arguments, i64 3
  %code = load i32, ptr %code_at
  %error = call ptr @new_error(ptr %text, i32 %code)
  ret ptr %error
}}
define void @describe_error(ptr %arguments) {{
  %error = call ptr @field(ptr %arguments, i64 2)
  %message = load ptr, ptr %error
  call ptr @answer(ptr %arguments, i64 3, ptr %message)
  %size = load i64, ptr %arguments
  %has_code = icmp ugt i64 %size, 32
  br i1 %has_code, label %with_code, label %done
with_code:
  %from = getelementptr ptr, ptr %error, i64 1
  %to = getelementptr ptr, ptr %arguments, i64 4
  %code = load i32, ptr %from
  store i32 %code, ptr %to
  br label %done
done:
  ret void
}}
define void @destroy_error(ptr %arguments) {{
  %error = call ptr @field(ptr %arguments, i64 2)
  %is_none = icmp eq ptr %error, null
  br i1 %is_none, label %done, label %free
free:
  %message = load ptr, ptr %error
  call void @free(ptr %message)
  call void @free(ptr %error)
  br label %done
done:
  ret void
}}
define ptr @get_stream(ptr %arguments) {{
  %stream = call ptr @field(ptr %arguments, i64 2)
  %is_cpu = icmp eq ptr %stream, null
  br i1 %is_cpu, label %cpu, label %gpu
cpu:
  %error = call ptr @unimplemented(ptr @no_stream)
  ret ptr %error
gpu:
  call ptr @answer(ptr %arguments, i64 3, ptr %stream)
  ret ptr null
}}
define ptr @get_ordinal(ptr %arguments) {{
  %stream = call ptr @field(ptr %arguments, i64 2)
  %is_cpu = icmp eq ptr %stream, null
  br i1 %is_cpu, label %cpu, label %gpu
cpu:
  %ordinal = getelementptr ptr, ptr %arguments, i64 3
  store i32 0, ptr %ordinal
  ret ptr null
gpu:
  %error = call ptr @unimplemented(ptr @no_ordinal)
  ret ptr %error
}}
; The header allows a pool of one thread, which is the caller's.
define ptr @schedule(ptr %arguments) {{
  %task = call ptr @field(ptr %arguments, i64 3)
  %data = call ptr @field(ptr %arguments, i64 4)
  call void %task(ptr %data)
  ret ptr null
}}
define ptr @count_threads(ptr %arguments) {{
  %count = call ptr @field(ptr %arguments, i64 3)
  store i64 1, ptr %count
  ret ptr null
}}
define ptr @create_future(ptr %arguments) {{
  %future = call ptr @calloc(i64 2, i64 8)
  call ptr @answer(ptr %arguments, i64 2, ptr %future)
  ret ptr null
}}
define ptr @set_available(ptr %arguments) {{
  call ptr @finish(ptr %arguments, ptr null)
  ret ptr null
}}
define ptr @set_error(ptr %arguments) {{
  %error = call ptr @field(ptr %arguments, i64 3)
  call ptr @finish(ptr %arguments, ptr %error)
  ret ptr null
}}
define ptr @find_extension(ptr %arguments) {{
  call ptr @answer(ptr %arguments, i64 4, ptr null)
  ret ptr null
}}
define ptr @get_options(ptr %arguments) {{
  call ptr @answer(ptr %arguments, i64 3, ptr @no_options)
  ret ptr null
}}

define ptr @invoke(ptr %frame, ptr %handler) {{
  %error = call ptr %handler(ptr %frame)
  %future = call ptr @field(ptr %frame, i64 {_FRAME_FUTURE})
  %is_over = icmp eq ptr %future, null
  br i1 %is_over, label %over, label %poll
over:
  ret ptr %error
poll:
  %state = load atomic i64, ptr %future acquire, align 8
  %is_done = icmp ne i64 %state, 0
  br i1 %is_done, label %done, label %sleep
sleep:
  call i32 @usleep(i32 20)
  br label %poll
done:
  %outcome = call ptr @field(ptr %future, i64 1)
  call void @free(ptr %future)
  ret ptr %outcome
}}
"""


def table_address() -> int:
    return int(_engine().get_global_value_address("table"))


def invoke_address() -> int:
    """Of `invoke(frame, handler)`, which also waits for the handler's future. It gives an error."""
    return int(_engine().get_function_address("invoke"))


def take_message(error: int) -> str:
    """This destroys the error."""
    message = ctypes.c_char_p.from_address(error).value or b""
    destroy = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
        _engine().get_function_address("destroy_error")
    )
    destroy((ctypes.c_uint64 * 3)(24, 0, error))
    return message.decode(errors="replace")


def _data() -> str:
    texts = {"refusal": _REFUSAL, "no_stream": _NO_STREAM, "no_ordinal": _NO_ORDINAL}
    lines = [f'@{n} = private constant [{len(x) + 1} x i8] c"{x}\\00"' for n, x in texts.items()]
    slots = _SLOTS.split()
    version = [24, 0, _VERSION[0] | _VERSION[1] << 32]
    head = [8 * (3 + len(version) + len(slots)), 0, *version, 0]
    fields = [f"i64 {x}" for x in head] + [f"ptr @{x}" for x in slots + ["refuse"] * _SPARE_SLOTS]
    types = ", ".join(field.split()[0] for field in fields)
    return "\n".join([*lines, f"@table = global {{{types}}} {{{', '.join(fields)}}}"])


@once
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=0)
    module = llvm.parse_assembly(_FUNCTIONS + _data(), llvm.create_context())
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine
