"""Runs a user's script as Python would, with its `jax.jit` calls on insitu."""

from __future__ import annotations

import gc
import importlib.util
import inspect
import runpy
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from insitu.deep_calls import call_with_room
from insitu.errors import Error, needing_jax
from insitu.options import Options

if TYPE_CHECKING:
    from insitu.frontend.profiling import ScriptProfile
    from insitu.frontend.programs import Compiled
    from insitu.hlo.shape import Array
    from insitu.profiler import Profile
    from insitu.report import Report

_FOR_FILES_ONLY = ("input", "output", "stages")
_RARE_FULL_COLLECTIONS = 50  # With Python's 10, they take a tenth of the time of tracing.
_LOOPS = {"scan", "while"}


def run(options: Namespace) -> int:
    if not (options.profile or options.trace):
        return run_script(options, _enabled)
    profiles: list[ScriptProfile] = []

    def start() -> AbstractContextManager[None]:
        from insitu.frontend.profiling import ScriptProfile

        profiles.append(ScriptProfile())
        return profiles[0].recording()

    status = run_script(options, start)
    for functions, steps in (profile.finish() for profile in profiles):
        if options.profile:
            print(f"\n{functions}\n")
        show_profile(steps, options)
    return status


def _enabled() -> AbstractContextManager[object]:
    from insitu.frontend.scripts import enabled

    return enabled()


def show_profile(profile: Profile, options: Namespace) -> None:
    from insitu.cli.files import writing

    if options.profile:
        print(profile)
    if options.trace:
        with writing(options.trace):
            profile.write_trace(options.trace)


def run_script(options: Namespace, start: Callable[[], AbstractContextManager[object]]) -> int:
    """Returns its exit status. `start` gives the block to run it in, once it has imported JAX."""
    for name in _FOR_FILES_ONLY:
        if getattr(options, name, None):
            raise Error(f"--{name} is for a file of HLO, not for a script")
    if chosen := Options(options.collective_matmul, options.rounding).changed():
        raise Error(f"a script gives {' and '.join(chosen)} to insitu.jit")
    if options.backend != "cpu":
        raise Error("a script runs where JAX puts its arrays: choose with JAX_PLATFORMS")
    path = options.file
    sys.argv = [str(path), *options.script_arguments]
    try:
        with ExitStack() as stack:
            stack.callback(gc.unfreeze)  # The script's own files have to be closed at exit.
            _once_jax_is_imported(lambda: stack.enter_context(start()))
            load_script(path, "__main__")
    except SystemExit as exit:
        if isinstance(exit.code, int | None):
            return exit.code or 0
        print(exit.code, file=sys.stderr)
        return 1
    return 0


@contextmanager
def reporting(script: Path, reports: list[tuple[str, Report]]) -> Iterator[None]:
    """Adds one for each function that is compiled, but for JAX's own that have nothing to say."""
    import jax

    from insitu.frontend import lowering, scripts

    homes = jax.numpy, jax.numpy.linalg, jax.lax, jax.nn, jax.random
    operations = {name.removesuffix("_p") for home in homes for name in dir(home)} - _LOOPS

    def note(compiled: Compiled) -> None:
        name, report = compiled.name, compiled.executable.report
        if report.copies or not (name in operations or name.startswith("_")):
            reports.append((name + _caller_in(script), report))

    lowering.LISTENERS.append(note)
    try:
        with scripts.enabled():
            yield
    finally:
        lowering.LISTENERS.remove(note)


def _caller_in(script: Path) -> str:
    """Names such as `scan` and `<lambda>` say little without the line that led to the compile."""
    lines = (
        n for frame, n in traceback.walk_stack(None) if frame.f_code.co_filename == str(script)
    )
    return next((f", called at {script.name}:{line}" for line in lines), "")


def load_script(path: Path, name: str) -> dict[str, Any]:
    """Its globals. A fault of the script's own is shown with its traceback, and then exits."""
    if not path.is_file():
        raise Error(f"cannot read {path}: there is no such file")
    sys.path.insert(0, str(path.resolve().parent))
    try:
        return call_with_room(lambda: runpy.run_path(str(path), run_name=name))
    except Exception as error:
        if failures := sys.modules.get("insitu.frontend.failures"):
            failures.raise_if_stopped(error)
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(path):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        raise SystemExit(1) from None


def function_named_by(file: Path) -> tuple[Path, str] | None:
    """The two parts of SCRIPT.py:NAME."""
    if file.suffix == ".py":
        raise Error(f"name a function in the script, as {file}:NAME")
    script, _, name = str(file).rpartition(":")
    return (Path(script), name) if script.endswith(".py") else None


def load_function(path: Path, name: str, arrays: list[Array]) -> tuple[Any, Any]:
    """Also gives its arguments."""
    fn = load_script(path, path.stem).get(name)
    if not callable(fn):
        raise Error(f"{path} has no function {name!r}")
    try:
        inspect.signature(fn).bind(*arrays)
    except TypeError as error:
        raise Error(f"--input does not fit {name}: {error}") from None
    if arrays:
        return fn, arrays
    match fn():
        case (function, tuple() | list() as arguments) if callable(function):
            return function, arguments
    raise Error(f"{name} takes nothing, so it must return (function, arguments)")


def _once_jax_is_imported(action: Callable[[], object]) -> None:
    """JAX reads variables such as JAX_ENABLE_X64 on import, and a script may set them first."""
    if "jax" in sys.modules:
        action()
        return
    spec: Any = importlib.util.find_spec("jax")
    if spec is None:
        with needing_jax("running a script"):
            raise ModuleNotFoundError(name="jax")
    execute = spec.loader.exec_module

    class Finder:
        def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
            return spec if name == "jax" else None

    def execute_and_act(module: ModuleType) -> None:
        # What these imports make lives for ever, so the garbage collector need not scan it.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            execute(module)
            action()
        finally:
            gc.freeze()
            gc.set_threshold(*gc.get_threshold()[:2], _RARE_FULL_COLLECTIONS)
            if was_enabled:
                gc.enable()

    spec.loader.exec_module = execute_and_act
    sys.meta_path.insert(0, Finder())
