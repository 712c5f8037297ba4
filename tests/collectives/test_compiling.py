"""What can be checked in one process: groups, rewrites, schedules and refusals."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from hlo_programs import PROGRAMS, module, random_product
from support import assert_same, plan_of, random_arguments

import insitu
from insitu.cpu.collectives import NETWORK
from insitu.hlo import format_module, parse, verify
from insitu.hlo.collectives import TO_GLOBAL, TO_LOCAL
from insitu.hlo.groups import parse_groups
from insitu.passes.collectives import normalise_collectives, reduce_locally, window_products
from insitu.passes.flatten import flatten
from insitu.reference import interpret_on_ranks
from insitu.runtime import thunks as t


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("{}", ()),
        ("{{0,3}, {2,1}}", ((0, 3), (2, 1))),
        ("[2,2]<=[2,2]T(1,0)", ((0, 2), (1, 3))),
        ("mesh['x'=2,'y'=3] {'x'}", ((0, 3), (1, 4), (2, 5))),
        ("mesh['x'=2,'y'=2] {'y','x'}", ((0, 2, 1, 3),)),
        ("mesh['a b'=4] {'a b':(1)2}", ((0, 2), (1, 3))),
        ("mesh['x'=2,'y'=2], device_ids=([2,2]T(1,0)) {'y'}", ((0, 2), (1, 3))),
    ],
)
def test_spellings_of_groups(text, groups):
    assert parse_groups(text) == groups


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("f32[4] all-reduce(x), replica_groups={{0,1},{1,2}}, to_apply=add", "twice"),
        ("f32[4] all-reduce(x), replica_groups={{0,1}}, to_apply=add", "all 4 devices"),
        ("f32[4] all-reduce(x), replica_groups={{0,1,2,7}}, to_apply=add", "names device 7"),
        ("f32[4] all-reduce(x), replica_groups=[3,2]<=[4], to_apply=add", "bad replica_groups"),
        ("f32[4] all-reduce(x), replica_groups=mesh['x'=4] {'y'}, to_apply=add", "no axis 'y'"),
        ("f32[4] all-reduce(x), to_apply=either", "must combine two f32"),
        ("f32[12] all-gather(x), dimensions={0}", "do not fit a group of 4"),
        ("f32[16] all-gather(x), dimensions={1}", "one valid dimension"),
        ("f32[4] all-to-all(x), replica_groups={{0},{1,2,3}}, dimensions={0}", "of one size"),
        ("f32[4] collective-permute(x), source_target_pairs={{0,1},{2,1}}", "twice"),
        ("f32[4] all-gather-start(x), dimensions={0}", "operands and results"),
        ("f32[4] ragged-all-to-all(x, x, x, x, x, x)", "lists of integers"),
        ("token[] send-done(x)", "must be a send"),
        ("f32[4] await-recv(x, x), tag=0", "own use"),
    ],
)
def test_bad_collectives_are_refused(line, message):
    with pytest.raises(insitu.Error, match=message):
        insitu.compile(module("replica_count=4", f"\nx = f32[4] parameter(0)\nROOT y = {line}"))


def test_a_transfer_must_say_who_takes_part():
    hlo = re.sub(", frontend_attributes=.*", "", PROGRAMS["a pipeline and a ring"])
    with pytest.raises(insitu.Error, match="needs _xla_send_recv_source_target_pairs"):
        insitu.compile(hlo)


def test_ragged_rows_land_where_their_senders_say():
    x = [np.arange(21, dtype=np.int16).reshape(7, 3) // 3 + 10 * rank for rank in range(4)]
    old = np.full((9, 3), -1, np.int16)
    (first,), *_ = interpret_on_ranks(parse(PROGRAMS["ragged rows"]), [[y, old] for y in x])
    assert first[:, 0].tolist() == [0, -1, 25, 26, -1, -1, -1, 1, 2]


@pytest.mark.parametrize("name", PROGRAMS)
def test_printing_and_parsing_keeps_a_module(name):
    text = format_module(parse(PROGRAMS[name]))
    assert format_module(parse(text)) == text


def rewritten(hlo, ranks, *passes, mode="on"):
    """The opcodes after the passes, which must leave every rank's results as they were."""
    changed = parse(hlo)
    changed.attrs["collective_matmul"] = mode
    normalise_collectives(changed)
    flatten(changed)
    for run in passes:
        run(changed, NETWORK)
    verify(changed)
    arguments = [random_arguments(hlo, seed) for seed in range(ranks)]
    both = (interpret_on_ranks(each, arguments) for each in (changed, parse(hlo)))
    for got, want in zip(*both, strict=True):
        assert_same(got, want)
    return [inst.opcode for each in changed.computations for inst in each.instructions]


