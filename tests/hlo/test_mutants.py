import os
import signal
import subprocess
import sys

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


WITH_HALF_AN_ARENA = """
from dataclasses import replace
from fuzz.mutants import try_mutant
from insitu import pipeline

lay_out, pipeline.check_plan = pipeline.lay_out_arena, id
pipeline.lay_out_arena = lambda *xs: replace(arena := lay_out(*xs), size=arena.size // 128 * 64)
try_mutant('''ENTRY main {
  x = f32[20,20] parameter(0)
  square = f32[20,20] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  ROOT cube = f32[20,20] dot(square, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}''')
"""


def test_a_write_past_the_arena_meets_a_fence(request):
    run = subprocess.run([sys.executable, "-c", WITH_HALF_AN_ARENA], cwd=request.config.rootpath)
    assert run.returncode == -signal.SIGSEGV
