"""Generates the native code that runs a grid of threads and checks their accesses to memory.

Blocks run one after another, as do the warps of a block between barriers and the lanes of a warp
between exchanges, each in a random order.

Running in turn would hide a data race, so races are looked for. A clock ticks at each block,
barrier and exchange. A table remembers which thread last wrote and first read an address, and
when. Two accesses race if one writes and no barrier lies between them. Within a warp, a shuffle
counts as the end of earlier reads, but does not publish writes. The table forgets on a collision,
so it can miss a race but not invent one.
"""

from contextlib import contextmanager

from insitu.codegen.function import Function
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER
from insitu.hlo.shape import PRED, S32, S64, U8, U64
from simulator.layout import WARP, Access, Fault, Launch, Space, State, Thread

SHADOW_ENTRIES, SHADOW_ENTRY_BYTES = 1 << 17, 40
UNDEFINED = 0x7FA5A5A5  # a NaN
_THREAD_BITS = 10
_PRIME = 2_147_483_659  # above any count of blocks, so stepping by it visits each one once


class _Record:
    """The 64-bit fields of a structure in memory, as attributes."""

    def __init__(self, structure, pointer):
        vars(self).update(structure=structure, pointer=pointer)

    def at(self, name):
        return self.pointer.offset(getattr(self.structure, name).offset)

    def __getattr__(self, name):
        return self.pointer.f.load(self.at(name), S64)

    def __setattr__(self, name, value):
        self.pointer.f.store(self.at(name), self.pointer.f.index(value))


def _pointer(address):
    return address.cast("inttoptr", POINTER)


def _within(address, size, start, length):
    return (address >= start) & (address + size <= start + length)


def scheduler_text(target):
    unit = Unit(target)
    unit.declarations["_setjmp"] = "declare i32 @_setjmp(ptr) returns_twice"
    _define_fail(unit)
    _define_access(unit)
    _Scheduler(unit).define()
    return unit.text()


def _define_fail(unit):
    f = Function(unit, [POINTER, POINTER, S64, S64])
    launch, thread = _Record(Launch, f.parameters[0]), _Record(Thread, f.parameters[1])
    launch.fault, launch.fault_statement = f.parameters[2:]
    launch.fault_thread = thread.number
    f.call("_longjmp", launch.at("escape"), f.constant(S32, 1))
    unit.define(f, "simulator_fail")


def _define_access(unit):
    f = Function(unit, [POINTER, POINTER, S64, S64, S64, S64])
    launch, thread = _Record(Launch, f.parameters[0]), _Record(Thread, f.parameters[1])
    address, value, facts, statement = f.parameters[2:]
    space, access, size, align = ((facts >> 8 * n) & 255 for n in range(4))

    def require(test, fault):
        def fail():
            launch.fault_address = address
            f.call("simulator_fail", launch.pointer, thread.pointer, f.index(fault), statement)

        f.when(~test, fail, rare=True)

    generic = space.equals(Space.GENERIC)
    shared = _within(address, size, launch.shared, launch.shared_bytes)
    shared &= generic | space.equals(Space.SHARED)
    private = _within(address, size, thread.pointer.cast("ptrtoint", S64), launch.frame_bytes)
    private &= generic | space.equals(Space.LOCAL)
    private |= generic & _within(address, size, launch.parameters, launch.parameter_bytes)

    def find():
        allocated = _is_allocated(f, launch, address, size)
        require(allocated & (generic | space.equals(Space.GLOBAL)), Fault.OUT_OF_BOUNDS)

    def watch():
        races = _races(f, launch, thread, address, shared, access, value, size, statement)
        require(~races, Fault.DATA_RACE)

    f.when(~(shared | private), find)
    require((address & (align - 1)).equals(0), Fault.MISALIGNED)
    f.when(~private & access.differs(Access.ATOMIC) & launch.shadow.differs(0), watch)
    unit.define(f, "simulator_access")


