"""`insitu.jit` and `insitu.explain`.

`insitu.jit(fn)` is a `jax.jit` whose whole body is one marked `jax.jit` of `fn`, which lowers to
one call into insitu's native code. JAX supplies pytrees, static arguments, transformations and its
fast dispatch, and XLA compiles only the call.
"""

from __future__ import annotations

import functools
import inspect
import operator
import types
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from insitu import jax_internals
from insitu.collectives.world import abort_on_uncaught_errors, is_launched
from insitu.errors import Error
from insitu.executable import Executable
from insitu.frontend import lowering, programs, seam
from insitu.frontend.arguments import positional_names
from insitu.frontend.failures import with_own_failures
from insitu.frontend.marks import Mark, mark_of, tickets_of
from insitu.options import CollectiveMatmul, Options, Rounding

if TYPE_CHECKING:
    from insitu.frontend.sharded import Sharded
    from insitu.report import Report

Function = Callable[..., Any]

_MODES = {"allow": "", "error": "error", "strict": "strict"}
ARGUMENT_OPTIONS = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")


class _Jits(NamedTuple):
    outer: Any
    inner: Any  # the marked one
    sharded: Sharded | None  # on ranks


# For each live function, by id, what has been made of it: `jit(f)(x)` in a loop compiles once.
_made: dict[int, list[tuple[tuple[str, dict[str, Any]], _Jits]]] = {}
_methods: weakref.WeakValueDictionary[tuple[int, int], Function] = weakref.WeakValueDictionary()


def jit(fn: Function | None = None, /, *, copies: str = "allow", **options: Any) -> Any:
    """As `jax.jit`. With `copies="error"`, a loop that has to copy an array is refused.

    With "strict", so is one whose step does any work the size of a large array that it carries.
    It also takes `rounding` and `collective_matmul`, as `insitu.compile` does.
    """
    if copies not in _MODES:
        raise Error(f"copies must be 'allow', 'error' or 'strict', not {copies!r}")
    if fn is None:
        return functools.partial(jit, copies=copies, **options)
    return Jitted(fn, _MODES[copies], options)


class Jitted:
    """What `jit` returns. Its methods are those of a function from `jax.jit`."""

    __call__ = property(operator.attrgetter("_guarded"))  # A method would cost a Python frame.

    def __init__(self, fn: Function, mode: str, options: dict[str, Any]) -> None:
        functools.update_wrapper(self, fn)
        self._fn, self._mode, self._options = _first_equal(fn), mode, options
        self._jits = _shared_jits(self._fn, mode, options)
        self._guarded = with_own_failures(self._jits.outer)
        if self._jits.sharded:
            abort_on_uncaught_errors()
            self._guarded = functools.partial(self._jits.sharded.call, self._guarded)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._fn, self._mode, self._options)

    def __repr__(self) -> str:
        return f"<insitu.jit of {self._fn!r}>"

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jits.outer.trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jits.outer.lower(*args, **kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jits.outer.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        self._jits.outer.clear_cache()
        self._jits.inner.clear_cache()

    def _cache_size(self) -> int:
        """Private in JAX, but it is how projects test that nothing compiles twice."""
        return jax_internals.cache_size(self._jits.outer)


def _first_equal(fn: Function) -> Function:
    """Each `model.step` is a new object, but JAX takes equal ones for one function."""
    if not isinstance(fn, types.MethodType):
        return fn
    return _methods.setdefault((id(fn.__self__), id(fn.__func__)), fn)


def _shared_jits(fn: Function, mode: str, options: dict[str, Any]) -> _Jits:
    if not callable(fn):
        raise TypeError(f"Expected a callable value, got {fn!r}")
    if id(fn) not in _made:
        weakref.finalize(fn, _made.pop, id(fn), None).atexit = False
    made = _made.setdefault(id(fn), [])
    for key, jits in made:
        if key == (mode, options):
            return jits
    jits = _new_jits(fn, mode, **options)
    made.append(((mode, options), jits))
    return jits


def _new_jits(
    fn: Function,
    mode: str,
    /,
    collective_matmul: CollectiveMatmul = "auto",
    rounding: Rounding = "default",
    **options: Any,
) -> _Jits:
    own = Options(collective_matmul, rounding)
    seam.install()
    name, weak = _name_of(fn), weakref.proxy(fn)
    mark = Mark(name, mode, own, positional_names(fn))
    inner_options = {key: options[key] for key in ARGUMENT_OPTIONS if key in options}
    inner = jax.jit(stand_in_for(fn, weak, str(mark)), **inner_options)
    outer = jax.jit(stand_in_for(fn, inner, name), **options)
    if not is_launched():
        return _Jits(outer, inner, None)
    from insitu.frontend.sharded import Sharded

    options["keep_unused"] = True
    whole = jax.jit(stand_in_for(fn, weak, lowering.SHARDED), **options)
    return _Jits(outer, inner, Sharded(whole, mark))


def _name_of(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def stand_in_for(fn: Function, call: Function, name: str) -> Function:
    """It looks to JAX like `fn`, but does not keep `fn` alive."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    stand_in.__name__, stand_in.__qualname__ = name, getattr(fn, "__qualname__", name)
    vars(stand_in)["__wrapped__"] = weakref.proxy(fn)
    with suppress(TypeError, ValueError):
        vars(stand_in)["__signature__"] = inspect.signature(fn)
    return stand_in


def explain(fn: Function, /, *args: Any, **kwargs: Any) -> Report:
    """Compile `fn` for these arguments without running it, and report its copies and memory."""
    return executable_of(in_mode(fn, ""), args, kwargs).report


def in_mode(fn: Function, mode: str) -> Jitted:
    fn, options = unwrapped(fn)
    return Jitted(fn, mode, options)


def unwrapped(fn: Any) -> tuple[Function, dict[str, Any]]:
    """A function that has been through either `jit` keeps its static and donated arguments."""
    if isinstance(fn, Jitted):
        return fn._fn, fn._options
    if type(fn) is type(jax.jit(abs)):
        return jax_internals.jit_arguments(fn, ARGUMENT_OPTIONS)
    return fn, {}


def executable_of(jitted: Jitted, args: Any, kwargs: Any) -> Executable:
    sharded = jitted._jits.sharded
    if executable := sharded and sharded.executable_for(args, kwargs):
        return executable
    lowered = jitted.lower(*args, **kwargs)
    module = lowered.compiler_ir()
    if mark_of(module):  # For several devices, so compiled only now.
        lowered.compile()
    for ticket in tickets_of(module)[-1:]:
        return programs.with_ticket(ticket).executable
    raise Error("the function has no result and no effect, so there is nothing to compile")
