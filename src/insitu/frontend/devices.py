"""Compiles a module for several CPU devices of this process.

XLA starts to compile it, and partitions it. Before XLA makes any code, a hook gives it a stub in
exchange for what it has. insitu compiles the module of one device, as the partitioner left it. So
XLA still chooses the shardings, and gives each device its shards and a thread.
"""

from __future__ import annotations

import itertools
import re
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
from jax.extend import xla
from jax.extend.mlir import ir
from jax.interpreters import mlir

from insitu import jax_internals
from insitu.cpu.commands import CpuCommandBuffer
from insitu.cpu.team import Team, TeamBackend
from insitu.errors import Error
from insitu.frontend import handler, lowering
from insitu.frontend.marks import Mark, note_ticket
from insitu.frontend.modules import compile_module
from insitu.frontend.programs import Compiled
from insitu.hlo.shape import tuple_shape
from insitu.hlo.spellings import format_aliasing, format_ints

DUMP_FOLDER = "xla_dump_to"
_HOOK = "insitu"
_SHARDING_FIELDS = (12, 14)  # of an HloModuleProto: its result's and its parameters'
_ALIASING = re.compile(r", input_output_alias=\{.*?\) \}")
_LAYOUT = re.compile(r"\]\{([\d,]*)(:E)?")
_KEEPS_ALIASING = jax.__version_info__ >= (0, 12)  # Before that, the exchange undoes donation.
_numbers, _lock = itertools.count(), threading.RLock()


@contextmanager
def dump_options() -> Iterator[dict[str, Any]]:
    """XLA offers the partitioned module only as a dump."""
    with tempfile.TemporaryDirectory(prefix="insitu-") as folder:
        yield {
            DUMP_FOLDER: folder,
            "xla_dump_hlo_pass_re": "spmd-partitioning",
            "xla_dump_large_constants": True,
            "xla_backend_optimization_level": 0,
        }


def partitioned_text(options: dict[str, Any]) -> str:
    dumps = sorted(Path(options[DUMP_FOLDER]).glob("*after_spmd-partitioning*.txt"))
    if not dumps:
        raise Error("XLA did not dump the partitioned module: does XLA_FLAGS forbid that?")
    return dumps[-1].read_text("utf-8")


def compile_for_devices(
    module: Any, callbacks: Sequence[Any], mark: Mark, client: Any, devices: Any, options: Any
) -> Any:
    """Gives XLA's executable."""
    if client.platform != "cpu" or not devices.is_fully_addressable:
        raise Error("insitu runs on several GPUs or processes only as ranks")
    name, made, faults = f"insitu.{next(_numbers)}", _Keeper(), list[BaseException]()

    def exchange(proto: bytes) -> bytes | None:
        theirs = jax_internals.load_hlo(proto)
        if theirs.name != name:  # Another thread's.
            return None
        try:
            header = theirs.to_string().partition("\n")[0]
            _require_plain_arrays(header)
            head, rest = partitioned_text(dumping).split("\n", 1)
            head = _ALIASING.sub("", head).replace(name, _HOOK, 1)
            head += "".join(_ALIASING.findall(header)) * _KEEPS_ALIASING
            backend = TeamBackend(timed=lowering.mode_for(mark) == "timed")
            executable = compile_module(module, callbacks, mark, backend, f"{head}\n{rest}")
            assert isinstance(executable.commands, CpuCommandBuffer)
            team = Team(executable.commands, len(devices))
            made.compiled = Compiled(mark.name, executable, team)
            made.compiled.enter(team.entry, False, team.address)
            stub = jax_internals.parse_hlo(_stub(made.compiled, len(devices), ")->(" in header))
        except BaseException as error:  # It would lose its type on the way through XLA.
            faults.append(error)
            raise
        return bytes(stub.as_serialized_hlo_module_proto()) + _fields(proto, _SHARDING_FIELDS)

    renamed = ir.Module.parse(mlir.module_to_bytecode(module), module.context)
    renamed.operation.attributes["sym_name"] = ir.StringAttr.get(name, module.context)
    options = type(options).ParseFromString(options.SerializeAsString())
    with _lock, dump_options() as dumping:
        options.env_option_overrides = [*options.env_option_overrides, *dumping.items()]
        xla.register_hlo_module_transformation(exchange, name=name, platforms="cpu")
        try:
            loaded = client.compile_and_load(renamed, devices, options, [made])
        except RuntimeError as error:
            raise faults[0] if faults else error from None
        finally:
            xla.clear_hlo_module_transformation(name=name, platforms="cpu")
    with module.context:
        note_ticket(module, made.compiled.ticket)  # for `explain`
    lowering.announce(made.compiled)
    return loaded


class _Keeper:
    """XLA wants the host callbacks, which keep the program alive, before there is a program."""

    compiled: Compiled

    def __call__(self) -> None:
        raise NotImplementedError


def _require_plain_arrays(header: str) -> None:
    """It is too late to ask XLA for a conversion."""
    for axes, packing in _LAYOUT.findall(header):
        order = [int(axis) for axis in axes.split(",") if axis]
        if packing or order != sorted(order, reverse=True):
            raise Error(
                "a function for several devices takes and gives only row-major arrays, and none"
                " with elements of 2 or 4 bits"
            )


def _stub(compiled: Compiled, count: int, gives_tuple: bool) -> str:
    """The call's first operand is the number of the device."""
    executable = compiled.executable
    assert isinstance(executable.commands, CpuCommandBuffer)
    given, made = executable.argument_shapes, executable.commands.image.results
    aliases = tuple(((at,) * gives_tuple, (n, ())) for n, at in executable.aliases.items())
    donated = format_aliasing(aliases)
    shared = ", ".join(f"{format_ints(at)}: ({n + 1}, {{}})" for at, (n, _) in aliases)
    lines = [
        f"HloModule {_HOOK}, num_partitions={count}"
        + f", input_output_alias={donated}" * bool(aliases),
        "ENTRY main {",
        "device = u32[] partition-id()",
        *(f"x{n} = {shape} parameter({n})" for n, shape in enumerate(given)),
        f"ROOT call = {tuple_shape(made) if gives_tuple else made[0]}",
        f"custom-call(device{''.join(f', x{n}' for n in range(len(given)))}),",
        f'custom_call_target="{handler.register("cpu")}", api_version=API_VERSION_TYPED_FFI,',
        f"custom_call_has_side_effect=true, output_to_operand_aliasing={{{shared}}},",
        f"backend_config={{program = {compiled.ticket} : i64}}",
        "}",
    ]
    return "\n".join(lines)


def _fields(message: bytes, numbers: Sequence[int]) -> bytes:
    """Some of a protocol buffer's fields, all of which are numbers or have a length."""
    found, at = [], 0

    def number() -> int:
        nonlocal at
        start = at
        while message[at] & 0x80:
            at += 1
        at += 1
        return sum((byte & 0x7F) << 7 * n for n, byte in enumerate(message[start:at]))

    while (start := at) < len(message):
        tag, value = number(), number()
        at += value if tag & 7 else 0
        if tag >> 3 in numbers:
            found.append(message[start:at])
    return b"".join(found)
