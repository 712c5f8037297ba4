"""What each rank of a job runs, on a simulated GPU of its own: on_ranks.py [--gpu] CHECK..."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from on_device import commands_of
from simulator import Driver
from support import assert_same, random_arguments

import insitu
from insitu.collectives.world import join
from insitu.cuda import commands as c
from insitu.cuda import device as gpus
from insitu.cuda.arrays import DeviceArray
from insitu.hlo import parse
from insitu.reference import interpret_on_ranks

world, driver = join(), Driver(devices=2)
if "--gpu" not in sys.argv:
    gpus.default_driver, gpus.open_library = lambda: driver, driver.libraries.get
device = gpus.device_of_rank(world.local_rank)
A = "f32[200]"


def module(body, *computations):
    add = "add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }"
    parameters = f"x = {A} parameter(0)  n = s32[] parameter(1)  t = token[] after-all()"
    rest = "\n".join([add, *computations])
    return f"HloModule m, num_partitions=2\n{rest}\nENTRY e {{ {parameters}\n{body} }}"


def transfer(opcode, name, channel, pairs, operand=""):
    """A send or a receive, and its done."""
    done = "token[]" if opcode == "send" else f"({A}, token[])"
    return (
        f"{name}.0 = ({A}, u32[], token[]) {opcode}({operand}{', ' * bool(operand)}t),"
        f" channel_id={channel},"
        f' frontend_attributes={{_xla_send_recv_source_target_pairs="{pairs}"}}\n'
        f"{name}.1 = {done} {opcode}-done({name}.0), channel_id={channel}\n"
        + f"{name} = {A} get-tuple-element({name}.1), index=0\n"
        * (opcode == "recv")
    )


def loop(step):
    """`n` times, `step` makes `y` from `x`."""
    state = f"(s32[], {A})"
    take = f"s = {state} parameter(0)  i = s32[] get-tuple-element(s), index=0"
    return module(
        f"start = {state} tuple(n, x)  end = {state} while(start), condition=test, body=step"
        f"  ROOT y = {A} get-tuple-element(end), index=1",
        f"test {{ {take}  k = s32[] constant(0)  ROOT p = pred[] compare(i, k), direction=GT }}",
        f"step {{ {take}  x = {A} get-tuple-element(s), index=1  t = token[] after-all()\n{step}"
        f"  k = s32[] constant(-1)  j = s32[] add(i, k)  ROOT r = {state} tuple(j, y) }}",
    )


def branch(name, body):
    return f"{name} {{ x = {A} parameter(0)  t = token[] after-all()\n{body} }}"


RING, ONWARDS = "{{0,1},{1,0}}", "{{0,1}}"
SUM = f"{A} all-reduce(x), channel_id=1, use_global_device_ids=true, to_apply=add"
SUMS = loop(f"y = {SUM}")
NEIGHBOURS = module(transfer("send", "out", 4, RING, "x") + transfer("recv", "y", 4, RING))
TRANSFERS = {
    "a ring that sends first": (
        loop(transfer("send", "out", 1, RING, "x") + transfer("recv", "y", 1, RING)),
        ["collective-permute"],
    ),
    "a pipeline that receives first": (
        loop(
            transfer("recv", "got", 2, ONWARDS)
            + f"y = {A} add(got, x)\n"
            + transfer("send", "out", 2, ONWARDS, "y")
        ),
        ["recv", "send"],
    ),
    "nothing at all": (NEIGHBOURS.replace(A, "f32[0]"), ["collective-permute"]),
    "an end in each branch": (
        module(
            "id = u32[] partition-id()  which = s32[] convert(id)"
            f"  ROOT y = {A} conditional(which, x, x), branch_computations={{sender, receiver}}",
            branch("sender", transfer("send", "out", 3, ONWARDS, "x") + f"ROOT y = {A} negate(x)"),
            branch("receiver", transfer("recv", "got", 3, ONWARDS) + f"ROOT y = {A} add(got, x)"),
        ),
        ["send", "recv"],
    ),
}


def check(hlo, trips=3):
    """Rank 0 keeps its arrays, so that only its addresses move."""
    executable, kept = insitu.compile(hlo, backend="cuda"), []
    given = [(random_arguments(hlo, rank)[0], np.int32(trips)) for rank in range(world.size)]
    want = interpret_on_ranks(parse(hlo), given)[world.rank]
    mine = [DeviceArray.of(device, x) for x in given[world.rank]]
    for _ in range(3):
        kept.append(executable(*(x if world.rank else x.copy() for x in mine)))
        assert_same(kept[-1], want)
    return executable


def transfers():
    for hlo, calls in TRANSFERS.values():
        found = [command.call.name for command in commands_of(check(hlo), c.Traced)]
        assert found == [f"nccl {call}" for call in calls], found


def captures():
    check(module(f"ROOT y = {SUM}"))
    for mixing, kind in [("1", c.HostWhile), ("0", c.While), (str(world.rank), c.HostWhile)]:
        os.environ["NCCL_GRAPH_MIXING_SUPPORT"] = mixing
        assert commands_of(check(SUMS), kind)


def sharded_jit():
    import jax  # Only here, as it takes seconds.
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    insitu.distributed.initialize(backend="cuda")
    rows = NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec("x"))

    def step(x, key):
        return x - x.mean(0) + x[::-1], x.max(), jax.random.split(key)[0]

    fast = insitu.jit(step, in_shardings=(rows, None), out_shardings=(rows, None, None))
    x = want = np.arange(400, dtype=np.float32).reshape(4, 100) % 7
    key = want_key = jax.random.key(0)
    for _ in range(2):
        (x, most, key), (want, want_most, want_key) = fast(x, key), step(want, want_key)
        assert isinstance(x.data, DeviceArray) and key == want_key
        assert_same([x.gather(), most], [want, want_most])
    dot = insitu.jit(
        lambda x: jax.numpy.dot(x, x.T, precision="TF32_TF32_F32"),
        in_shardings=rows,
        out_shardings=NamedSharding(rows.mesh, PartitionSpec()),
    )
    x = np.eye(4, dtype=np.float32)
    assert_same([np.asarray(dot(x))], [x])


def gpu_of_its_own():
    """In a test, each rank may pretend to have a machine to itself."""
    insitu.compile(SUMS, backend="cuda")(np.zeros(200, np.float32), np.int32(1))
    assert driver.retained == {0 if "MPIR_CVAR_NUM_CLIQUES" in os.environ else world.rank}


def main_thread_only():
    executable, arguments = check(SUMS), (np.zeros(200, np.float32), np.int32(1))
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(executable, *arguments).exception()
    assert isinstance(error, insitu.Error) and "MPI_THREAD_SERIALIZED" in str(error)


def patience():
    """A call may take longer than the limit, as long as its collectives keep finishing."""
    os.environ["NCCL_GRAPH_MIXING_SUPPORT"] = "1"  # So the host launches each trip.
    executable, launch, limit = check(SUMS, trips=1), driver.cuGraphLaunch, world.timeout
    driver.cuGraphLaunch = lambda *given: time.sleep(0.2) or launch(*given)
    world.timeout = 3
    executable(np.zeros(200, np.float32), np.int32(10))
    world.timeout, driver.cuGraphLaunch = limit, launch


def stall():
    executable = check(SUMS)
    world.timeout = 1 if world.rank else world.timeout
    executable(np.zeros(200, np.float32), np.int32(1 + world.rank))


def failure():
    executable = check(SUMS)
    driver.libraries["nccl"].error = 6 * world.rank
    executable(np.zeros(200, np.float32), np.int32(1 + world.rank))


if __name__ == "__main__":
    for name in (argument for argument in sys.argv[1:] if argument != "--gpu"):
        globals()[name]()
        if not world.rank:
            print(f"passed {name}", flush=True)
