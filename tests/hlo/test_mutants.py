import os

import pytest
from opcode_examples import EXAMPLES
from support import assert_same

from fuzz.mutants import mutant, try_mutant
from insitu.hlo.ops import has_effect
from insitu.reference import interpret


def has_one_answer(module, hlo, original):
    """A damaged reducer may not be associative, and a damaged comparison may be no order."""
    same_functions = hlo.partition("ENTRY")[0] == original.partition("ENTRY")[0]
    return same_functions and not any(map(has_effect, module.entry.instructions))


@pytest.mark.parametrize("seed", range(int(os.environ.get("MUTANT_SEEDS", "8"))))
def test_a_damaged_module_is_refused_or_runs_correctly(seed):
    ran = 0
    for name, example in EXAMPLES.items():
        hlo = mutant(example.hlo, f"{name}{seed}")
        if hlo != example.hlo and (outcome := try_mutant(hlo)):
            module, arguments, results = outcome
            ran += 1
            if has_one_answer(module, hlo, example.hlo):
                assert_same(results, interpret(module, *arguments), tolerance=2e-2)
    assert 0 < ran < len(EXAMPLES)
