"""A *stub* is a module that only calls a program. This makes one, and has XLA load it.

XLA takes ten times as long to compile a stub as to load a stored one. The stubs of all programs
with one signature differ only in their tickets, so one compile serves them all, in any process.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import lru_cache
from threading import Thread
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jaxlib.version import __version__ as jaxlib_version

from insitu import cache
from insitu.cpu.native import host_target
from insitu.frontend.custom_call import emit_call
from insitu.frontend.modules import attributes_of_arguments, main_of, nameless_text
from insitu.frontend.programs import NO_TICKET

KEPT_STUBS = 512


def stub_for(module: Any, target: str, ticket: int) -> Any:
    """With the module's signature, and its attributes."""
    main, aliases = main_of(module), {}
    for number, attributes in enumerate(attributes_of_arguments(module)):
        if "tf.aliasing_output" in attributes:
            aliases[number] = attributes["tf.aliasing_output"].value
    with module.context, ir.Location.unknown():
        stub = ir.Module.create()
        for name in ("sym_name", "mhlo.num_partitions", "mhlo.num_replicas"):
            stub.operation.attributes[name] = module.operation.attributes[name]
        with ir.InsertionPoint(stub.body):
            for each in module.body.operations:
                if each.operation.name == "sdy.mesh":
                    each.operation.clone()
            entry: Any = func.FuncOp("main", main.type)
        for name in ("arg_attrs", "res_attrs"):
            if name in main.attributes:
                entry.attributes[name] = main.attributes[name]
        with ir.InsertionPoint(block := entry.add_entry_block()):
            types = main.type.results
            func.ReturnOp(emit_call(target, ticket, block.arguments, types, aliases, True))
    return stub


def is_stub(module: Any) -> bool:
    """Of a module that calls one program."""
    return len(main_of(module).entry_block.operations) == 2 == len(module.body.operations) + 1


def start_loading(
    stub: Any, own_ticket: int, client: Any, devices: Any, options: Any
) -> Callable[[int, Sequence[Any]], Any]:
    """What gives XLA's executable, for a ticket and host callbacks. XLA compiles meanwhile."""
    text = nameless_text(stub).replace(str(own_ticket), str(NO_TICKET))
    versions = jax.__version__, jaxlib_version, repr(host_target())
    key = cache.digest([text, options.SerializeAsString(), *versions])
    stored, compiled = _in_memory(key), Future[bytes]()

    def compile() -> None:
        try:
            executable = client.compile_and_load(text, list(devices), options)
            compiled.set_result(client.serialize_executable(executable))
        except BaseException as error:
            compiled.set_exception(error)

    def load(ticket: int, callbacks: Sequence[Any]) -> Any:
        if not stored:
            stored.append(cache.cached([key], compiled.result))
        data = stored[0].replace(b"%d" % NO_TICKET, b"%d" % ticket)
        return client.deserialize_executable(data, devices, options, callbacks)

    if not stored:
        stored.extend(cache.look_up([key]))
    if not stored:
        Thread(target=compile).start()
    return load


@lru_cache(KEPT_STUBS)
def _in_memory(key: bytes) -> list[bytes]:
    """Empty until the stub has been compiled or read."""
    return []
