"""Operations among devices, as MPI calls from native code.

Every call is one that does not block, and one loop does all the waiting: it gives way to other
processes, and lets Python see signals and give up on a rank that never answers.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from insitu.codegen.function import Function, Values
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER, Operand, Value
from insitu.collectives.link import Link
from insitu.cpu.launch import Site
from insitu.cpu.support import calls
from insitu.cpu.support.system import now
from insitu.hlo import HloError, Instruction, Shape
from insitu.hlo.collectives import BROADCAST, COLLECTIVES, PERMUTE, REDUCING
from insitu.hlo.shape import DTYPES, S32, S64, U32
from insitu.passes.collectives import Network

_SUMMED = {
    **{"f32": "FLOAT", "f64": "DOUBLE", "c64": "C_FLOAT_COMPLEX", "c128": "C_DOUBLE_COMPLEX"},
    **{"s32": "INT32_T", "s64": "INT64_T", "u32": "UINT32_T", "u64": "UINT64_T"},
}
NETWORK = Network(
    summed_types=frozenset(DTYPES[name] for name in _SUMMED),
    max_direct_group=8,
    waits=True,
    latency=5e-6,
    bandwidth=10e9,
    memory_bandwidth=20e9,
    flops=100e9,
)

_UNITS = {8: "UINT64_T", 4: "UINT32_T", 1: "BYTE"}
_REQUEST_BYTES, _STATUS_BYTES = 8, 64  # enough for any library
_SPINS, _NAP_MICROSECONDS = 100, 20
_AWAKE_NANOSECONDS, _TICK_NANOSECONDS = 20_000_000, 200_000_000


def _is_direct(inst: Instruction, network: Network) -> bool:
    """Whether each rank sends its blocks straight to each other one."""
    is_small_group = len(inst.attrs["replica_groups"][0]) <= network.max_direct_group
    return is_small_group and inst.opcode in ("all-gather", "all-to-all")


def _request_count(inst: Instruction, network: Network) -> int:
    if inst.opcode == PERMUTE:
        return 2
    return 2 * (len(inst.attrs["replica_groups"][0]) - 1) if _is_direct(inst, network) else 1


def request_bytes(inst: Instruction, network: Network) -> int:
    return _REQUEST_BYTES * _request_count(inst, network) if inst.opcode in COLLECTIVES else 0


class Calls:
    """Emits one instruction. `table` points to the words of the link."""

    def __init__(self, site: Site, link: Link, table: Value, network: Network) -> None:
        self.site, self.f, self.inst = site, site.f, site.instruction
        self.link, self.table, self.network = link, table, network

    def start(self) -> None:
        inst, (source,), (target,) = self.inst, self.site.operands, self.site.results
        requests, shape, opcode = self.site.scratch, inst.shape, inst.opcode
        assert requests
        if opcode == PERMUTE:
            self.receive_from_partner(target, shape, 0, requests)
            self.send_to_partner(source, shape, 0, requests.offset(_REQUEST_BYTES))
            return
        groups = inst.attrs["replica_groups"]
        block = shape.bytes // len(groups[0])
        if _is_direct(inst, self.network):
            return self.exchange(source, target, block, requests)
        ending = self.word("communicator", groups), requests
        if opcode in REDUCING:
            name = "Iallreduce" if opcode == "all-reduce" else "Ireduce_scatter_block"
            count, dtype = self.checked(shape.size), self.word("handle", _SUMMED[shape.dtype.name])
            self.call(name, source, target, count, dtype, self.word("handle", "SUM"), *ending)
        elif opcode == BROADCAST:
            self.copy(target, source, shape.bytes)
            self.call("Ibcast", target, *self.amount(shape.bytes), 0, *ending)
        else:
            name = "Iallgather" if opcode == "all-gather" else "Ialltoall"
            amount = self.amount(block)
            self.call(name, source, *amount, target, *amount, *ending)

    def finish(self) -> None:
        """The done of a collective, or the whole of anything else."""
        inst, operands, results = self.inst, self.site.operands, self.site.results
        if self.site.scratch:
            self.wait(self.site.scratch, _request_count(inst, self.network))
        elif inst.opcode == "replica-id":
            self.f.store(results[0], self.word("rank").resize(U32))
        elif inst.opcode == "post-send":
            self.send_to_partner(operands[0], inst.operands[0].shape, inst.attrs["tag"], results[0])
        elif inst.opcode == "post-recv":
            shape = inst.shape.elements[0]
            self.receive_from_partner(results[0], shape, inst.attrs["tag"], results[1])
        else:
            request = self.f.allocate(_REQUEST_BYTES)  # Waiting changes it.
            self.f.store(request, self.f.load(operands[1], S64))
            self.wait(request, 1)
            if inst.opcode == "await-recv":
                self.copy(results[0], operands[0], inst.shape.bytes)

    def exchange(self, source: Value, target: Value, block: int, requests: Value) -> None:
        groups = self.inst.attrs["replica_groups"]
        size, place = len(groups[0]), self.word("place", groups)

        def outgoing(at: Value) -> Value:
            return source if self.inst.opcode == "all-gather" else source.offset(at * block)

        for n, steps in enumerate(range(1, size)):
            behind, ahead = (self.word("member", groups, k) for k in (size - steps, steps))
            incoming = target.offset((place + (size - steps)) % size * block)
            first, second = (requests.offset((2 * n + k) * _REQUEST_BYTES) for k in (0, 1))
            self.transfer("Irecv", incoming, block, behind, 0, first)
            self.transfer("Isend", outgoing((place + steps) % size), block, ahead, 0, second)
        self.copy(target.offset(place * block), outgoing(place), block)

    def send_to_partner(self, source: Value, shape: Shape, tag: int, request: Value) -> None:
        partner = self.word("partner", self.inst.attrs["source_target_pairs"], 1)
        self.transfer("Isend", source, shape.bytes, partner, tag, request)

    def receive_from_partner(self, target: Value, shape: Shape, tag: int, request: Value) -> None:
        f, partner = self.f, self.word("partner", self.inst.attrs["source_target_pairs"], 0)
        clearing = target, f.constant(S32, 0), f.index(shape.bytes)
        f.when(partner.equals(self.word("nobody")), lambda: f.call("memset", *clearing))
        self.transfer("Irecv", target, shape.bytes, partner, tag, request)

    def transfer(
        self, name: str, data: Value, size: int, rank: Value, tag: int, request: Value
    ) -> None:
        self.call(name, data, *self.amount(size), rank, tag, self.word("communicator"), request)

    def copy(self, target: Value, source: Value, size: int) -> None:
        self.f.call("memmove", target, source, self.f.index(size))

    def wait(self, requests: Value, count: int) -> None:
        f, test = self.f, self.word("function", "Test").cast("inttoptr", POINTER)
        f.call(
            f.helper("mpi.wait", lambda: _wait(f.unit)), self.table, test, requests, f.index(count)
        )

    def amount(self, size: int) -> tuple[int, Value]:
        """So many bytes, as a count and a type."""
        unit = next(unit for unit in _UNITS if size % unit == 0)
        return self.checked(size // unit), self.word("handle", _UNITS[unit])

    def checked(self, count: int) -> int:
        if count >= 1 << 31:
            raise HloError(self.inst, f"MPI cannot move {count:,} elements in one message")
        return count

    def word(self, *need: Any) -> Value:
        place = calls.BINDING_WORDS + self.link.place_of(*need)
        return self.f.load(self.table.offset(place, S64), S64)

    def call(self, name: str, *arguments: Operand) -> None:
        function = self.word("function", name).cast("inttoptr", POINTER)
        self.f.call(function, *map(self.f.index, arguments))


def _wait(unit: Unit) -> Function:
    f = Function(unit, [POINTER, POINTER, POINTER, S64])
    binding, test, requests, count = f.parameters
    flag, status = f.allocate(4), f.allocate(_STATUS_BYTES)

    def until_done(request: Value, state: Values, idle: Callable[[Values], Values]) -> None:
        def is_pending(_: Values) -> Value:
            f.call(test, request, flag, status)
            return f.load(flag, S32).equals(0)

        f.while_loop(state, is_pending, idle)

    def give_way(began: Value, ticked: Value) -> Values:
        time = now(f)
        began = began.equals(0).select(time, began)
        nap = partial(f.call, "usleep", f.constant(S32, _NAP_MICROSECONDS))
        f.switch(time - began > _AWAKE_NANOSECONDS, [nap, partial(f.call, "sched_yield")])
        is_due = time - began.maximum(ticked) > _TICK_NANOSECONDS
        waited = (time - began).cast("inttoptr", POINTER)
        f.when(is_due, lambda: f.call(calls.CALL_OUT, binding, waited), rare=True)
        return [began, is_due.select(time, ticked)]

    def idle(state: Values) -> Values:
        spins, *times = state
        return [spins + 1, *f.switch(spins < _SPINS, [lambda: times, lambda: give_way(*times)])]

    with f.loop(0, count) as each:
        until_done(requests.offset(each.index * _REQUEST_BYTES), [f.index(0)] * 3, idle)
    return f
