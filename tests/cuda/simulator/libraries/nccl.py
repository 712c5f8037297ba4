"""NCCL. Each simulated device is in a process of its own, and MPI carries data between them.

As in the real one, a send blocks until it is received, the ranks must launch the same capture of a
collective, and a capture has event nodes unless NCCL_GRAPH_MIXING_SUPPORT is 0.
"""

import ctypes
import itertools
import os
import traceback

import numpy as np

from insitu.cuda.libraries.peers import UniqueId
from simulator.errors import require
from simulator.graphs import Work
from simulator.libraries.base import Library, exported, write

_TYPES = dict(enumerate(["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]))
_NAMES = itertools.count(1)
_MEETING = 1  # a tag
_C_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int, "l": ctypes.c_int64, "s": UniqueId}
_SIGNATURES = {}
_INVALID_ARGUMENT = 4


def c_function(name, signature):
    """Exports a method. The signature has a letter for each pointer, int, long and unique id."""
    _SIGNATURES[name] = signature.replace(" ", "")
    return exported(name)


def _mpi():
    from mpi4py import MPI

    return MPI


class Nccl(Library):
    """It is reached as the real one is: through C function pointers."""

    grouped = None  # the transfers since ncclGroupStart
    error = 0  # that has come about since a call

    def __getattr__(self, name):
        def call(*arguments):
            try:
                with self.entered(name):
                    self.exports()[name](self, *arguments)
            except Exception:  # It cannot cross the C call.
                traceback.print_exc()
                return _INVALID_ARGUMENT
            return 0

        callback = ctypes.CFUNCTYPE(ctypes.c_int, *map(_C_TYPES.get, _SIGNATURES[name]))(call)
        # Like a function of a CDLL, this one knows nothing of its arguments.
        bare = ctypes.cast(callback, ctypes.CFUNCTYPE(ctypes.c_int))
        bare.argtypes, bare.callback = None, callback
        setattr(self, name, bare)
        return bare

    def ncclCommGetAsyncError(self, communicator, status):
        """Any thread may ask, even while another is stuck in the driver."""
        assert communicator.value in self.things
        ctypes.cast(status, ctypes.POINTER(ctypes.c_int))[0] = self.error
        return 0

    def submit(self, stream, run):
        is_mixing = os.environ.get("NCCL_GRAPH_MIXING_SUPPORT") != "0"
        if has_events := is_mixing and self.driver.stream(stream).capture:
            self.driver.submit(stream, Work("wait_event"))
        super().submit(stream, run)
        if has_events:
            self.driver.submit(stream, Work("event_record"))

    @c_function("ncclGetUniqueId", "p")
    def unique_id(self, out):
        write(out, np.int64, [_mpi().COMM_WORLD.rank, next(_NAMES), *[0] * 14])

    @c_function("ncclCommInitRank", "pisi")
    def init_rank(self, out, size, name, rank):
        """The rank that made the name collects the others, as the real one does."""
        world, (root, tag) = _mpi().COMM_WORLD, np.frombuffer(name, np.int64)[:2].tolist()
        if world.rank == root:
            members = dict([(rank, root), *(world.recv(tag=tag) for _ in range(size - 1))])
            for member in set(members.values()) - {root}:
                world.send(members, member, tag + 10_000)
        else:
            world.send((rank, world.rank), root, tag)
            members = world.recv(source=root, tag=tag + 10_000)
        require(sorted(members) == [*range(size)], "the ranks do not agree")
        group = world.Get_group().Incl([members[n] for n in range(size)])
        made = self.make(peers=world.Create_group(group), calls=itertools.count(), paths=set())
        write(out, np.int64, made)

    def among(self, communicator, stream, source, given, target, dtype, combine):
        """`combine` makes this rank's result from everyone's `given` elements."""
        peers = self.things[communicator].peers
        name = self.name, next(self.things[communicator].calls)

        def run():
            mine = self.array(source, _TYPES[dtype], [given])
            names, arrays = zip(*peers.allgather(((name, given, dtype), mine)), strict=True)
            require(len(set(names)) == 1, f"the ranks make different calls, or captures: {names}")
            result = combine(np.stack(arrays), peers.rank)
            self.store(self.array(target, _TYPES[dtype], result.shape), result, mine)

        self.submit(stream, run)

    @c_function("ncclAllReduce", "ppl ii pp")
    def all_reduce(self, source, target, count, dtype, operation, *where):
        require(operation == 0, "only sums are simulated")
        self.among(*where, source, count, target, dtype, lambda xs, _: xs.sum(0))

    @c_function("ncclReduceScatter", "ppl ii pp")
    def reduce_scatter(self, source, target, count, dtype, operation, *where):
        require(operation == 0, "only sums are simulated")
        given = count * self.things[where[0]].peers.size
        self.among(
            *where, source, given, target, dtype, lambda xs, n: xs.sum(0).reshape(-1, count)[n]
        )

    @c_function("ncclAllGather", "ppl i pp")
    def all_gather(self, source, target, count, dtype, *where):
        self.among(*where, source, count, target, dtype, lambda xs, _: xs)

    @c_function("ncclBroadcast", "ppl ii pp")
    def broadcast(self, source, target, count, dtype, root, *where):
        self.among(*where, source, count, target, dtype, lambda xs, _: xs[root])

    @c_function("ncclGroupStart", "")
    def group_start(self):
        self.grouped, self.meetings = [], []

    @c_function("ncclSend", "pl ii pp")
    @c_function("ncclRecv", "pl ii pp")
    def transfer(self, address, count, dtype, peer, communicator, stream):
        require(self.grouped is not None, "a transfer outside a group can deadlock")
        peers, paths = self.things[communicator].peers, self.things[communicator].paths
        if (self.name, peer) not in paths:
            paths.add((self.name, peer))
            self.meetings.append((peers, peer, self.name == "ncclSend"))
        start = peers.Issend if self.name == "ncclSend" else peers.Irecv
        self.grouped.append(
            (stream, lambda: start(self.array(address, _TYPES[dtype], [count]), peer, 0))
        )

    @c_function("ncclGroupEnd", "")
    def group_end(self):
        """The first transfer between two ranks waits on the host until both have asked for it."""
        transfers, self.grouped = self.grouped, None
        meet = (
            (peers.Issend if sends else peers.Irecv)(bytearray(1), peer, _MEETING)
            for peers, peer, sends in self.meetings
        )
        _mpi().Request.Waitall(list(meet))
        for stream in {stream for stream, _ in transfers}:
            self.submit(stream, lambda: _mpi().Request.Waitall([start() for _, start in transfers]))
