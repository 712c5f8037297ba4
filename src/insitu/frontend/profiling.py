"""`insitu.profile`, and the profile of a whole script."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax

from insitu.frontend import lowering
from insitu.frontend.jit import Function, executable_of, in_mode
from insitu.frontend.marks import plain_name
from insitu.frontend.programs import Compiled
from insitu.frontend.scripts import enabled_as
from insitu.profiler import TABLE_ROWS, Profile, joined, profile_of

WARM_RUNS, ENOUGH_SECONDS = 5, 1.0

_TRACING, _COMPILING, _RUNNING = _COLUMNS = "tracing", "compiling", "running"
_STAGES = {
    "/jax/core/compile/jaxpr_trace_duration": _TRACING,
    "/jax/core/compile/jaxpr_to_mlir_module_duration": _TRACING,
    "/jax/core/compile/backend_compile_duration": _COMPILING,
    lowering.COMPILE_EVENT: _COMPILING,
}


def profile(fn: Function, /, *args: Any, **kwargs: Any) -> Profile:
    """Compile `fn` with a clock around each step, and give the fastest of several warm runs.

    A function with effects runs only once.
    """
    timed = in_mode(fn, "timed")
    executable, traced = executable_of(timed, args, kwargs), timed.trace(*args, **kwargs)
    if traced.jaxpr.effects:
        jax.block_until_ready(timed(*args, **kwargs))
        jax.effects_barrier()
        return profile_of(executable.commands)

    def run() -> Profile:
        given, named = (
            jax.tree.map(_copy, (args, kwargs)) if traced.donate_argnums else (args, kwargs)
        )
        jax.block_until_ready(timed(*given, **named))
        return profile_of(executable.commands)

    run()
    runs, start = [run()], time.monotonic()
    while len(runs) < WARM_RUNS and time.monotonic() - start < ENOUGH_SECONDS:
        runs.append(run())
    return min(runs, key=lambda each: each.seconds)


def _copy(leaf: Any) -> Any:
    return jax.device_put(leaf, may_alias=False) if isinstance(leaf, jax.Array) else leaf


class _Span(NamedTuple):
    thread: int
    start: float
    end: float
    stage: str
    name: str


class ScriptProfile:
    """Where the time went inside `recording()`. Functions with one name share a row."""

    def __init__(self) -> None:
        self._spans: list[_Span] = []
        self._programs: list[Compiled] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        jax.monitoring.register_event_time_span_listener(self._note)
        lowering.LISTENERS.append(self._programs.append)
        try:
            with enabled_as("timed"):
                yield
        finally:
            lowering.LISTENERS.remove(self._programs.append)
            jax.monitoring.unregister_event_time_span_listener(self._note)

    def _note(self, event: str, start_time: float, end_time: float, **kwargs: str | int) -> None:
        if stage := _STAGES.get(event):
            name = plain_name(str(kwargs.get("fun_name", "")))
            self._spans.append(_Span(threading.get_ident(), start_time, end_time, stage, name))

    def finish(self) -> tuple[str, Profile]:
        """The table of functions, and all their steps."""
        seconds, calls = self._own_seconds(), Counter[str]()
        profiles = [profile_of(each.executable.commands) for each in self._programs]
        for program, steps in zip(self._programs, profiles, strict=True):
            seconds[plain_name(program.name)][_RUNNING] += steps.seconds
            calls[plain_name(program.name)] += steps.calls
        rows = [(name, [own[x] for x in _COLUMNS], calls[name]) for name, own in seconds.items()]
        rows.sort(key=lambda row: -sum(row[1]))
        total = [sum(row[1][n] for row in rows) for n in range(len(_COLUMNS))]
        rows[TABLE_ROWS:] = [(f"in all {len(rows)} functions", total, calls.total())]
        lines = ["".join(f"{x + ' ms':>14}" for x in _COLUMNS) + f"{'calls':>10}  function"]
        for name, times, count in rows:
            lines.append("".join(f"{x * 1e3:14.1f}" for x in times) + f"{count:10,}  {name}")
        return "\n".join(lines), joined(profiles)

    def _own_seconds(self) -> dict[str, dict[str, float]]:
        """A span does not count those inside it, but tracing what a function calls is its own."""
        seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        around: list[_Span] = []
        for span in sorted(self._spans, key=lambda x: (x.thread, x.start, -x.end)):
            around = [x for x in around if x.thread == span.thread and x.end >= span.end]
            if around and around[-1].stage == span.stage:
                continue
            if around:
                seconds[around[-1].name][around[-1].stage] -= span.end - span.start
            seconds[span.name][span.stage] += span.end - span.start
            around.append(span)
        return seconds
