import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.mlir import ir
from jax.interpreters import mlir
from support import assert_same

import insitu

QUANTISED = """
!q = tensor<2x!quant.uniform<i8:f32, 0.5>>
func.func @main(%x: !q) -> !q {
  %y = stablehlo.add %x, %x : !q
  return %y : !q
}"""


def program(x, unused, y):
    def step(total, row):
        return total + jnp.tanh(row @ y), total.max()

    total, peaks = jax.lax.scan(step, jnp.zeros(y.shape[1]), x)
    return total, jnp.cumsum(peaks), (x.T * 2).reshape(-1), jax.lax.top_k(x, 2)[1], jnp.sort(y, 0)


RNG = np.random.default_rng(0)
X, Y = (RNG.standard_normal(dims).astype(np.float32) for dims in [(20, 30), (30, 9)])
ARGUMENTS = X, np.zeros(2, np.int32), Y


@pytest.fixture(scope="module")
def lowered():
    return jax.jit(program, keep_unused=True).lower(*ARGUMENTS)


@pytest.fixture(scope="module")
def expected():
    return jax.jit(program)(*ARGUMENTS)


def exported(**options):
    return jax.export.export(jax.jit(program), **options)(*ARGUMENTS)


FORMS = {
    "HLO": lambda lowered: lowered.as_text("hlo"),
    "HLO with frames": lambda lowered: lowered.as_text("hlo", debug_info=True),
    "optimised HLO": lambda lowered: lowered.compile().as_text(),
    "StableHLO": lambda lowered: lowered.as_text(),
    "StableHLO with locations": lambda lowered: lowered.as_text(debug_info=True),
    "generic StableHLO": lambda lowered: lowered.compiler_ir().operation.get_asm(
        print_generic_op_form=True
    ),
    "bytecode": lambda lowered: jax.interpreters.mlir.module_to_bytecode(lowered.compiler_ir()),
    "export": lambda _: bytes(exported().serialize()),
    "export for two platforms": lambda _: exported(platforms=["cuda", "cpu"]).serialize(),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_runs(form, lowered, expected):
    assert_same(insitu.compile(FORMS[form](lowered))(*ARGUMENTS), expected)


@pytest.mark.parametrize("form", ["HLO with frames", "StableHLO with locations"])
def test_a_file_saved_on_windows(form, lowered, expected, tmp_path):
    path = tmp_path / "program"
    path.write_text(FORMS[form](lowered), "utf-8-sig", newline="\r\n")
    assert_same(insitu.compile(path)(*ARGUMENTS), expected)


def test_files_that_xla_dumps(expected, tmp_path):
    fresh = jax.jit(lambda *xs: program(*xs), keep_unused=True).lower(*ARGUMENTS)
    fresh.compile(compiler_options={"xla_dump_to": str(tmp_path)})
    for stage in ("before", "after"):
        (path,) = tmp_path.glob(f"*{stage}_optimizations.txt")
        assert_same(insitu.compile(path)(*ARGUMENTS), expected)


def test_stablehlo_written_by_hand():
    text = """// A comment.
    func.func @main(%x: tensor<2xi32>) -> tensor<2xi32> {
      %y = stablehlo.negate %x : tensor<2xi32>
      return %y : tensor<2xi32>
    }"""
    for source in (text, f"module {{ {text} }}"):
        assert insitu.compile(source)(np.array([1, 2], np.int32))[0].tolist() == [-1, -2]


def test_hlo_whose_computation_is_called_module():
    assert insitu.compile("module { x = s32[] constant(3) }")() == (3,)


def test_an_export_keeps_its_donations():
    fn = jax.jit(lambda unused, x: x.at[3].set(0), donate_argnums=1)
    data = jax.export.export(fn)(np.float32(0), X).serialize()
    assert not insitu.compile(bytes(data)).report.copies


def test_dynamic_shapes_are_refused_by_name():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    dynamic = jax.export.export(jax.jit(jnp.sin))(shape)
    for source in (dynamic.mlir_module(), dynamic.mlir_module_serialized, dynamic.serialize()):
        with pytest.raises(insitu.Error, match="dynamic shapes"):
            insitu.compile(source)


@pytest.fixture(scope="module")
def any_batch():
    def model(x):
        return jnp.tanh(x @ Y) / x.shape[0], jnp.arange(2 * x.shape[0])

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 30"), np.float32)
    return jax.export.export(jax.jit(model))(shape).call


def test_an_export_for_any_batch_size_runs_under_jit(any_batch):
    run = insitu.jit(any_batch)
    for x in X, X[:3]:
        assert_same(run(x), jax.jit(any_batch)(x))


def test_an_export_s_conditions_on_its_sizes_are_checked():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2 * n"), np.float32)
    pairs = jax.export.export(jax.jit(lambda x: x.reshape(-1, 2)))(shape).call
    with pytest.raises(ValueError, match=r"refining shapes|remainder"):
        insitu.jit(pairs)(np.ones(5, np.float32))


def test_sizes_that_follow_from_static_arguments_are_not_dynamic(any_batch):
    call = jax.jit(any_batch)
    for source in (call.lower(X).as_text(), jax.export.export(call)(X).serialize()):
        assert_same(insitu.compile(source)(X), call(X))


def with_resources(types, data):
    results = ", ".join(types.values())
    constants = (
        f"%w{n} = stablehlo.constant dense_resource<{name}> : {type}"
        for n, (name, type) in enumerate(types.items())
    )
    blobs = ", ".join(f'{name}: "0x10000000{x.tobytes().hex()}"' for name, x in data.items())
    return f"""
    func.func @main() -> ({results}) {{
      {" ".join(constants)}
      return {", ".join(f"%w{n}" for n in range(len(types)))} : {results}
    }}
    {{-# dialect_resources: {{ builtin: {{ {blobs} }} }} #-}}"""


@pytest.mark.parametrize("as_bytecode", [False, True])
def test_constants_may_keep_their_data_in_resources(as_bytecode):
    weights = {
        "layer.weight": ("tensor<30x9xf32>", Y),
        "mask": ("tensor<9xi1>", Y[0] > 0),
        "narrow": ("tensor<9xbf16>", Y[1].astype(jnp.bfloat16)),
        "phase": ("tensor<9xcomplex<f32>>", Y[2] + 1j * Y[3]),
        "count": ("tensor<i32>", np.array(-7, np.int32)),
    }
    types, data = ({name: pair[n] for name, pair in weights.items()} for n in range(2))
    source = with_resources(types, data)
    if as_bytecode:
        with mlir.make_ir_context():
            source = mlir.module_to_bytecode(ir.Module.parse(source))
    for got, want in zip(insitu.compile(source)(), data.values(), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(
    "source, message",
    [
        ("", "expected a computation"),
        ("model.hlo", "pass a pathlib.Path"),
        (3, "but got int"),
        ("main {}".encode("utf-16"), "not UTF-8"),
        (b"ML\xefR\x00damaged", "cannot convert"),
        (b"\x10\x00\x00\x00ML\xefR", "jax.export"),
        ("func.func @main(", "cannot convert"),
        ("func.func private @main(%x: tensor<i32>) -> tensor<i32>", "cannot convert"),
        (with_resources({"__elided__": "tensor<3xf32>"}, {}), "the weights are missing"),
        (with_resources({"w": "tensor<3xf32>"}, {"w": X[0, 0]}), "has 4 bytes, but .* takes 12"),
        (QUANTISED, ":2: quantised types are not supported"),
    ],
)
def test_what_is_not_a_program(source, message):
    with pytest.raises(insitu.Error, match=message):
        insitu.compile(source)


def test_a_missing_file(tmp_path):
    with pytest.raises(insitu.Error, match=r"cannot read .*absent"):
        insitu.compile(tmp_path / "absent")


def test_without_jax_hlo_runs_and_stablehlo_says_what_to_install():
    script = """if True:
        import sys
        sys.modules["jax"] = sys.modules["jaxlib"] = None
        import insitu
        print(*insitu.compile("main { x = s32[] constant(3) }")())
        insitu.compile("module @m {}")
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, env=environment)
    assert run.stdout.split() == [b"3"]
    assert b"`jax` extra" in run.stderr
