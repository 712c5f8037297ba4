"""Runs a program for several devices on as many threads of this process: a *team*.

Each ordered pair of devices has a box. A sender puts the address of its data there, and the
receiver copies the data and empties the box. The devices of a program that has collectives also
meet at its end, so that they fail together if one does, and start the next call with empty boxes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from insitu.cache import once
from insitu.codegen.function import Function, Values
from insitu.codegen.timings import Timings
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER, Operand, Value
from insitu.cpu import native
from insitu.cpu.backend import CpuBackend
from insitu.cpu.collectives import NETWORK, Calls
from insitu.cpu.commands import CpuCommandBuffer
from insitu.cpu.support import python
from insitu.cpu.support.system import pause, update_atomically
from insitu.hlo import HloError
from insitu.hlo.collectives import BROADCAST
from insitu.hlo.shape import S32, S64, U32
from insitu.memory.buffers import POINTER_BYTES

# A team's words. After these come each device's code, and then the boxes.
_SIZE, _MEETS, _FAILURE, _ARRIVALS, _MEETINGS, _VERDICT, _ENTRIES = range(7)
_NOBODY = -1
_SPINS, _YIELDS, _NAP_MICROSECONDS = 100, 2000, 50
_ENTRY = "run_on_device"


class _TeamCalls(Calls):
    """The whole of a collective happens at its done."""

    def finish(self) -> None:
        if self.inst.opcode == "replica-id":
            return super().finish()
        if self.inst.opcode == BROADCAST or not self.site.scratch:
            raise HloError(self.inst, "this needs ranks: run the script with `insitu run -n`")
        self._later: dict[str, list[Values]] = {"receive": [], "await": []}
        self.start()
        for name, calls in self._later.items():
            for arguments in calls:
                self._call(name, arguments)

    def transfer(
        self, name: str, data: Value, size: int, rank: Value, tag: int, request: Value
    ) -> None:
        team, own = self.word("team").cast("inttoptr", POINTER), self.word("rank")
        is_sent = name == "Isend"
        arguments = [team, *((own, rank) if is_sent else (rank, own)), data, self.f.index(size)]
        self._later["await" if is_sent else "receive"].append(arguments)
        if is_sent:
            self._call("offer", arguments)

    def _call(self, name: str, arguments: Values) -> None:
        self.f.call(self.f.helper(f"team.{name}", lambda: _step(self.f.unit, name)), *arguments)


class TeamBackend(CpuBackend):
    network = replace(NETWORK, max_direct_group=sys.maxsize, waits=False, bandwidth=float("inf"))
    calls = _TeamCalls


@dataclass(frozen=True)
class _Seat:
    """What a link asks of a world."""

    rank: int
    team: int
    nobody: int = _NOBODY


class Team:
    """`entry(table, _, address)` runs the device whose number is the table's first array."""

    def __init__(self, commands: CpuCommandBuffer, size: int) -> None:
        self._words = np.zeros(_ENTRIES + size + size * size, np.uint64)
        self.entry, self.address = _library().address(_ENTRY), self._words.ctypes.data
        # A profile is of the first device.
        apart = [replace(x) if isinstance(x, Timings) else x for x in commands.image.externals]
        image = replace(commands.image, externals=apart)
        self._members = [
            commands,
            *(CpuCommandBuffer(image, commands.host) for _ in range(size - 1)),
        ]
        self._words[_SIZE] = size
        for rank, member in enumerate(self._members):
            self._words[_ENTRIES + rank] = member.address
            if member.connection:
                member.connection.fill(_Seat(rank, self.address))
                self._words[_MEETS] = ("team",) in member.connection.link.needs


def _read(team: Value, word: Operand) -> Value:
    return team.f.emit(f"load atomic i64, {team.offset(word, S64)} seq_cst, align 8", S64)


def _write(team: Value, word: Operand, value: Operand) -> None:
    update_atomically("xchg", team.offset(word, S64), value)


def _wait_while(f: Function, is_pending: Callable[[], Value]) -> None:
    def idle(state: Values) -> Values:
        (turns,) = state
        patience = (turns > _SPINS).resize(S32) + (turns > _YIELDS).resize(S32)
        nap = f.constant(S32, _NAP_MICROSECONDS)
        f.switch(
            patience,
            [lambda: pause(f), lambda: f.call("sched_yield"), lambda: f.call("usleep", nap)],
        )
        return [turns + 1]

    f.while_loop([f.index(0)], lambda _: is_pending(), idle)


def _step(unit: Unit, name: str) -> Function:
    f = Function(unit, [POINTER, S64, S64, POINTER, S64])
    team, sender, receiver, data, size = f.parameters
    box = (sender + 1) * _read(team, _SIZE) + receiver + _ENTRIES

    def give_up() -> None:
        """Only after the meeting is no other device reading this one's memory."""
        _meet(team)
        f.call(python.LEAVE_PROGRAM, team)

    def wait(is_pending: Callable[[Value], Value]) -> None:
        _wait_while(f, lambda: is_pending(_read(team, box)) & _read(team, _FAILURE).equals(0))
        f.when(is_pending(_read(team, box)), give_up, rare=True)

    def act() -> None:
        if name == "offer":
            _write(team, box, data.cast("ptrtoint", S64))
        elif name == "receive":
            wait(lambda offered: offered.equals(0))
            f.call("memmove", data, _read(team, box).cast("inttoptr", POINTER), size)
            _write(team, box, 0)
        else:
            wait(lambda offered: offered.differs(0))

    f.when(sender.differs(_NOBODY) & receiver.differs(_NOBODY), act)
    return f


def _meet(team: Value) -> None:
    f, size, meetings = team.f, _read(team, _SIZE), _read(team, _MEETINGS)

    def close() -> None:
        _write(team, _VERDICT, update_atomically("xchg", team.offset(_FAILURE, S64), 0))
        boxes = team.offset(size + _ENTRIES, S64)
        f.call("memset", boxes, f.constant(S32, 0), size * size * POINTER_BYTES)
        _write(team, _ARRIVALS, 0)
        _write(team, _MEETINGS, meetings + 1)

    is_last = (update_atomically("add", team.offset(_ARRIVALS, S64), 1) + 1).equals(size)
    f.when(is_last, close)
    _wait_while(f, lambda: _read(team, _MEETINGS).equals(meetings))


@once
def _library() -> native.Library:
    f = Function(Unit(native.host_target()), [POINTER, POINTER, POINTER], POINTER)
    table, _, team = f.parameters
    rank = f.load(f.load(table, POINTER), U32).resize(S64)
    entry = _read(team, rank + _ENTRIES).cast("inttoptr", POINTER)
    message = f.call_for(POINTER, entry, table.offset(1, POINTER))
    address = message.cast("ptrtoint", S64)

    def arrive() -> None:
        f.when(address.differs(0), lambda: _write(team, _FAILURE, address))
        _meet(team)

    def agree() -> Values:
        f.when(address.differs(team.cast("ptrtoint", S64)), arrive)  # or else it has given up
        return [_read(team, _VERDICT).cast("inttoptr", POINTER)]

    f.returns(*f.switch(_read(team, _MEETS).differs(0), [agree, lambda: [message]]))
    f.unit.define(f, _ENTRY)
    return native.load_cached(f.unit)
