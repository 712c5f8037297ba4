"""What a long-lived process needs. Whatever could take the test run with it runs in a child."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from children import THREADED, in_child

import insitu
from insitu.cpu import resources


def test_calls_from_eight_threads_at_once():
    executable = insitu.compile(THREADED)

    def check(value):
        x = np.full((512, 512), value, np.float32)
        return all((executable(x)[0] == value**3 * 512**2).all() for _ in range(5))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(check, range(8)))


def test_idle_workers_sleep():
    found = in_child(
        """
        insitu.compile(THREADED)(np.ones((512, 512), np.float32))
        time.sleep(0.3)
        before = time.process_time()
        time.sleep(0.5)
        print(time.process_time() - before)""",
        OPENBLAS_NUM_THREADS="1",
    )
    assert float(found[0]) < 0.05


def test_it_works_after_a_fork():
    assert in_child("""
        run, x = insitu.compile(THREADED), np.ones((512, 512), np.float32)
        run(x)
        if os.fork() == 0:
            print(run(x)[0][0], insitu.compile(THREADED)(x)[0][0], flush=True)
            signal.signal(signal.SIGALRM, lambda *_: os._exit(7))
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            insitu.compile(ENDLESS.format(n=2))(np.ones(2, np.float32))
        print(os.waitstatus_to_exitcode(os.wait()[1]), run(x)[0][0])""") == [
        *["262144.0", "262144.0", "7", "262144.0"]
    ]


def test_jit_compiles_and_runs_after_a_fork():
    found = in_child("""
        import jax, jax.numpy as jnp
        warm, x = insitu.jit(lambda x: x + 1), np.ones(10**6 + 1, np.float32)[1:]  # unaligned
        bump = insitu.jit(lambda x: x + 1, donate_argnums=0)
        warm(x).sum(), bump(jnp.ones(10**6))
        if os.fork() == 0:
            signal.alarm(100)
            cube, given = insitu.jit(lambda x: x**3, donate_argnums=0), jnp.asarray(np.ones(10**6))
            print(warm(x).sum(), cube(2 * given)[5], jax.grad(cube)(2.0), cube(2.0).weak_type)
            counts, step = jax.new_ref(jnp.zeros(3)), jax.new_ref(4.0)
            insitu.jit(lambda to: to.__setitem__(1, step[...]))(counts)
            print(counts[...][1], bump(spent := given + 1)[0], spent.is_deleted())
            _, key = insitu.jit(jax.random.split)(jax.random.key(0))
            show = lambda key: jax.debug.print("{}", jax.random.key_data(key)[0], ordered=True)
            insitu.jit(show)(key)
            try:
                insitu.jit(lambda x: x.astype("int4"))(x)
            except insitu.Error as error:
                print("spawn" in str(error), flush=True)
            os._exit(0)
        print(os.wait()[1], jax.random.key_data(jax.random.split(jax.random.key(0)))[1, 0])
        """)
    assert " ".join(found) == "2e+06 8.0 12.0 True 4.0 3.0 True 928981903 True 0 928981903"


def test_jit_may_be_first_used_after_the_fork():
    assert in_child("""
        import jax
        x = jax.numpy.arange(3.0)
        if os.fork() == 0:
            signal.alarm(100)
            print(insitu.jit(lambda x: x.sum())(x), flush=True)
            os._exit(0)
        print(os.wait()[1])""") == ["3.0", "0"]


INTERRUPT = """
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
def interrupted(run, x):
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        run(x)
    except KeyboardInterrupt:
        print("stopped", np.isnan(run(x * np.nan)).all(), np.float32(1e-40) * np.float32(2) > 0)
"""


def test_ctrl_c_stops_a_loop_in_registers_or_on_threads():
    code = "for n in (2, 10**6): interrupted(insitu.compile(ENDLESS.format(n=n)), np.ones(n, 'f4'))"
    assert in_child(INTERRUPT + code) == ["stopped", "True", "True"] * 2


def test_ctrl_c_stops_a_jitted_function():
    code = """
import jax
run = insitu.jit(lambda x: jax.lax.while_loop(lambda x: x[0] == x[0], jax.numpy.sin, x))
run(np.full(2, np.nan, 'f4'))
interrupted(run, np.ones(2, 'f4'))
interrupted(insitu.enabled()(jax.jit(run.__wrapped__)), np.ones(2, 'f4'))"""
    assert in_child(INTERRUPT + code) == ["stopped", "True", "True"] * 2


def test_a_signal_handler_that_returns_lets_the_program_go_on():
    assert in_child("""
        run, ticks = insitu.compile(ENDLESS.format(n=2)), []
        def handle(*_):
            ticks.append(run(np.full(2, np.nan, np.float32)))
            if len(ticks) == 2:
                raise TimeoutError
            signal.setitimer(signal.ITIMER_REAL, 0.05)
        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            run(np.ones(2, np.float32))
        except TimeoutError:
            print(len(ticks))""") == ["2"]


def test_the_thread_count_follows_affinity_and_can_be_set():
    code = """
        from insitu.cpu.resources import thread_count
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        for setting in ["3", "many", None]:
            del os.environ["INSITU_THREADS"]
            os.environ.update({"INSITU_THREADS": setting} if setting else {})
            thread_count.cache_clear()
            try:
                print(thread_count())
            except insitu.Error:
                print("refused")"""
    assert in_child(code) == ["3", "refused", "1"]


@pytest.mark.parametrize(("quota", "threads"), [("150000 100000", 2), ("max 100000", 8)])
def test_a_container_s_limits_are_respected(quota, threads, tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text(quota)
    (tmp_path / "memory.max").write_text("1000000")
    monkeypatch.setattr(resources, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.delenv("INSITU_THREADS")
    assert resources.thread_count.__wrapped__() == threads
    assert resources.memory_bytes.__wrapped__() == 1000000


def test_jobs_with_fewer_or_more_tasks_than_threads():
    code = """
        for rows in (24, 40, 100, 1000):
            run = insitu.compile(ENDLESS.format(n=rows * 1024).partition("ENTRY")[0])
            x = np.linspace(0, 3, rows * 1024, dtype=np.float32)
            print(all(np.allclose(run(x)[0], np.sin(x), atol=1e-6) for _ in range(20)))"""
    assert in_child(code, INSITU_THREADS="7") == ["True"] * 4


def test_memory_is_flat_over_compiles_and_calls():
    (growth,) = in_child("""
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        def work(first):
            for n in range(first, first + 100):
                hlo = f"ENTRY e {{ x = f32[{n}] parameter(0) ROOT y = f32[{n}] negate(x) }}"
                run = insitu.compile(hlo)
                for _ in range(100):
                    run(np.ones(n, np.float32))
        work(100)
        before = resident()
        work(200)
        print(resident() - before)""")
    assert int(growth) < 2 << 20


SORT_OF_IOTA = """
less {{ a = s32[] parameter(0)  b = s32[] parameter(1)
  ROOT c = pred[] compare(a, b), direction=GT }}
