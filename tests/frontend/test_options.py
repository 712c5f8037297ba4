"""Options reach the passes, as attributes of the module."""

import jax
import jax.numpy as jnp
import pytest

import insitu
from insitu import executable

HLO = "HloModule m\nENTRY main {\n  x = f32[3] parameter(0)\n  ROOT y = f32[3] negate(x)\n}"


@pytest.fixture
def roundings(monkeypatch, tmp_path):
    seen, plan = [], executable.plan
    monkeypatch.setenv("INSITU_CACHE", str(tmp_path))
    monkeypatch.setattr(
        executable,
        "plan",
        lambda module, *rest: seen.append(module.attrs.get("rounding")) or plan(module, *rest),
    )
    return seen


def test_each_rounding_has_its_own_entry_in_the_cache(roundings):
    for rounding in ["default", "strict"] * 2:
        insitu.compile(HLO, rounding=rounding)
    assert roundings == [None, "strict"]


@pytest.mark.parametrize(
    "around", [lambda f: f, jax.jit, jax.vmap, jax.jacfwd, lambda f: insitu.jit(lambda x: -f(x))]
)
def test_strict_rounding_holds_inside_whatever_calls_the_function(roundings, around):
    around(insitu.jit(lambda x: x * x, rounding="strict"))(jnp.ones(3))
    assert set(roundings) == {"strict"}


def test_jit_rounds_by_default_unless_asked(roundings):
    def square(x):
        return x * x

    insitu.explain(insitu.jit(square, rounding="strict"), jnp.ones(3))
    insitu.jit(square)(jnp.ones(3))
    assert roundings == ["strict", None]


@pytest.mark.parametrize("value", ["fast", True, None])
def test_unknown_rounding_is_refused(value):
    message = f"rounding must be 'default' or 'strict', not {value!r}"
    with pytest.raises(insitu.Error, match=message):
        insitu.jit(abs, rounding=value)
    with pytest.raises(insitu.Error, match=message):
        insitu.compile(HLO, rounding=value)
