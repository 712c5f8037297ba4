"""Runs a user's script as Python would, with its `jax.jit` calls on insitu."""

from __future__ import annotations

import importlib.util
import inspect
import runpy
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from insitu.errors import Error, needing_jax
from insitu.hlo.shape import Array
from insitu.report import Report


def run_script(path: Path, arguments: list[str], reports: list[tuple[str, Report]] | None) -> int:
    """Returns its exit status. `reports` gets one for each function that it compiles."""

    def enable() -> None:
        from insitu.frontend import lowering, scripts

        if reports is not None:
            lowering.LISTENERS.append(
                lambda x: reports.append((x.name + _caller_in(path), x.executable.report))
            )
        stack.enter_context(scripts.enabled())

    sys.argv = [str(path), *arguments]
    try:
        with ExitStack() as stack:
            _once_jax_is_imported(enable)
            load_script(path, "__main__")
    except SystemExit as exit:
        if isinstance(exit.code, int | None):
            return exit.code or 0
        print(exit.code, file=sys.stderr)
        return 1
    return 0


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
        return runpy.run_path(str(path), run_name=name)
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


def _once_jax_is_imported(action: Callable[[], None]) -> None:
    """JAX reads variables such as JAX_ENABLE_X64 on import, and a script may set them first."""
    if "jax" in sys.modules:
        return action()
    spec: Any = importlib.util.find_spec("jax")
    if spec is None:
        with needing_jax("running a script"):
            raise ModuleNotFoundError(name="jax")
    execute = spec.loader.exec_module

    class Finder:
        def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
            return spec if name == "jax" else None

    def execute_and_act(module: ModuleType) -> None:
        execute(module)
        action()

    spec.loader.exec_module = execute_and_act
    sys.meta_path.insert(0, Finder())
