"""Operations among devices, as NCCL calls."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_size_t, c_void_p
from dataclasses import dataclass, replace
from typing import Any

from insitu.cuda.device import Allocation
from insitu.cuda.libraries.calls import Addresses, Enqueue, LibraryCall
from insitu.cuda.libraries.peers import Channel, Peers, peers_of
from insitu.cuda.libraries.session import Session
from insitu.hlo import Instruction, Shape
from insitu.hlo.collectives import BROADCAST, COLLECTIVES, PERMUTE
from insitu.hlo.groups import Groups
from insitu.hlo.shape import DTYPES, U8, array_shape
from insitu.passes.collectives import Network

_TYPES = {"s8": 0, "u8": 1, "s32": 2, "u32": 3, "s64": 4, "u64": 5, "f32": 7, "f64": 8}
_BYTE, _SUM = _TYPES["u8"], 0
_SEND, _RECEIVE = "post-send", "await-recv"

NETWORK = Network(
    summed_types=frozenset(DTYPES[name] for name in _TYPES),
    max_direct_group=1,
    waits=False,
    latency=10e-6,
    bandwidth=100e9,
    memory_bandwidth=2e12,
    flops=50e12,
)


@dataclass(frozen=True)
class Collective(LibraryCall):
    opcode: str
    shape: Shape  # of the result, or of what is sent
    channel: Channel
    pairs: Groups

    @staticmethod
    def of(inst: Instruction) -> Collective | None:
        pairs = inst.attrs.get("source_target_pairs", ())
        if inst.opcode in (_SEND, _RECEIVE):
            shape = inst.operands[0].shape if inst.opcode == _SEND else inst.shape
            return Collective(inst.opcode, shape, Channel((), inst.attrs["tag"]), pairs)
        if inst.opcode not in COLLECTIVES:
            return None
        channel = Channel(inst.attrs.get("replica_groups", ()))
        return Collective(inst.opcode, inst.shape, channel, pairs)

    @property
    def name(self) -> str:
        return f"nccl {self.opcode.removeprefix('post-').removeprefix('await-')}"

    @property
    def workspace_bytes(self) -> int:
        return 1

    @property
    def is_collective(self) -> bool:
        return True

    def plan(self, session: Session) -> Enqueue:
        peers = peers_of(session.device)
        peers.connect(self.channel)
        if self.opcode in (_SEND, _RECEIVE):
            self._open_paths(peers)

        def enqueue(at: Addresses) -> None:
            self._enqueue(peers, session.stream, at)
            peers.report_progress(session.stream)

        return enqueue

    def _open_paths(self, peers: Peers) -> None:
        """NCCL connects two ranks at their first transfer, and waits until both have asked."""
        device, byte = peers.device, replace(self, opcode=PERMUTE, shape=array_shape(U8))
        source, target = Allocation(device, 1), Allocation(device, 1)
        byte._enqueue(peers, device.stream, Addresses([source.address], [target.address], 0))
        device.call("cuStreamSynchronize", device.stream)

    def _enqueue(self, peers: Peers, stream: int, at: Addresses) -> None:
        def call(name: str, *arguments: Any) -> None:
            peers.call(name, *arguments, peers.communicators[self.channel], c_void_p(stream))

        if self.opcode in ("all-reduce", "reduce-scatter", "all-gather", BROADCAST):
            name, *rest = self._among_all()
            return call(name, c_void_p(at.operands[0]), c_void_p(at.results[0]), *rest)
        size, targets, sources = self._transfers(peers.world.rank)
        if not size:
            return
        if not sources and self.opcode != _SEND:
            peers.device.call("cuMemsetD8Async", at.results[0], 0, size, stream)
        peers.call("ncclGroupStart")  # Together, so that no send waits for a later receive.
        for name, ranks, arrays in (
            ("ncclSend", targets, at.operands),
            ("ncclRecv", sources, at.results),
        ):
            for block, rank in enumerate(ranks):
                call(name, c_void_p(arrays[0] + block * size), c_size_t(size), _BYTE, rank)
        peers.call("ncclGroupEnd")

    def _among_all(self) -> tuple[Any, ...]:
        """The function, and its arguments after the two arrays."""
        shape = self.shape
        if self.opcode == BROADCAST:
            return "ncclBroadcast", c_size_t(shape.bytes), _BYTE, 0
        if self.opcode == "all-gather":
            return "ncclAllGather", c_size_t(shape.bytes // len(self.channel.groups[0])), _BYTE
        name = "ncclAllReduce" if self.opcode == "all-reduce" else "ncclReduceScatter"
        return name, c_size_t(shape.size), _TYPES[shape.dtype.name], _SUM

    def _transfers(self, rank: int) -> tuple[int, Sequence[int], Sequence[int]]:
        """The bytes of a block, and by place in the group, where each goes and comes from."""
        if self.opcode == "all-to-all":
            everyone = range(len(self.channel.groups[0]))
            return self.shape.bytes // len(everyone), everyone, everyone
        sent = self.pairs if self.opcode != _RECEIVE else ()
        received = self.pairs if self.opcode != _SEND else ()
        targets = [target for source, target in sent if source == rank]
        sources = [source for source, target in received if target == rank]
        return self.shape.bytes, targets, sources