def _is_allocated(f, launch, address, size):
    def in_last():
        return _within(address, size, launch.last_start, launch.last_end - launch.last_start)

    def search():
        table = _pointer(launch.allocations)

        def halve(bounds):
            middle = (bounds[0] + bounds[1]) >> 1
            later = f.load(table.offset(2 * middle, S64), S64) <= address
            return [later.select(middle, bounds[0]), later.select(bounds[1], middle)]

        bounds = [f.index(0), launch.allocation_count]
        found = f.while_loop(bounds, lambda b: b[1] - b[0] > 1, halve)[0]
        launch.last_start = f.load(table.offset(2 * found, S64), S64)
        launch.last_end = f.load(table.offset(2 * found + 1, S64), S64)

    f.when(~in_last(), search)
    return in_last()


def _races(f, launch, thread, address, is_shared, access, value, size, statement):
    slot = ((address >> 2) + (address & 3) * 30011 + (address >> 19) * 7919) & (SHADOW_ENTRIES - 1)
    entry = _pointer(launch.shadow + slot * SHADOW_ENTRY_BYTES)
    known = f.load(entry, S64).equals(address)
    writer, reader = (known.select(f.load(entry.offset(n, S64), S64), 0) for n in (1, 2))
    me = thread.number

    def concurrent(stamp, warp_time):
        time, other = stamp >> _THREAD_BITS, stamp & (2**_THREAD_BITS - 1)
        other_block = (time >= launch.launch_time) & (time < launch.block_time)
        warp_synced = ((other ^ me) < WARP) & (time < warp_time)
        other_thread = (time >= launch.barrier_time) & other.differs(me) & ~warp_synced
        return other_thread | (other_block & ~is_shared & launch.fenced.equals(0))

    writes, now = access.equals(Access.WRITE), launch.clock << _THREAD_BITS | me
    after_write, after_read = (
        concurrent(writer, launch.warp_time),
        concurrent(reader, launch.exchange_time),
    )
    wrote_at, read_at = (f.load(entry.offset(n, S64), S64) for n in (3, 4))
    launch.rival_thread = after_write.select(writer, reader) & (2**_THREAD_BITS - 1)
    launch.rival_statement = after_write.select(wrote_at, read_at)
    f.store(entry, address)
    f.store(entry.offset(3, S64), writes.select(statement, wrote_at))
    f.store(entry.offset(4, S64), (writes | after_read).select(read_at, statement))
    f.store(entry.offset(1, S64), writes.select(now, writer))
    f.store(entry.offset(2, S64), (writes | after_read).select(reader, now))

    def changes():  # Writing what is already there harms nobody.
        with f.loop(0, size, [f.constant(PRED, False)]) as loop:
            byte = f.load(_pointer(address + loop.index), U8)
            loop.state[0] |= byte.differs((value >> 8 * loop.index).resize(U8))
        return loop.state

    return f.switch(writes & (after_write | after_read), [changes, lambda: [after_write]])[0]


