"""Makes jax 0.10 pass large closed-over arrays as arguments, as later versions do by themselves.

Otherwise they would be copied into the program and its key. It can hoist a literal from any depth,
behind a flag, but its tracer makes constants and not literals of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.extend.core

from insitu import jax_internals

core: Any = jax.extend.core  # The names that it exports differ between versions.


@contextmanager
def hoisting_constants(jaxpr: Any) -> Iterator[Any]:
    """Gives the jaxpr to lower, inside the block."""
    is_needed = jax.__version_info__ < (0, 12) and not jax_internals.hoists_constants.value
    rewritten = _with_literals(jaxpr, {}) if is_needed else jaxpr
    if rewritten is jaxpr:
        yield jaxpr
    else:
        with jax_internals.hoists_constants(True):
            yield rewritten


def _with_literals(value: Any, done: dict[int, Any]) -> Any:
    """Of a jaxpr or of an equation's parameter. What needs no change is returned as it is."""
    if type(value) is tuple:
        parts = [_with_literals(part, done) for part in value]
        return value if _are_same(parts, value) else tuple(parts)
    if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return value
    if id(value) not in done:
        done[id(value)] = (
            _open(value, {}, done) if type(value) is core.Jaxpr else _closed(value, done)
        )
    return done[id(value)]


def _closed(closed: Any, done: dict[int, Any]) -> Any:
    consts = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    literals = {variable: core.Literal(value, variable.aval) for variable, value in consts.items()}
    returned = set(map(id, closed.jaxpr.outvars))
    is_large = jax_internals.is_hoistable
    literals = {v: x for v, x in literals.items() if is_large(x) and id(v) not in returned}
    jaxpr = _open(closed.jaxpr, literals, done)
    if jaxpr is closed.jaxpr:
        return closed
    return core.ClosedJaxpr(jaxpr, [consts[variable] for variable in jaxpr.constvars])


def _open(jaxpr: Any, literals: dict[Any, Any], done: dict[int, Any]) -> Any:
    def rewrite(equation: Any) -> Any:
        params = {name: _with_literals(value, done) for name, value in equation.params.items()}
        if not literals and _are_same(params.values(), equation.params.values()):
            return equation
        given = [x if type(x) is core.Literal else literals.get(x, x) for x in equation.invars]
        return equation.replace(invars=given, params=params)

    equations = list(map(rewrite, jaxpr.eqns))
    if _are_same(equations, jaxpr.eqns):
        return jaxpr
    return jaxpr.replace(
        constvars=[v for v in jaxpr.constvars if v not in literals], eqns=equations
    )


def _are_same(these: Any, those: Any) -> bool:
    return all(this is that for this, that in zip(these, those, strict=True))
