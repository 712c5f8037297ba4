"""Optional passes can be switched off, and none is needed for a right result."""

import pytest

import insitu
from fuzz.trial import check_program, exact_program
from insitu.cpu.backend import CpuBackend
from insitu.executable import compile_source
from insitu.pipeline import passes_for

OPTIONAL = [each.name for each in passes_for(CpuBackend(), {}) if each.is_optional]
NEGATE = "ENTRY main { x = f32[4] parameter(0)  ROOT y = f32[4] negate(x) }"


def stages():
    seen = []
    compile_source(NEGATE, observe=lambda name, _: seen.append(name))
    return seen


def test_only_the_named_passes_are_skipped(monkeypatch):
    every = stages()
    monkeypatch.setenv("INSITU_SKIP", "tile, contract")
    assert set(every) - set(stages()) == {"tile", "contract"}


@pytest.mark.parametrize("seed", range(12))
def test_programs_are_right_without_the_optional_passes(monkeypatch, seed):
    monkeypatch.setenv("INSITU_SKIP", ",".join(OPTIONAL))
    check_program(*exact_program(seed), seed)


def test_a_pass_that_is_needed_cannot_be_skipped(monkeypatch):
    monkeypatch.setenv("INSITU_SKIP", "flatten")
    with pytest.raises(insitu.Error, match=r"'flatten', but the optional passes are .*tile"):
        insitu.compile(NEGATE)