class _Scheduler:
    def __init__(self, unit):
        self.f = Function(unit, [POINTER])
        self.launch = launch = _Record(Launch, self.f.parameters[0])
        self.threads = launch.ntid_x * launch.ntid_y * launch.ntid_z

    def define(self):
        f = self.f
        f.when(f.call_for(S32, "_setjmp", self.launch.at("escape")).equals(0), self.run_grid)
        f.unit.define(f, "simulator_run")

    def tick(self):
        self.launch.clock += 1
        return self.launch.clock

    @contextmanager
    def shuffled(self, count):
        """A loop over the numbers below `count`, from a random one and in a random direction."""
        self.launch.random = self.launch.random * 6364136223846793005 + 1442695040888963407
        random = (self.launch.random.bitcast(U64) >> 33).bitcast(S64)
        step = (random & 1).equals(0).select(self.f.index(_PRIME) % count, count - 1)
        with self.f.loop(0, count, [(random >> 1) % count]) as loop:
            yield loop.state[0]
            following = loop.state[0] + step
            loop.state[0] = (following >= count).select(following - count, following)

    def thread(self, number):
        return _Record(Thread, _pointer(self.launch.frames + number * self.launch.frame_bytes))

    def fail(self, thread, fault):
        arguments = self.launch.pointer, thread.pointer, self.f.index(fault), thread.statement
        self.f.call("simulator_fail", *arguments)

    def run_grid(self):
        f, launch = self.f, self.launch
        launch.launch_time = self.tick()
        with f.loop(0, self.threads) as loop:
            thread, number = self.thread(loop.index), loop.index
            thread.number, thread.laneid = number, number & (WARP - 1)
            thread.tid_x, thread.tid_y, thread.tid_z = _position(
                number, launch.ntid_x, launch.ntid_y
            )
        with self.shuffled(launch.nctaid_x * launch.nctaid_y * launch.nctaid_z) as block:
            position = _position(block, launch.nctaid_x, launch.nctaid_y)
            launch.ctaid_x, launch.ctaid_y, launch.ctaid_z = position
            self.run_block()

    def run_block(self):
        f, launch = self.f, self.launch
        launch.block_time = launch.barrier_time = self.tick()
        f.call_for(
            POINTER, "memset", _pointer(launch.shared), f.constant(S32, 255), launch.shared_bytes
        )
        with f.loop(0, self.threads) as loop:
            self.thread(loop.index).state = State.READY

        def run_to_barrier(_):
            with self.shuffled((self.threads + WARP - 1) / WARP) as warp:
                first = warp * WARP
                lanes = (self.threads - first).minimum(WARP)
                f.while_loop((), lambda _: self.run_warp(first, lanes), lambda _: ())
            return self.release_barrier()

        f.while_loop((), run_to_barrier, lambda _: ())

    def run_warp(self, first, lanes):
        """Run each lane until it waits. True if that let some of them go on."""
        f, launch = self.f, self.launch
        with self.shuffled(lanes) as lane:
            thread = self.thread(first + lane)

            def resume():
                kernel = _pointer(launch.kernel)
                thread.state = f.call_for(S64, kernel, launch.pointer, thread.pointer)

            f.when(thread.state.equals(State.READY), resume)
        waiting = self.lanes_where(first, lanes, lambda t: t.state.equals(State.AT_EXCHANGE))
        f.when(waiting.differs(0), lambda: self.release_exchange(first, lanes, waiting))
        return waiting.differs(0)

    def lanes_where(self, first, lanes, test):
        with self.f.loop(0, lanes, [self.f.index(0)]) as loop:
            loop.state[0] |= test(self.thread(first + loop.index)).resize(S64) << loop.index
        return loop.state[0]

    def release_exchange(self, first, lanes, waiting):
        """Let go one group of lanes whose mask names no live lane outside the group."""
        f, launch = self.f, self.launch
        alive = self.lanes_where(first, lanes, lambda t: t.state.differs(State.DONE))

        def try_next(state):
            leader = self.thread(first + ((state[0] & -state[0]) - 1).intrinsic("ctpop"))
            group = waiting & self.lanes_where(first, lanes, lambda t: t.mask.equals(leader.mask))
            launch.group = group.equals(leader.mask & alive).select(group, 0)
            untried = state[0] & ~group
            f.when((untried | launch.group).equals(0), lambda: self.fail(leader, Fault.DEADLOCK))
            return [untried]

        launch.group = launch.ballot = 0
        f.while_loop([waiting], lambda _: launch.group.equals(0), try_next)
        launch.exchange_time = self.tick()
        with f.loop(0, WARP) as loop:
            thread, slot = (
                self.thread(first + loop.index),
                launch.at("exchanged").offset(loop.index, S64),
            )

            def release():
                f.store(slot, thread.offered)
                launch.ballot |= (thread.offered & 1) << loop.index
                thread.state = State.READY

            f.store(slot, f.index(UNDEFINED))
            f.when((launch.group >> loop.index & 1).equals(1), release)

    def release_barrier(self):
        """True if any thread was waiting. Those of one warp must wait at the same instruction."""
        f, launch = self.f, self.launch
        launch.arrived = launch.votes = 0
        launch.barrier_time = self.tick()
        with f.loop(0, self.threads, [f.index(-1)]) as loop:
            thread, last = self.thread(loop.index), loop.state[0]

            def release():
                apart = (last >= 0) & ((last ^ loop.index) < WARP)
                apart &= self.thread(last.maximum(0)).statement.differs(thread.statement)
                f.when(apart, lambda: self.fail(thread, Fault.DIVERGENT_BARRIER))
                launch.arrived += 1
                launch.votes += thread.offered
                thread.state = State.READY
                return [loop.index]

            loop.state = f.switch(thread.state.equals(State.AT_BARRIER), [release, lambda: [last]])
        return launch.arrived > 0


def _position(number, width, height):
    return number % width, number / width % height, number / width / height
