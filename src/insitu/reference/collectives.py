"""Operations among devices. Each device is a thread, and arrays pass through mailboxes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import reduce
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from insitu.hlo import HloError, Instruction, Shape
from insitu.hlo.collectives import BROADCAST, PERMUTE, RAGGED, Grid, ranks_of
from insitu.hlo.shape import Array

PATIENCE_SECONDS = 20


@dataclass(frozen=True)
class Device:
    grid: Grid
    rank: int = 0
    mail: dict[Hashable, SimpleQueue[Any]] = field(default_factory=dict)  # shared by all devices

    def post(self, target: int, value: Any, channel: int | None = None) -> None:
        self.mail.setdefault((self.rank, target, channel), SimpleQueue()).put(value)

    def take(self, inst: Instruction, source: int, channel: int | None = None) -> Any:
        try:
            box = self.mail.setdefault((source, self.rank, channel), SimpleQueue())
            return box.get(timeout=PATIENCE_SECONDS)
        except Empty:
            raise HloError(inst, f"nothing came from device {source}") from None

    def share(self, inst: Instruction, value: Any) -> tuple[tuple[int, ...], list[Any]]:
        """This device's group, and the value that each of its members gives."""
        group = next((g for g in ranks_of(inst, self.grid) if self.rank in g), ())
        for member in group:
            self.post(member, value)
        return group, [self.take(inst, member) for member in group]

    def send(self, inst: Instruction, value: Any, channel: int | None = None) -> None:
        if (target := dict(_pairs(inst)).get(self.rank)) is not None:
            self.post(target, value, channel)

    def receive(self, inst: Instruction, otherwise: Any, channel: int | None = None) -> Any:
        source = {target: source for source, target in _pairs(inst)}.get(self.rank)
        return otherwise if source is None else self.take(inst, source, channel)


DEVICE: ContextVar[Device] = ContextVar("device")


def _pairs(inst: Instruction) -> list[tuple[int, int]]:
    return [(source, target) for source, target in ranks_of(inst, DEVICE.get().grid)]


def collective(inst: Instruction, *given: Any) -> list[Array]:
    """`given` is the function that reduces, if there is one, and then the operands."""
    device, opcode, operands = DEVICE.get(), inst.opcode, given[len(inst.called) :]
    zeros = [np.zeros_like(x) for x in operands]
    if opcode == PERMUTE:
        device.send(inst, operands)
        return list(device.receive(inst, zeros))
    group, everyone = device.share(inst, operands)
    if opcode == BROADCAST:
        return list(everyone[0]) if group else zeros
    place, (axis,) = group.index(device.rank), inst.attrs.get("dimensions") or [0]
    if opcode == "all-to-all" and not inst.attrs.get("dimensions"):
        return [theirs[place] for theirs in everyone]
    results = []
    for xs in map(list, zip(*everyone, strict=True)):
        if opcode in ("all-to-all", "reduce-scatter"):
            xs = [np.split(x, len(group), axis)[place] for x in xs]
        if inst.called:
            results.append(reduce(lambda x, y: given[0](x, y)[0], xs))
        else:
            results.append(np.concatenate(xs, axis))
    return results


def _ragged(inst: Instruction, x: Array, output: Array, *lists: Array) -> Array:
    device, result = DEVICE.get(), output.copy()
    group, everyone = device.share(inst, (x, np.stack(lists[:3], 1)))
    for rows, slices in everyone:
        for start, size, target in np.split(slices, len(group))[group.index(device.rank)]:
            result[target : target + size] = rows[start : start + size]
    return result


def _zeros(shape: Shape) -> Any:
    if shape.is_tuple:
        return tuple(map(_zeros, shape.elements))
    return np.zeros(shape.dims, shape.dtype.numpy)


def _send(inst: Instruction, x: Any, token: Array) -> Any:
    DEVICE.get().send(inst, x, inst.attrs["channel_id"])
    return x, np.uint32(0), token


def _recv_done(inst: Instruction, posted: Any) -> Any:
    recv, zeros = inst.operands[0], _zeros(inst.shape.elements[0])
    return DEVICE.get().receive(recv, zeros, recv.attrs["channel_id"]), posted[-1]


BETWEEN_DEVICES: dict[str, Callable[..., Any]] = {
    "replica-id": lambda _: np.uint32(DEVICE.get().rank // DEVICE.get().grid.partitions),
    "partition-id": lambda _: np.uint32(DEVICE.get().rank % DEVICE.get().grid.partitions),
    RAGGED: _ragged,
    "send": _send,
    "send-done": lambda inst, _: _zeros(inst.shape),
    "recv": lambda _, token: (None, np.uint32(0), token),
    "recv-done": _recv_done,
}
