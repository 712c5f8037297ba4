from pathlib import Path

import pytest

from fuzz.planning import without_code
from fuzz.programs import random_program
from fuzz.shrink import shrink
from fuzz.trial import (
    check_program,
    exact_program,
    expected_results,
    jax_program,
    rounding_program,
    sparse_program,
)
from insitu.codegen import region
from insitu.hlo import parse
from insitu.passes.expand import finite

REGRESSIONS = sorted((Path(__file__).parent / "regressions").glob("*.hlo"))


@pytest.mark.parametrize("seed", range(100))
def test_random_program(seed):
    check_program(*exact_program(seed), seed)


@pytest.mark.parametrize("seed", range(8))
def test_random_jax_function(seed):
    check_program(*jax_program(seed), seed)


@pytest.mark.parametrize("seed", range(60))
def test_random_program_that_rounds(seed):
    check_program(*rounding_program(seed), seed)


@pytest.mark.parametrize("seed", [*range(30), 1793, 3467, 4180, 12351, 13211, 30338])
def test_random_spelling_of_a_sparse_step(seed):
    check_program(*sparse_program(seed), seed)


def test_a_planted_fault_in_rounding_is_found(monkeypatch):
    monkeypatch.setattr(finite, "_predicate_behind", lambda *_: None)
    with pytest.raises(AssertionError, match="inaccurate result"):
        for seed in range(100):
            check_program(*rounding_program(seed), seed)


@pytest.mark.parametrize("path", REGRESSIONS, ids=lambda path: path.stem)
def test_program_that_once_failed(path):
    hlo = path.read_text()
    for seed in (1, 3, 5):  # These give finite arguments.
        check_program(hlo, expected_results(hlo, seed), seed)


def test_a_seed_always_gives_the_same_program():
    assert random_program(5) == random_program(5) != random_program(6)


def test_a_planted_fault_in_generated_code_is_found(monkeypatch):
    monkeypatch.setattr(region, "trip_count", lambda _: 1)
    with pytest.raises(AssertionError, match="wrong result"):
        for seed in range(100):
            program = exact_program(seed)
            check_program(*program, seed, without_code)  # The passes are not to blame.
            check_program(*program, seed)


def test_shrinking_leaves_little_but_the_fault():
    def has_gather(hlo):
        return " gather(" in hlo

    programs = map(random_program, range(100))
    hlo = next(hlo for hlo in programs if has_gather(hlo) and " while(" not in hlo)
    instructions = parse(shrink(hlo, has_gather)).entry.instructions
    assert len(instructions) <= 6 < len(parse(hlo).entry.instructions)
