"""How XLA starts a program on a GPU: the CPU's handler, with a launch on XLA's own stream.

Python records and patches the graphs, and then lists those that are ready. A call whose stream and
addresses are in that list is launched from native code, without the GIL. Nothing else may launch
the executable, as that would leave the list stale.
"""

from __future__ import annotations

import ctypes
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from insitu.codegen.function import Function, Values
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER, Value
from insitu.cpu import native
from insitu.cpu.support.python import put_aside
from insitu.cuda.backend import CudaBackend, CudaCommandBuffer
from insitu.cuda.graphs import MAX_INSTANCES
from insitu.errors import Error
from insitu.executable import Executable
from insitu.frontend import handler
from insitu.hlo.shape import PRED, S32, S64
from insitu.memory.buffers import POINTER_BYTES

# In 64-bit words, as xla/ffi/api/c_api.h has them.
_FRAME_API, _FRAME_CONTEXT = 2, 3
_GET_STREAM, _GET_DEVICE_ORDINAL = 10, 23
_STREAM_QUERY_BYTES, _ORDINAL_QUERY_BYTES = 32, 28
_ANSWER = 3  # A query has its own size, no extension, the context, and then this.

# The words of the list. Its first eight are a mutex, which Linux lets start as zeros. Each row is
# an executable graph and the addresses that it is for.
_ROW_COUNT, _STREAM, _EVENT, _CONTEXT, _PUSH, _LAUNCH, _RECORD, _POP, _ROWS = range(8, 17)
_DRIVER_FUNCTIONS = "cuCtxPushCurrent", "cuGraphLaunch", "cuEventRecord", "cuCtxPopCurrent"
_ENTRY = "launch"

_Words = ctypes.POINTER(ctypes.c_uint64)
_ApiFunction = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_Entry = ctypes.CFUNCTYPE(ctypes.c_void_p, _Words, _Words)

_entries: WeakKeyDictionary[Executable, object] = WeakKeyDictionary()  # what keeps each alive


def backend(mode: str) -> CudaBackend:
    return CudaBackend(timed=mode == "timed")


def connect(executable: Executable) -> tuple[str, int]:
    commands = executable.commands
    assert isinstance(commands, CudaCommandBuffer)
    ready = np.zeros(_ROWS + MAX_INSTANCES * (1 + commands.array_count), np.uint64)
    in_python = _Entry(partial(_launch, commands, ready))
    library = _native_entry(ready.ctypes.data, commands.array_count, native.address_of(in_python))
    _entries[executable] = in_python, library
    return handler.register("CUDA"), library.address(_ENTRY)


def _launch(commands: CudaCommandBuffer, ready: Any, table: Any, frame: Any) -> int | None:
    """Gives the address of a message if it fails. Native code holds the list's mutex."""
    ready[_ROW_COUNT] = 0
    try:
        device = commands.device(_ask(frame, _GET_DEVICE_ORDINAL, _ORDINAL_QUERY_BYTES))
        stream = _ask(frame, _GET_STREAM, _STREAM_QUERY_BYTES)
        with device.current():
            graphs = commands.launch(device, table[: commands.array_count], stream).ready_graphs()
        rows = [word for addresses, graph in graphs.items() for word in (graph, *addresses)]
        words = [len(graphs), stream, device.event(stream), int(device.context)]
        words += map(device.entry, _DRIVER_FUNCTIONS)
        ready[_ROW_COUNT : _ROWS + len(rows)] = [*words, *rows]
    except BaseException as error:  # It cannot pass through XLA, so it is raised afterwards.
        return put_aside(error)
    return None


def _ask(frame: Any, function: int, size: int) -> int:
    query = (ctypes.c_uint64 * (_ANSWER + 1))(size, 0, frame[_FRAME_CONTEXT])
    if _ApiFunction(ctypes.cast(frame[_FRAME_API], _Words)[function])(query):
        raise Error("XLA did not say on which GPU and stream to run")
    return int(query[_ANSWER])


def _native_entry(ready_address: int, array_count: int, in_python: int) -> native.Library:
    """Python also takes over if anything fails here, and says why when it fails again."""
    f = Function(Unit(native.host_target()), [POINTER, POINTER], POINTER)
    table, frame = f.parameters
    ready, slow = (f.index(at).cast("inttoptr", POINTER) for at in (ready_address, in_python))
    f.call("pthread_mutex_lock", ready)
    graph = _graph_for(ready, table, array_count)
    can_launch = _is_on_stream(frame, _word(ready, _STREAM)) & graph.differs(0)
    not_launched = [f.constant(PRED, False), f.constant(POINTER, 0)]
    natively = partial(_launch_natively, ready, graph)
    is_launched, message = f.switch(can_launch, [natively, lambda: not_launched])
    slowly = partial(f.call_for, POINTER, slow, table, frame)
    f.returns(*f.switch(is_launched, [lambda: [message], lambda: [slowly()]]))
    f.call("pthread_mutex_unlock", ready)
    f.unit.define(f, _ENTRY)
    code = native.object_code(f.unit.text(), f.target)
    return native.Library([code], native.imports_of(f.unit))


def _word(words: Value, number: Value | int) -> Value:
    return words.f.load(words.offset(number, POINTER), POINTER)


def _graph_for(ready: Value, table: Value, array_count: int) -> Value:
    """Or null."""
    f, count = ready.f, ready.f.load(ready.offset(_ROW_COUNT, S64), S64)

    def compare(state: Values) -> Values:
        number, found = state
        row = ready.offset(number * (1 + array_count) + _ROWS, POINTER)
        size = f.index(POINTER_BYTES * array_count)
        is_same = f.call_for(S32, "memcmp", row.offset(1, POINTER), table, size).equals(0)
        return [number + 1, is_same.select(_word(row, 0), found)]

    start = [f.index(0), f.constant(POINTER, 0)]
    return f.while_loop(start, lambda state: state[0] < count, compare)[1]


def _is_on_stream(frame: Value, stream: Value) -> Value:
    f = frame.f
    fields = [f.index(_STREAM_QUERY_BYTES), f.index(0), _word(frame, _FRAME_CONTEXT), f.index(0)]
    query = f.allocate(POINTER_BYTES * len(fields))
    for number, value in enumerate(fields):
        f.store(query.offset(number, POINTER), value)
    error = f.call_for(POINTER, _word(_word(frame, _FRAME_API), _GET_STREAM), query)
    return error.equals(0) & _word(query, _ANSWER).equals(stream)


def _launch_natively(ready: Value, graph: Value) -> Values:
    """Gives whether the graph has started, and a message if something failed after that."""
    f, no_message = ready.f, ready.f.constant(POINTER, 0)

    def launch() -> Values:
        stream = _word(ready, _STREAM)
        status = f.call_for(S32, _word(ready, _LAUNCH), graph, stream)
        later = f.call_for(S32, _word(ready, _RECORD), _word(ready, _EVENT), stream)
        later |= f.call_for(S32, _word(ready, _POP), f.allocate(POINTER_BYTES))
        message = native.c_string(f, "the CUDA driver reported an error after a launch")
        return [status.equals(0), later.equals(0).select(no_message, message)]

    is_current = f.call_for(S32, _word(ready, _PUSH), _word(ready, _CONTEXT)).equals(0)
    return f.switch(is_current, [launch, lambda: [f.constant(PRED, False), no_message]])