ENTRY main {{
  x = s32[] parameter(0)
  all = s32[{n},1024] broadcast(x), dimensions={{}}
  sorted = s32[{n},1024] sort(all), dimensions={{1}}, to_apply=less
  ROOT part = s32[1,1] dynamic-slice(sorted, x, x), dynamic_slice_sizes={{1,1}}
}}"""


def test_a_program_too_large_for_memory_is_refused_at_once():
    with pytest.raises(insitu.Error, match=r"out of memory.*scratch"):
        insitu.compile(SORT_OF_IOTA.format(n=2**32))(np.int32(0))
    with pytest.raises(insitu.Error, match=r"out of memory.*results"):
        insitu.compile(f"ENTRY e {{ ROOT y = s32[{2**42}] iota(), iota_dimension=0 }}")()


def test_memory_that_runs_out_under_a_cap_is_an_error():
    assert in_child(f"""
        import resource
        run = insitu.compile({SORT_OF_IOTA.format(n=2**18)!r})
        used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        for spare, work in (2**28, lambda: run(np.int32(0))), (0, lambda: insitu.compile(THREADED)):
            resource.setrlimit(resource.RLIMIT_AS, (used + spare, used + spare))
            try:
                work()
            except insitu.Error as error:
                print(str(error).startswith("out of memory"))""") == ["True", "True"]


def test_arguments_may_be_strided_unaligned_or_read_only():
    hlo = """
    HloModule m, input_output_alias={ {}: (0, {}, may-alias) }
    ENTRY main {
      x = f32[20,10] parameter(0)
      y = f32[20,10] parameter(1)
      ROOT z = f32[20,10] add(x, y)
    }"""
    executable, values = insitu.compile(hlo), np.arange(200, dtype=np.float32).reshape(20, 10)
    unaligned = np.frombuffer(b"\0" + values.tobytes(), np.float32, offset=1).reshape(20, 10)
    read_only = values.copy()
    read_only.flags.writeable = False
    strided = [
        np.asfortranarray(values),
        np.repeat(values, 2, 1)[:, ::2],
        values[::-1].copy()[::-1],
    ]
    for given in (unaligned, read_only, *strided):
        np.testing.assert_array_equal(executable(given, given)[0], values * 2)
        np.testing.assert_array_equal(given, values)


def test_the_core_needs_no_jax_and_importing_it_loads_nothing_heavy():
    assert in_child("""
        sys.modules["jax"] = None
        import insitu.cli
        print("llvmlite" in sys.modules)
        print(insitu.compile("ENTRY e { ROOT y = s32[] constant(3) }")()[0])
        try:
            insitu.jit
        except insitu.Error as error:
            print("extra" in str(error))""") == ["False", "3", "True"]


def test_a_long_compile_shows_progress_on_a_terminal_only(monkeypatch, capsys):
    from insitu import progress

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.01)
    for is_terminal in (False, True):
        monkeypatch.setattr(sys.stderr, "isatty", lambda answer=is_terminal: answer)
        with progress.progress() as status:
            status.finish("fuse", "model")
            time.sleep(0.3)
        assert ("compiling model" in capsys.readouterr().err) == is_terminal


def test_an_array_of_more_than_two_billion_elements():
    """Its pages are never touched. It also pushes code that is loaded later far away."""
    rows = 2**19 + 1
    hlo = f"""
    ENTRY main {{
      x = s8[{rows},4096] parameter(0)
      at = s32[100,1] parameter(1)
      ROOT picked = s8[100,2] gather(x, at), offset_dims={{1}}, collapsed_slice_dims={{0}},
        start_index_map={{0}}, index_vector_dim=1, slice_sizes={{1,2}}
    }}"""
    code = f"""
        arrays = []
        for n in range(3):
            arrays.append(np.zeros(({rows}, 4096), np.int8))
            arrays[n][-1, 1] = n
            last_row = np.full((100, 1), {rows - 1}, np.int32)
            print(insitu.compile({hlo!r})(arrays[n], last_row)[0].sum())"""
    assert in_child(code) == ["0", "100", "200"]