def test_a_large_group_folds_its_own_reducer_as_a_tree():
    hlo = module(
        "replica_count=19", "\nx = s8[5] parameter(0)\ny = s8[5] all-reduce(x), to_apply=odd"
    )
    assert rewritten(hlo, 19, reduce_locally).count("map") < 10


def product(x, w, *lines, ranks=4):
    body = f"\nx = f32[{x}] parameter(0)\nw = f32[{w}] parameter(1)\n" + "\n".join(lines)
    dot = r"dot(\1), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    return module(f"replica_count={ranks}", re.sub(r"matmul\((.*?)\)", dot, body))


GATHER_ROWS = ("g = f32[12,8] all-gather(x), dimensions={0}", "y = f32[12,5] matmul(g, w)")
PRODUCTS = {
    "gather rows": product("3,8", "8,5", *GATHER_ROWS),
    "gather the contracted axis": product(
        "3,8", "2,5", "g = f32[8,5] all-gather(w), dimensions={0}", "y = f32[3,5] matmul(x, g)"
    ),
    "gather a minor factor": product(
        "2,3,8",
        "8,5",
        "g = f32[2,12,8] all-gather(x), dimensions={1}, replica_groups={{2,0,3,1}}",
        "r = f32[24,8] reshape(g)",
        "y = f32[24,5] matmul(r, w)",
    ),
    "scatter columns": product(
        "3,8",
        "8,12",
        "p = f32[3,12] matmul(x, w)",
        "y = f32[3,3] reduce-scatter(p), dimensions={1}, to_apply=add, replica_groups={{1,3,0,2}}",
    ),
    "exchange rows": product(
        "4,8", "8,5", "e = f32[4,8] all-to-all(x), dimensions={0}", "y = f32[4,5] matmul(e, w)"
    ),
    "exchange the contracted axis": product(
        "1,32", "32,5", "e = f32[1,32] all-to-all(x), dimensions={1}", "y = f32[1,5] matmul(e, w)"
    ),
    "exchange the result": product(
        "8,3", "3,12", "p = f32[8,12] matmul(x, w)", "y = f32[8,12] all-to-all(p), dimensions={0}"
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_windowed(name):
    assert "loop" in rewritten(PRODUCTS[name], 4, window_products)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_product_is_windowed(seed):
    assert rewritten(*random_product(seed), window_products).count("dot") > 1


@pytest.mark.parametrize(
    ("hlo", "mode"),
    [
        (PRODUCTS["gather rows"], "off"),
        (PRODUCTS["gather rows"], "auto"),  # too small to pay
        (product("3,8", "8,5", *GATHER_ROWS, "t = (f32[12,8], f32[12,5]) tuple(g, y)"), "on"),
        (PRODUCTS["scatter columns"].replace("f32[] add(a, b)", "f32[] maximum(a, b)"), "on"),
    ],
    ids=["off", "small", "another user", "not a sum"],
)
def test_a_product_is_left_whole(hlo, mode):
    assert rewritten(hlo, 4, window_products, mode=mode).count("dot") == 1


LARGE = product(
    "2048,1024",
    "1024,256",
    "g = f32[8192,1024] all-gather(x), dimensions={0}",
    "y = f32[8192,256] matmul(g, w)",
)


def test_windows_save_scratch_memory_and_the_cost_model_chooses_them():
    plain, windowed = (insitu.compile(LARGE, collective_matmul=m).report for m in ("off", "auto"))
    assert windowed.temp_bytes <= 0.6 * plain.temp_bytes
    assert not windowed.copies


def in_flight(thunks):
    """The kinds of thunk that run between a start and its done."""
    found, pending = [], 0
    for thunk in t.walk(thunks):
        if isinstance(thunk, t.StartThunk | t.CollectiveThunk):
            pending += 1 if isinstance(thunk, t.StartThunk) else -1
        elif pending:
            found.append(type(thunk))
    return found


@pytest.mark.parametrize(
    "hlo",
    [
        LARGE,
        product(
            "1024,256",
            "256,512",
            "p = f32[1024,512] matmul(x, w)",
            "y = f32[256,512] reduce-scatter(p), dimensions={0}, to_apply=add",
        ),
    ],
    ids=["all-gather", "reduce-scatter"],
)
def test_each_transfer_of_a_ring_has_a_product_beside_it(hlo):
    thunks = plan_of(hlo.replace("replica_count", "collective_matmul=on, replica_count")).thunks
    starts = sum(isinstance(thunk, t.StartThunk) for thunk in t.walk(thunks))
    assert in_flight(thunks).count(t.DotThunk) >= starts > 0


def test_later_work_moves_in_front_of_a_done():
    hlo = product(
        "64,64",
        "64,64",
        "g = f32[256,64] all-gather(x), dimensions={0}",
        "e = f32[256,64] exponential(g)",
        "p = f32[64,64] matmul(w, w)",
        "t = (f32[256,64], f32[64,64]) tuple(e, p)",
    )
    assert t.DotThunk in in_flight(plan_of(hlo).thunks)


SHARD_MAP = """
HloModule m, frontend_attributes={xla.sdy.meshes={mesh = #sdy.mesh<["x"=2, "y"=2]>}}
ENTRY e {
  x = f32[8,6] parameter(0)
  local = f32[4,3] custom-call(x), custom_call_target="xla.sdy.GlobalToLocalShape"
  y = f32[4,3] negate(local)
  ROOT whole = f32[8,6] custom-call(y), custom_call_target="xla.sdy.LocalToGlobalShape"
}"""


def test_the_text_of_a_shard_map_takes_one_rank_s_arrays():
    executable = insitu.compile(SHARD_MAP)
    assert (executable.ranks, [shape.dims for shape in executable.argument_shapes]) == (4, [(4, 3)])
    with pytest.raises(insitu.Error, match="outside a shard_map"):
        insitu.compile(SHARD_MAP[:-1] + "z = f32[8,6] add(whole, x) }")


def crossing(direction, operands, *specs):
    """Into or out of a shard_map, as JAX prints it. A spec is the axes of rows and of columns."""
    stated = ", ".join(f'<@mesh, [{{"{rows}"}}, {{"{columns}"}}]>' for rows, columns in specs)
    notes = {
        f"xla.sdy.{direction}_shardings": f"#sdy.sharding_per_value<[{stated}]>",
        "xla.sdy.manual_axes": '#sdy<manual_axes{"x", "y"}>',
    }
    listed = ",".join(f"{key}={json.dumps(text)}" for key, text in notes.items())
    target = TO_LOCAL if direction == "in" else TO_GLOBAL
    return (
        f'custom-call({operands}), custom_call_target="{target}", frontend_attributes={{{listed}}}'
    )


def two_shard_maps(again, passed_on):
    """The first takes x under the spec "xy" and again. The second takes its result."""
    return f"""{SHARD_MAP[: SHARD_MAP.index("  local")]}
      both = (f32[4,3], f32[4,3]) {crossing("in", "x, x", "xy", again)}
      y = f32[4,3] add(both#0, both#1)
      whole = f32[8,6] {crossing("out", "y", "xy")}
      local = f32[4,3] {crossing("in", "whole", passed_on)}
      ROOT last = f32[8,6] {crossing("out", "local", "xy")}
    }}"""


def test_shard_maps_may_share_an_array_only_under_one_spec():
    assert insitu.compile(two_shard_maps("xy", "xy")).argument_shapes[0].dims == (4, 3)
    for specs, name in ((("yx", "xy"), "x"), (("xy", "yx"), "whole")):
        with pytest.raises(insitu.Error, match=f"takes %{name} under another spec"):
            insitu.compile(two_shard_maps(*specs))


def test_compiling_and_one_device_need_no_mpi():
    alone = module(
        "replica_count=1", "\nx = f32[] constant(2)\ny = f32[] all-reduce(x), to_apply=add"
    )
    script = (
        "import sys, insitu\nsys.modules['mpi4py'] = None\n"
        f"insitu.compile({PRODUCTS['gather rows']!r})\nassert insitu.compile({alone!r})()[0] == 2"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
