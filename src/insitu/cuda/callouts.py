"""Other people's code: a user's kernel, a handler that takes a stream, or code for the host."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from insitu.callouts import Callout, Host
from insitu.callouts.callout import GPU_TARGETS, stored_shape
from insitu.callouts.config import parse_config
from insitu.callouts.native import NativeCall
from insitu.cuda.commands import Argument, Callback, Launch
from insitu.cuda.device import Device, download, upload
from insitu.cuda.layout import LIBRARY_ALIGNMENT, Places
from insitu.cuda.libraries.calls import Enqueue, LibraryCall
from insitu.cuda.libraries.session import Session
from insitu.hlo import HloError, Instruction

USER_KERNEL = "__gpu$xla.gpu.ptx"  # XLA's name for it


def user_kernel(inst: Instruction) -> Callable[[Places], Launch]:
    """It takes a pointer to each operand, with those to the results last or at `output_indices`."""
    try:
        config = parse_config(inst.attrs.get("backend_config", ""))
    except ValueError as error:
        raise HloError(inst, f"bad backend_config: {error}") from None
    name, data = config.get("name"), config.get("kernel_data")
    if not isinstance(name, str) or not isinstance(data, str | bytes) or not data:
        raise HloError(inst, "backend_config needs the strings `name` and `kernel_data`")

    def number(key: str, least: int) -> int:
        value = config.get(key, np.int32(least))
        if not isinstance(value, np.integer) or not least <= value < 2**31:
            raise HloError(inst, f"`{key}` must be an integer of at least {least}")
        return int(value)

    grid, block = (tuple(number(f"{of}_{x}", 1) for x in "xyz") for of in ("grid", "block"))
    image, shared = data.encode() if isinstance(data, str) else data, number("shared_mem_bytes", 0)
    positions = _result_positions(inst, config)

    def make(at: Places) -> Launch:
        arguments: list[Argument] = [*at.operands]
        for position, result in sorted(zip(positions, at.results, strict=True)):
            arguments.insert(position, result)
        return Launch(f"kernel {inst.name}", name, grid, block, shared, arguments, image)

    return make


def _result_positions(inst: Instruction, config: Mapping[str, Any]) -> list[int]:
    results = len(inst.shape.leaves())
    every = range(len(inst.operands) + results)
    positions = np.ravel(config.get("output_indices", every[len(inst.operands) :])).tolist()
    if not len({*positions} & {*every}) == len(positions) == results:
        raise HloError(inst, "`output_indices` must give each result a place of its own")
    return [int(position) for position in positions]


@dataclass(frozen=True)
class HandlerCall(LibraryCall):
    """A user's native function that puts work on a stream. It is traced as a library is."""

    native: NativeCall = field(repr=False)

    @staticmethod
    def of(callout: Callout) -> HandlerCall:
        return HandlerCall(NativeCall(callout, GPU_TARGETS[callout.target]))

    def __reduce__(self) -> tuple[Any, ...]:
        """The process that loads it has the target at another address."""
        return HandlerCall.of, (self.native.callout,)

    @property
    def traceable(self) -> bool:
        return self.native.target.can_be_captured

    @property
    def name(self) -> str:
        return self.native.callout.target

    @property
    def workspace_bytes(self) -> int:
        return LIBRARY_ALIGNMENT

    def plan(self, session: Session) -> Enqueue:
        return lambda at: self.native.on_pointers([*at.operands, *at.results], session.stream)


def host_call(inst: Instruction) -> Callable[[Places], Callback]:
    callout = Callout.of(inst)
    return lambda at: Callback(callout.description, at.every, partial(_bind, callout))


def _bind(callout: Callout, host: Host, device: Device) -> Callable[[Sequence[int], int], None]:
    call, count = host.bind(callout), len(callout.operands)
    shapes = [*callout.operands, *callout.results]
    if isinstance(call, NativeCall):  # Its operands are already stored as it expects.
        shapes = list(map(stored_shape, shapes))

    def run(addresses: Sequence[int], stream: int) -> None:
        device.call("cuStreamSynchronize", stream)
        arrays = [np.zeros(shape.dims, shape.dtype.numpy) for shape in shapes]
        for array, address in zip(arrays[:count], addresses[:count], strict=True):
            download(device, array, address, stream)
        if isinstance(call, NativeCall):
            call.on_pointers([array.ctypes.data for array in arrays])
        else:
            arrays[count:] = [np.asarray(result, order="C") for result in call(arrays[:count])]
        for array, address in zip(arrays[count:], addresses[count:], strict=True):
            upload(device, address, array, stream)

    return run


def rng_state(inst: Instruction) -> Callable[[Places], Callback]:
    """The state is a 128-bit counter, low word first, that the executable keeps on the host."""
    if inst.shape.bytes != 16:
        raise HloError(inst, f"the state has 128 bits, which {inst.shape} does not")

    bind = partial(_bind_rng_state, inst.attrs["delta"])
    return lambda at: Callback(f"rng state {inst.name}", at.every, bind)


def _bind_rng_state(delta: int, host: Host, device: Device) -> Callable[[Sequence[int], int], None]:
    def run(addresses: Sequence[int], stream: int) -> None:
        upload(device, addresses[0], host.rng_state, stream)
        count = int.from_bytes(host.rng_state.tobytes(), "little") + delta
        host.rng_state[:] = count % 2**64, (count >> 64) % 2**64

    return run
