from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np
import pytest
from children import in_child

import insitu
from insitu import cache, executable
from insitu.callouts import callout
from insitu.cpu import backend, native
from insitu.cpu.support import load_support

HLO = """
ENTRY main {
  x = f32[300] parameter(0)
  steps = f32[3] constant({1, 2, 3})
  at = s32[] parameter(1)
  ROOT y = f32[300] dynamic-update-slice(x, steps, at)
}"""
ARGUMENTS = np.zeros(300, np.float32), np.int32(5)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    load_support()
    monkeypatch.setenv("INSITU_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def plans(monkeypatch):
    """One entry for each time that the passes have run."""
    made, plan = [], executable.plan
    monkeypatch.setattr(executable, "plan", lambda *args: made.append(1) or plan(*args))
    return made


def test_a_warm_start_skips_the_passes_and_llvm(folder, plans, monkeypatch):
    cold = insitu.compile(HLO)
    monkeypatch.setattr(native, "prepared", None)
    warm = insitu.compile(HLO)
    assert len(plans) == 1 and warm(*ARGUMENTS)[0][5:8].tolist() == [1, 2, 3]
    assert warm.report.copies and str(warm.report) == str(cold.report)
    with pytest.raises(insitu.Error, match=r"<hlo>:3:.*argument 0 is f32\[3\]"):
        warm(np.zeros(3, np.float32), ARGUMENTS[1])


def test_another_process_loads_a_program_that_uses_threads_and_lapack(folder):
    code = """
        from insitu.cpu import native
        if os.path.exists(os.environ["INSITU_CACHE"]):
            native.prepared = None
        print(insitu.compile(THREADED)(np.ones((512, 512), np.float32))[0][0])
        hlo = "ENTRY e { a = f32[200,200] parameter(0) ROOT l = f32[200,200] cholesky(a) }"
        print(insitu.compile(hlo)(4 * np.eye(200, dtype=np.float32))[0][9, 9])"""
    assert in_child(code) == in_child(code) == ["262144.0", "2.0"]


def test_what_the_code_depends_on_is_in_the_key(folder, plans, monkeypatch, tmp_path):
    path = tmp_path / "m.hlo"
    for text in (HLO, HLO.replace("{1, 2, 3}", "{4, 5, 6}")):
        path.write_text(text)
        result = insitu.compile(path)(*ARGUMENTS)[0]
    assert result[5] == 4
    for change in ({"threads": 77}, {"vector_bytes": 8}):
        executable.compile_source(path, backend.CpuBackend(replace(native.host_target(), **change)))
    monkeypatch.setattr(cache, "_own_digest", lambda: b"another version")
    insitu.compile(path)
    insitu.compile(path)
    assert len(plans) == 5


def test_a_moved_line_hits_the_cache_and_the_report_follows_it(folder, monkeypatch):
    def report_after(blank_lines, value=1):
        scope = {}
        text = "\n" * blank_lines + f"poke = lambda x: x.at[3].set({value})"
        exec(compile(text, "model.py", "exec"), scope)
        return insitu.explain(scope["poke"], np.zeros(300, np.float32))

    assert report_after(0).copies[0].source == "model.py:1"
    entries = set(folder.iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(native, "prepared", None)
        assert report_after(7).copies[0].source == "model.py:8"
    assert set(folder.iterdir()) == entries
    report_after(0, value=2)
    assert len(set(folder.iterdir()) - entries) == 1


def test_positions_in_hlo_are_not_in_the_key_but_strings_are(folder, plans):
    def with_attributes(line, config=""):
        more = f', metadata={{source_file="a}}.py" source_line={line}}}, backend_config="{config}"'
        return insitu.compile(HLO.replace("steps, at)", "steps, at)" + more))

    with_attributes(3)
    moved = with_attributes(4)
    assert len(plans) == 1 and moved.report.copies[0].source == "a}.py:4"
    plans.clear()
    with_attributes(3, ", metadata={1}"), with_attributes(3, ", metadata={2}")
    assert len(plans) == 2


def test_a_warm_script_imports_no_pass_and_compiles_nothing_with_xla(folder):
    code = """
        import jax
        from insitu.frontend import stubs
        if os.path.exists(os.environ["INSITU_CACHE"]):
            stubs.Thread = None
        with insitu.enabled() as run:
            print(jax.numpy.linalg.cholesky(4 * jax.numpy.eye(200)).sum(), run.compiled > 0)
        print(run.left_to_xla, "insitu.passes" in sys.modules)"""
    assert in_child(code) == ["400.0", "True", "[]", "True"]
    assert in_child(code) == ["400.0", "True", "[]", "False"]


def test_callbacks_and_targets_are_bound_afresh(folder, plans, monkeypatch):
    def adding(amount):
        def add(x):
            return jax.pure_callback(lambda v: np.asarray(v) + amount, jax.typeof(x), x)

        return insitu.jit(add)(np.float32(1))

    assert [adding(amount) for amount in (1, 2)] == [2, 3] and len(plans) == 1
    hlo = 'ENTRY e { ROOT y = s32[] custom-call(), custom_call_target="answer" }'
    for value in (1, 2):
        monkeypatch.setitem(callout.TARGETS, "answer", lambda value=value: np.int32(value))
        assert insitu.compile(hlo)() == (value,)
    assert len(plans) == 2


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[:99] + x[:98:-1]])
def test_a_damaged_entry_is_rebuilt(folder, plans, damage):
    insitu.compile(HLO)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert insitu.compile(HLO)(*ARGUMENTS)[0][6] == 2
    assert len(plans) == 2


def test_the_size_is_bounded_and_other_files_are_safe(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    folder.mkdir()
    (folder / "notes.insitu").write_bytes(bytes(5000))
    for n in range(10):
        cache.cached([str(n)], lambda: bytes(1000))
    assert len(list(folder.iterdir())) == 4 and (folder / "notes.insitu").exists()


def test_writers_that_race_leave_one_whole_entry(folder):
    with ThreadPoolExecutor(8) as pool:
        found = set(pool.map(lambda _: cache.cached(["key"], lambda: b"x" * 10**6), range(32)))
    assert found == {b"x" * 10**6} and len(list(folder.iterdir())) == 1


def test_a_folder_that_cannot_be_written_is_done_without(folder):
    folder.write_text("a file is in the way")
    assert insitu.compile(HLO)(*ARGUMENTS)[0][6] == 2


def test_off_writes_nothing(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    insitu.compile(HLO)
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv("INSITU_CACHE")
    insitu.compile(HLO)
    assert list(tmp_path.glob("insitu/*.insitu"))


def test_a_write_that_fails_leaves_no_file(tmp_path):
    code = """
        import resource
        from insitu.cache import cached
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        print(len(cached(["key"], lambda: bytes(100_000))))"""
    assert in_child(code, INSITU_CACHE=str(tmp_path)) == ["100000"]
    assert not list(tmp_path.iterdir())
