import time

import numpy as np
import pytest
from opcode_examples import EXAMPLES

from insitu import Error
from insitu.hlo import format_module, parse, verify
from insitu.hlo.attributes import WindowDim
from insitu.hlo.shape import DTYPES

DUMP = r"""HloModule jit_f, is_scheduled=true, input_output_alias={ {1}: (0, {0}, may-alias) },
  entry_computation_layout={((f32[2,3]{0,1}, s32[]))->(f32[], f32[2,3]{1,0})}

FileNames
1 "/home/\303\251/model.py"

FileLocations
1 {file_name_id=1 function_name_id=1 line=12 end_line=12 column=4 end_column=9}

StackFrames
1 {file_location_id=1 parent_frame_id=1}

%add.1 (a: f32[], b: f32[]) -> f32[] {
  %b = f32[] parameter(1)
  %a = f32[] parameter(0)
  ROOT %sum = f32[] add(f32[] %a, f32[] %b), metadata={op_name="x}, y" stack_frame_id=1}
}

ENTRY %main.2 (state: (f32[2,3], s32[])) -> (f32[], f32[2,3]) {
  %state = (f32[2,3]{0,1:T(8,128)}, /*index=1*/s32[]) parameter(0), sharding={{a}, {b}}
  %zero = f32[] constant(0)  // A comment.
  %x-1.2 = f32[2,3]{1,0} copy(%state#0), backend_config={"a":{"b":["}"]}}
  %total = f32[] reduce(%state#0, %zero), dimensions={0,1}, to_apply=%add.1,
    control-predecessors={%x-1.2}, metadata={source_file="C:\\f.py" source_line=3}
  ROOT %out = (f32[], f32[2,3]{1,0}) tuple(%total, /*index=1*/%x-1.2)
}
"""


def literal(shape, text):
    return parse(f"main {{ c = {shape} constant({text}) }}").entry.root.literal


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_long_form_of_a_dump(newline):
    module = parse("\ufeff" + DUMP.replace("\n", newline))
    verify(module)
    total, copy = module.entry.root.operands
    combine = total.attrs["to_apply"]
    assert module.aliases == {(1,): (0, (0,))}
    assert [p.name for p in combine.parameters] == ["a", "b"]
    assert (combine.root.source, total.source) == ("/home/é/model.py:12", "C:\\f.py:3")
    assert total.operands[0] is copy.operands[0]
    assert total.operands[0].shape.layout == (0, 1)
    assert total.control_predecessors == (copy,)


@pytest.mark.parametrize(
    "hlo", [DUMP, *(e.hlo for e in EXAMPLES.values())], ids=["dump", *EXAMPLES]
)
def test_printing_and_parsing_change_nothing(hlo):
    def facts(module):
        return [
            (i.opcode, i.shape, i.source, [x.name for x in i.operands], repr(i.attrs))
            for each in module.computations
            for i in each.instructions
        ]

    module = parse(hlo)
    assert facts(parse(format_module(module))) == facts(module)


def test_lines_that_repeat_keep_their_own_operands_and_sources():
    module = parse("""main {
      x = f32[2] parameter(0)
      a = f32[2] reverse(x), dimensions={0}, metadata={source_file="f.py" source_line=1}
      b = f32[2] reverse(a), dimensions={0}, metadata={source_file="f.py" source_line=2}
      c = f32[2] reverse(b), dimensions={0}
        , sharding={replicated}
      d = f32[2] reverse(c), dimensions={0}
    }""")
    x, a, b, c, d = module.entry.instructions
    assert [i.operands for i in (a, b, c, d)] == [[x], [a], [b], [c]]
    assert [i.source for i in (a, b, c, d)] == ["f.py:1", "f.py:2", None, None]
    assert "sharding" in c.attrs and "sharding" not in d.attrs
    assert a.attrs == b.attrs and a.attrs is not b.attrs


def test_a_shape_that_follows_from_the_operands_may_be_left_out():
    module = parse("""main {
      x = f32[2,3] parameter(0)
      y = transpose(x), dimensions={1,0}
      z = compare(y, y), direction=LT
      ROOT both = tuple(y, z)
    }""")
    assert str(module.entry.root.shape) == "(f32[3,2], pred[3,2])"


def test_a_window_has_every_field():
    hlo = "main { x = f32[] reduce-window(), window={size=2x3 pad=-1_2x0_0 rhs_reversal=0x1} }"
    assert parse(hlo).entry.root.attrs["window"] == (
        WindowDim(2, low=-1, high=2),
        WindowDim(3, reversed=True),
    )


