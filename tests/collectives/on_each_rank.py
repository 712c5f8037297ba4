"""What the ranks of the tests' jobs run. Rank 0 names each check that all have passed."""

import runpy
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cache
from io import StringIO
from pathlib import Path

import numpy as np
from hlo_programs import PROGRAMS
from support import assert_same, random_arguments

import insitu
from insitu.collectives.world import join
from insitu.cpu.backend import CpuBackend
from insitu.executable import Executable
from insitu.hlo import parse
from insitu.reference import interpret_on_ranks

world = join()
EXAMPLES = {
    "data_parallel": "the loss went from 0.629 to 0.08",
    "tensor_parallel": "rank 0 holds Shard(float32[128, 256] of [256, 256])",
    "halo_exchange": "the mean temperature is 0.4",
}


def wait_for_all():
    """Asleep, where MPI's own barrier would spin on a core that another rank needs."""
    world.gather(np.zeros(1))


def passed(name):
    wait_for_all()
    if world.rank == 0:
        print(f"passed {name}", flush=True)


def in_shares(work, items):
    """Each rank does a part, and gets the results for all the items."""
    mine = {item: work(item) for item in list(items)[world.rank :: world.size]}
    wait_for_all()
    return {item: x for part in world.communicator.allgather(mine) for item, x in part.items()}


class LargeGroups(CpuBackend):
    """Calls MPI's own collectives, as for more ranks than a test can start."""

    network = replace(CpuBackend.network, max_direct_group=1)


@cache
def interpreted():
    """For each program, the arguments and the results of every rank."""

    def run(name):
        everyone = [random_arguments(PROGRAMS[name], seed) for seed in range(world.size)]
        return everyone, interpret_on_ranks(parse(PROGRAMS[name]), everyone)

    return in_shares(run, PROGRAMS)


def check_program(name, *executables):
    everyone, wanted = interpreted()[name]
    for executable in executables:
        assert_same(executable(*everyone[world.rank]), wanted[world.rank])
    passed(name)


def check_hlo():
    backends = CpuBackend(), LargeGroups()
    compiled = in_shares(lambda x: [Executable(parse(PROGRAMS[x]), y) for y in backends], PROGRAMS)
    for name in PROGRAMS:
        check_program(name, *compiled[name])


def check_cuda():
    from simulator import simulated_device

    from insitu.cuda.backend import CudaBackend

    backend = CudaBackend(simulated_device())
    for name, hlo in PROGRAMS.items():
        check_program(name, Executable(parse(hlo), backend))


@cache
def reversed_mesh():
    import jax

    insitu.distributed.initialize()
    jax.config.update("jax_traceback_in_locations_limit", 0)  # So the cache serves every caller.
    return jax.sharding.Mesh(np.array(jax.devices()[::-1]).reshape(2, -1), ("x", "y"))


def check_jax():
    import jax
    import jax_programs

    built = {name: build(reversed_mesh()) for name, build in jax_programs.PROGRAMS.items()}

    def arguments(name):
        return [np.random.default_rng(1).standard_normal(s, np.float32) for s in built[name][1]]

    def prepare(name):
        insitu.explain(insitu.jit(built[name][0], collective_matmul="on"), *arguments(name))
        return jax.tree.map(np.asarray, jax.jit(built[name][0])(*arguments(name)))

    wanted = in_shares(prepare, built)
    for name, (fn, _) in built.items():
        got = insitu.jit(fn, collective_matmul="on")(*arguments(name))
        for ours, theirs in zip(*map(jax.tree.leaves, (got, wanted[name])), strict=True):
            if isinstance(ours, insitu.distributed.Shard):
                assert_same([ours.data], [theirs[ours.index]])
                ours = ours.gather()
            assert_same([ours], [theirs])
        passed(name)


def check_calls():
    import jax_calls

    for name, check in jax_calls.CHECKS.items():
        check(reversed_mesh())
        passed(name)


def check_examples():
    for name, expected in EXAMPLES.items():
        with redirect_stdout(printed := StringIO()):
            runpy.run_path(f"{Path(__file__).parents[2]}/examples/{name}.py", run_name="__main__")
        assert world.rank or printed.getvalue().startswith(expected), printed.getvalue()
    passed("examples")


if __name__ == "__main__":
    for kind in sys.argv[1:]:
        globals()[f"check_{kind}"]()
