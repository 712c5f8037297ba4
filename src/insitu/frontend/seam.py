"""The seam: a wrapper of the one function through which JAX has XLA compile a module.

A module is insitu's inside `insitu.enabled()`, or if it has a mark. XLA then gets only a stub. Any
other module is XLA's, and may call programs that were compiled while it was being lowered.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from insitu import jax_internals
from insitu.cache import once
from insitu.collectives.world import is_launched
from insitu.errors import Error
from insitu.forks import once_xla_is_lost
from insitu.frontend import handler, lowering, programs, stubs
from insitu.frontend.marks import Mark, mark_of, plain_name, tickets_of
from insitu.frontend.modules import compile_module, donates
from insitu.frontend.programs import NO_TICKET, Compiled

# Each is told the name of a function that stays on XLA, and why.
LISTENERS: list[Callable[[str, str], None]] = []

_PLACE = re.compile(r"^<hlo>:\d+:\d+: |\n.*\n *\^")  # in text that the user has not seen
_signature = cache(inspect.signature)  # Its parameters differ between versions of JAX.


@once
def install() -> None:
    jax_internals.require_all()
    lowering.install()
    jax_internals.wrap("compile_for_xla", _compile)
    once_xla_is_lost(_stand_in_for_xla)
    if is_launched():
        from insitu.frontend.sharded import compile_for_ranks

        jax_internals.wrap("compile_lowering", compile_for_ranks)


def _stand_in_for_xla() -> None:
    from insitu.frontend.forked import take_over

    take_over()


def _is_only_to_partition(options: Any) -> bool:
    return "spmd-partitioning" in dict(options.env_option_overrides).values()


def _compile(on_xla: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = _signature(on_xla).bind(*args, **kwargs).arguments
    module, client, devices = given["computation"], given["backend"], given["executable_devices"]
    mark = mark_of(module)
    called = [programs.with_ticket(ticket) for ticket in tickets_of(module) if len(devices) == 1]
    callbacks, options = [*given["host_callbacks"], *called], given["compile_options"]

    def compile_on_xla(module: Any, callbacks: Sequence[Any]) -> Any:
        return on_xla(**given | {"computation": module, "host_callbacks": callbacks})

    def start_loading(stub: Any, own_ticket: int) -> Callable[[int, Sequence[Any]], Any]:
        return stubs.start_loading(stub, own_ticket, client, devices, options)

    def compile_on_insitu(mark: Mark) -> Any:
        if len(devices) > 1:
            from insitu.frontend.devices import compile_for_devices

            return compile_for_devices(module, callbacks, mark, client, devices, options)
        platform = lowering.handler_for(devices[0].client.platform.replace("gpu", "cuda"))
        on_cpu = platform is handler and handler.register("cpu")
        load = on_cpu and start_loading(stubs.stub_for(module, on_cpu, NO_TICKET), NO_TICKET)
        backend = platform.backend(lowering.mode_for(mark))
        compiled = Compiled(mark.name, compile_module(module, callbacks, mark, backend))
        target, address = platform.connect(compiled.executable)
        compiled.enter(address, donates(module))
        lowering.announce(compiled)
        if load:
            return load(compiled.ticket, [compiled])
        return compile_on_xla(stubs.stub_for(module, target, compiled.ticket), [compiled])

    if _is_only_to_partition(options):  # A cached compilation would leave no dump.
        return client.compile_and_load(module, devices, options, callbacks)
    if len(called) == 1 and stubs.is_stub(module):
        if client.platform != "cpu":
            return compile_on_xla(module, callbacks)
        return start_loading(module, called[0].ticket)(called[0].ticket, callbacks)
    if mark:
        return compile_on_insitu(mark)
    name = plain_name(module.operation.attributes["sym_name"].value)
    if lowering.IS_ENABLED.value:
        try:
            return compile_on_insitu(Mark(name))
        except Exception as error:  # Even a fault of insitu's own must not stop a script.
            reason = _PLACE.sub("", str(error)) if isinstance(error, Error) else repr(error)
        executable = compile_on_xla(module, callbacks)  # A faulty module gets XLA's error.
        for listener in LISTENERS.copy():
            listener(name, reason)
        return executable
    return compile_on_xla(module, callbacks)
