import pytest

import insitu
from insitu import Error
from insitu.hlo import parse, verifier, verify

MODULE = """add {
a = f32[] parameter(0)
b = f32[] parameter(1)
c = f32[] add(a, b)
}
ENTRY main {
x = f32[2,3] parameter(0)
i = s32[] parameter(1)
s = f32[] parameter(2)
t = (s32[]) tuple(i)
y = LINE
}"""


@pytest.mark.parametrize(
    "line, message",
    [
        ("f32[3,2] negate(x)", r"declared as f32\[3,2\], but is f32\[2,3\]"),
        ("f32[2,3] add(x)", "takes 2 operands, found 1"),
        ("f32[2,3] add(x, s)", "must have the same shape"),
        ("f32[2,3] and(x, x)", "not defined for f32"),
        ("s32[] negate(t)", "takes arrays"),
        ("pred[] compare(i, i)", "needs the attribute direction"),
        ("pred[] compare(i, i), direction=UP", "direction"),
        ("f32[7] reshape(x)", "number of elements"),
        ("f32[2,3] transpose(x), dimensions={0,0}", "permutation"),
        ("f32[3,3] broadcast(x), dimensions={0,1}", "the operand"),
        ("f32[2,4] slice(x), slice={[0:2], [0:4]}", "does not fit"),
        ("f32[2,0] pad(x, s), padding=0_0x-9_0", "negative size"),
        ("f32[3,3] dynamic-slice(x, i, i), dynamic_slice_sizes={3,3}", "does not fit"),
        ("f32[1,1] dynamic-slice(x, s, s), dynamic_slice_sizes={1,1}", "integer scalars"),
        ("f32[2,3] dynamic-update-slice(x, s, i, i)", "same rank"),
        ("f32[2] reduce(x, i), dimensions={1}, to_apply=add", "initial values"),
        ("f32[2] reduce(x, s), dimensions={2}, to_apply=add", "rank-2"),
        ("f32[2,3] reduce-window(x, s), window={size=1x1 stride=0x1}, to_apply=add", "positive"),
        ("f32[2,2] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}", "must match"),
        ("f32[2,3] sort(x), dimensions={0}, to_apply=add", "comparison's result"),
        ("(f32[2,4], s32[2,4]) topk(x), k=4", "no top 4"),
        ("f32[2,3] cholesky(x)", "not square"),
        ("s32[] get-tuple-element(t), index=1", "no element 1"),
        ("f32[] call(s), to_apply=add", "what %add takes"),
        ("f32[] negate(s), to_apply=add", "takes no to_apply"),
        ("pred[32] bitcast-convert(i)", "no bits"),
        ("f32[] parameter(7)", r"expected parameter\(3\)"),
        ("f32[] reduce-precision(s), exponent_bits=0, mantissa_bits=1", "exponent"),
        ("f32[1000000000,1000000000] broadcast(s)", "larger than"),
        ("f32[0,100000000000000000000] broadcast(s)", "larger than"),
    ],
)
def test_an_error_names_the_instruction_and_its_line(line, message):
    with pytest.raises(Error, match=rf"^m\.hlo:11:1: %y .*{message}.*\ny = "):
        verify(parse(MODULE.replace("LINE", line), "m.hlo"))


def test_an_output_cannot_reuse_an_argument_of_another_size():
    hlo = "HloModule m, input_output_alias={ {}: (1, {}) }\n" + MODULE
    with pytest.raises(Error, match="differ in size"):
        verify(parse(hlo.replace("LINE", "f32[2,3] negate(x)")))


def chain(depth, step):
    """Computations that each apply `step` to the one before."""
    parts = ["yes { x = s32[] parameter(0) p = pred[] compare(x, x), direction=LT }"]
    parts += ["f0 { x = s32[] parameter(0) y = s32[] negate(x) }"]
    steps = (step.replace("INNER", f"f{n}") for n in range(depth))
    parts += [f"f{n + 1} {{ x = s32[] parameter(0) {each} }}" for n, each in enumerate(steps)]
    return "\n".join(parts)


@pytest.mark.parametrize(
    "limit, step",
    [
        (verifier.MAX_CALL_DEPTH, "y = s32[] call(x), to_apply=INNER"),
        (verifier.MAX_NESTING, "y = s32[] while(x), condition=yes, body=INNER"),
    ],
)
def test_nesting_compiles_up_to_the_limit_and_is_refused_beyond(limit, step):
    insitu.compile(chain(limit, step))
    with pytest.raises(Error, match=f"nested more than {limit} deep"):
        insitu.compile(chain(limit + 1, step))


def test_a_long_text_too_has_a_limit_on_what_its_calls_inline_to():
    twice = "y = s32[] call(x), to_apply=INNER z = s32[] call(y), to_apply=INNER"
    with pytest.raises(Error, match="more than 4,000,000 instructions"):
        insitu.compile(chain(20, twice) + " " * 300_000)