def test_spellings_of_numbers():
    got = literal("f32[2,3]", "{ /*i0=0*/ {-0, -inf, -nan}, {nan(0x3ff), 1e-3, 1e+50} }")
    want = np.array([[-0.0, -np.inf, -np.nan], [np.nan, 1e-3, np.inf]], np.float32)
    want.view(np.uint32)[1, 0] = 0x7F8003FF
    assert got.tobytes() == want.tobytes()
    pair = literal("(f16[2], c64[])", "(f16[2] {nan, -nan(0x1)}, c64[] (1, nan(0x400002)))")
    assert [part.tobytes().hex() for part in pair] == ["007e01fc", "0000803f0200c07f"]
    assert literal("u64[]", "18446744073709551615") == 2**64 - 1
    assert literal("c64[]", "(1.5, -2)") == 1.5 - 2j
    assert literal("f8e5m2[]", "0.094") == 0.09375
    assert literal("(s32[], pred[1])", "(s32[] 3, pred[1] {true})") == (3, [True])


@pytest.mark.parametrize("dtype", [t for t in DTYPES.values() if t.bits], ids=str)
def test_constants_of_each_type_are_printed_exactly(dtype):
    data = np.random.default_rng(0).integers(0, 1 << min(dtype.bits, 8), 50 * dtype.bytes)
    data[: dtype.bytes] = (1 << min(dtype.bits, 8)) - 1  # a NaN with a payload, if there is one
    values = data.astype(np.uint8).view(dtype.numpy)
    module = parse(f"main {{ c = {dtype}[0] constant({{}}) }}")
    root = module.entry.root
    root.attrs["literal"], root.shape = values, root.shape.with_dims([50])
    assert parse(format_module(module)).entry.root.literal.tobytes() == values.tobytes()


@pytest.mark.parametrize("text", ["f32 nan(0x0)", "f16 nan(0x400)", "f8e4m3fn nan(0x1)"])
def test_a_payload_that_the_type_cannot_hold_is_refused(text):
    dtype, nan = text.split()
    with pytest.raises(Error, match=f"{dtype} has no nan"):
        literal(f"{dtype}[]", nan)


@pytest.mark.parametrize(
    "line, column, message",
    [
        ("y = f32[2] frobnicate(x)", 12, "unknown opcode 'frobnicate'"),
        ("y = reshape(x)", 5, "must be stated"),
        ("y = add(x)", 1, "takes 2 operands"),
        ("y = f33[2] negate(x)", 5, "unknown element type"),
        ("y = f32[<=2] negate(x)", 5, "dynamic shapes are not supported"),
        ("y = f32[2] set-dimension-size(x, x)", 12, "dynamic shapes are not supported"),
        ("y = f32[-2] negate(x)", 5, "negative"),
        ("y = f32[2]{1} negate(x)", 5, "layout"),
        ("y = f32[2] negate(z)", 19, "%z is not defined"),
        ("y = f32[2] negate(s32[2] x)", 26, r"%x is f32\[2\], not s32\[2\]"),
        ("y = f32[2] negate(x#0)", 19, "no element 0"),
        ("x = f32[2] negate(x)", 1, "a second %x"),
        ("y = f32[2] reverse(x), dimensions=0", 35, "bad dimensions"),
        ("y = f32[2] call(x), to_apply=main", 30, "%main is not defined"),
        ("y = f32[2] constant({1})", 21, "found 1 numbers"),
        ("y = f32[2] constant({1, 2, 3})", 21, "more numbers"),
        ("y = f32[2] constant({...})", 21, "xla_dump_large_constants"),
        ("y = s8[] constant(128)", 19, "out of range"),
        ("y = pred[] constant(maybe)", 21, "not true or false"),
        ("y = " + "(" * 99, 70, "nested more than 64"),
        ("y = f32[" + "1," * 40 + "1] negate(x)", 5, "at most 32 dimensions"),
    ],
)
def test_an_error_points_at_its_cause(line, column, message):
    with pytest.raises(Error, match=rf"^m\.hlo:3:{column}: .*{message}"):
        parse(f"main {{\nx = f32[2] parameter(0)\n{line}\n}}", "m.hlo")


@pytest.mark.parametrize("piece", ["/* ", '"', "{", "(", "a", "1,", " ", "\\", "f32[", ", a=b"])
@pytest.mark.parametrize(
    "head", ["", "m { x = f32[] constant(", "m {\n x = f32[] abs(), metadata={"]
)
def test_a_long_run_of_one_thing_is_refused_without_backtracking(head, piece):
    started = time.process_time()
    with pytest.raises(Error):
        parse(head + piece * 50_000)
    assert time.process_time() - started < 5  # Quadratic time would be minutes.


def test_a_constant_longer_than_the_pieces_that_it_is_read_in():
    values = np.arange(300_000) * 7
    text = "{" + ", ".join(map(str, values.tolist())) + "}"
    np.testing.assert_array_equal(literal("s64[300000]", text), values)
