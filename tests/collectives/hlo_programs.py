"""Modules for four devices, in the forms that JAX does not emit."""

import math
import random


def reducer(name, dtype, body):
    return f"{name} {{\n a = {dtype}[] parameter(0)\n b = {dtype}[] parameter(1)\n {body}\n}}\n"


REDUCERS = (
    reducer("add", "f32", "ROOT c = f32[] add(a, b)")
    + reducer("addc", "c64", "ROOT c = c64[] add(a, b)")
    + reducer("mulc", "c64", "ROOT c = c64[] multiply(a, b)")
    + reducer("either", "pred", "ROOT c = pred[] or(a, b)")
    + reducer("most", "bf16", "ROOT c = bf16[] maximum(a, b)")
    + reducer("largest", "s32", "ROOT c = s32[] maximum(a, b)")
    + reducer("odd", "s8", "c = s8[] multiply(a, b)\n d = s8[] add(a, b)\n ROOT e = s8[] add(c, d)")
)


SHORTHANDS = {
    "PIPELINE": 'frontend_attributes={_xla_send_recv_source_target_pairs="{{0,1},{1,2}}"}',
    "RING": "frontend_attributes={_xla_send_recv_source_target_pairs={{0,1},{1,2},{2,3},{3,0}}}",
    "STATE": "(s32[], DATA)",
    "DATA": "(c64[300], (u8[3], f32[0]))",
}


def module(header, body, others=""):
    text = f"HloModule m, {header}\n{REDUCERS}{others}\nENTRY e {{{body}\n}}"
    for short, long in SHORTHANDS.items():
        text = text.replace(short, long)
    return text


PROGRAMS = {
    "any reducer and type": module(
        "replica_count=4",
        """
        p = pred[5] parameter(0)
        h = bf16[3,40] parameter(1)
        s = s8[8,3] parameter(2)
        c = c64[4,30] parameter(3)
        big = f32[10003] parameter(4)
        none = f32[0,3] parameter(5)
        r0 = pred[5] all-reduce(p), replica_groups={{0,2},{1,3}}, to_apply=either
        r1 = bf16[3,40] all-reduce(h), replica_groups={}, to_apply=most
        r2 = s8[2,3] reduce-scatter(s), replica_groups={{3,1,0,2}}, dimensions={0}, to_apply=odd
        r3 = c64[4,30] all-reduce(c), replica_groups=[1,4]<=[4], to_apply=mulc
        r4 = c64[4,15] reduce-scatter(c), replica_groups=[2,2]<=[4], dimensions={1}, to_apply=addc
        r5 = (f32[10003], f32[0,3]) all-reduce(big, none), to_apply=add
        r6 = f32[10003] all-reduce(big), replica_groups={{2},{3,0,1}}, to_apply=add
        ROOT t = (pred[5], bf16[3,40], s8[2,3], c64[4,30], c64[4,15], (f32[10003], f32[0,3]),
            f32[10003]) tuple(r0, r1, r2, r3, r4, r5, r6)""",
    ),
    "moves": module(
        "replica_count=4",
        """
        x = s16[4,6,8] parameter(0)
        y = u8[3] parameter(1)
        z = u8[3] parameter(2)
        r0 = (s16[8,6,8], u8[6]) all-gather(x, y), replica_groups=[2,2]<=[2,2]T(1,0), dimensions={0}
        r1 = s16[4,24,8] all-gather(x), replica_groups={{2,0,3,1}}, dimensions={1}
        r2 = s16[4,6,8] all-to-all(x), replica_groups={{1,3,2,0}}, dimensions={2}
        r3 = (u8[3], u8[3]) all-to-all(y, z), replica_groups=mesh['a'=2,'b'=2] {'a'}
        r4 = s16[4,6,8] collective-permute(x), source_target_pairs={{0,2},{2,3},{1,1}}
        r5 = s16[4,6,8] collective-broadcast(x), replica_groups={{2,0,1}}
        ROOT t = ((s16[8,6,8], u8[6]), s16[4,24,8], s16[4,6,8], (u8[3], u8[3]), s16[4,6,8],
            s16[4,6,8]) tuple(r0, r1, r2, r3, r4, r5)""",
    ),
    "replicas and partitions": module(
        "replica_count=2, num_partitions=2",
        """
        x = f32[2] parameter(0)
        r0 = u32[] replica-id()
        r1 = u32[] partition-id()
        r2 = f32[4] all-gather(x), replica_groups={{1,0}}, dimensions={0}
        r3 = f32[8] all-gather(x), replica_groups={{1,0}}, dimensions={0}, channel_id=1
        r4 = f32[2] all-reduce(x), replica_groups={{0,3},{1,2}}, channel_id=1,
            use_global_device_ids=true, to_apply=add
        r5 = f32[2] all-to-all(x), replica_groups={{0,1}}, dimensions={0}, channel_id=1
        r6 = f32[2] collective-permute(x), source_target_pairs={{0,1}}, channel_id=1
        ROOT t = (u32[], u32[], f32[4], f32[8], f32[2], f32[2], f32[2])
            tuple(r0, r1, r2, r3, r4, r5, r6)""",
    ),
    "start and done": module(
        "replica_count=4",
        """
        x = f32[200] parameter(0)
        s0 = f32[200] all-reduce-start(x), to_apply=add
        s1 = (f32[200], f32[800]) all-gather-start(x), dimensions={0}
        s2 = (f32[200], f32[200], u32[], u32[]) collective-permute-start(x),
            source_target_pairs={{0,1},{1,2},{2,3},{3,0}}
        s3 = ((f32[200]), f32[50]) reduce-scatter-start(x), dimensions={0}, to_apply=add
        s4 = ((f32[200]), f32[200], s32[]) async-start(x), calls=exchange
        u4 = ((f32[200]), f32[200], s32[]) async-update(s4)
        r4 = f32[200] async-done(u4)
        r3 = f32[50] reduce-scatter-done(s3)
        r2 = f32[200] collective-permute-done(s2)
        r1 = f32[800] all-gather-done(s1)
        r0 = f32[200] all-reduce-done(s0)
        ROOT t = (f32[200], f32[800], f32[200], f32[50], f32[200]) tuple(r0, r1, r2, r3, r4)""",
        "exchange {\n x = f32[200] parameter(0)\n y = f32[200] all-to-all(x), dimensions={0}\n}",
    ),
    "ragged rows": module(
        "replica_count=4",
        """
        x = s16[7,3] parameter(0)
        old = s16[9,3] parameter(1)
        id = u32[] replica-id()
        zero = u32[] constant(0)
        all = s32[4,16] constant({
            {0,1,3,6, 1,2,3,1, 0,7,1,0, 1,2,0,2}, {4,0,0,2, 2,0,1,4, 1,0,5,2, 3,1,2,3},
            {6,5,0,0, 1,1,0,2, 3,2,0,4, 3,1,1,1}, {0,2,5,5, 2,3,0,0, 6,6,0,0, 0,0,1,4}})
        mine = s32[1,16] dynamic-slice(all, id, zero), dynamic_slice_sizes={1,16}
        lists = s32[16] reshape(mine)
        starts = s32[4] slice(lists), slice={[0:4]}
        sent = s32[4] slice(lists), slice={[4:8]}
        targets = s32[4] slice(lists), slice={[8:12]}
        got = s32[4] all-to-all(sent), dimensions={0}, replica_groups={{0,2},{3,1}}
        ROOT y = s16[9,3] ragged-all-to-all(x, old, starts, sent, targets, got),
            replica_groups={{0,2},{3,1}}""",
    ),
    "tuples passed round in a loop": module(
        "replica_count=4",
        """
        first = STATE parameter(0)
        ROOT last = STATE while(first), condition=test, body=step""",
        """
        test {
          s = STATE parameter(0)
          i = s32[] get-tuple-element(s), index=0
          most = s32[] all-reduce(i), to_apply=largest
          limit = s32[] constant(44)
          ROOT more = pred[] compare(most, limit), direction=LT
        }
        step {
          s = STATE parameter(0)
          i = s32[] get-tuple-element(s), index=0
          data = DATA get-tuple-element(s), index=1
          t = token[] after-all()
          in = (DATA, u32[], token[]) recv(t), RING
          out = (DATA, u32[], token[]) send(data, t), RING
          sent = token[] send-done(out)
          got = (DATA, token[]) recv-done(in)
          theirs = DATA get-tuple-element(got), index=0
          step = s32[] constant(3)
          j = s32[] add(i, step)
          ROOT next = STATE tuple(j, theirs)
        }""",
    ),
    "a pipeline and a ring": module(
        "num_partitions=4",
        """
        x = f32[3] parameter(0)
        big = f32[50000] parameter(1)
        t = token[] after-all()
        in = (f32[3], u32[], token[]) recv(t), channel_id=1, PIPELINE
        got = (f32[3], token[]) recv-done(in), channel_id=1
        before = f32[3] get-tuple-element(got), index=0
        total = f32[3] add(before, x)
        out = (f32[3], u32[], token[]) send(total, t), channel_id=1, PIPELINE
        sent = token[] send-done(out), channel_id=1
        twice = f32[50000] add(big, big)
        in2 = (f32[50000], u32[], token[]) recv(t), channel_id=2, RING
        out2 = (f32[50000], u32[], token[]) send(twice, t), channel_id=2, RING
        later = f32[50000] multiply(twice, twice)
        sent2 = token[] send-done(out2), channel_id=2
        got2 = (f32[50000], token[]) recv-done(in2), channel_id=2
        theirs = f32[50000] get-tuple-element(got2), index=0
        ROOT r = (f32[3], f32[50000], f32[50000]) tuple(total, theirs, later)""",
    ),
}

PROGRAMS["a windowed product"] = module(
    "replica_count=4, collective_matmul=on",
    """
    x = f32[8,16] parameter(0)
    w = f32[16,12] parameter(1)
    g = f32[32,16] all-gather(x), dimensions={0}
    ROOT y = f32[32,12] dot(g, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}""",
)


_STEPS = [
    "all-reduce({a}), to_apply=add, replica_groups={{{{0,2}},{{1,3}}}}",
    "all-to-all({a}), dimensions={{0}}",
    "collective-permute({a}), source_target_pairs={{{{0,1}},{{1,2}},{{2,0}}}}",
    "collective-broadcast({a}), replica_groups={{{{3,2}},{{0,1}}}}",
    "add({a}, {b})",
    "subtract({a}, {b})",
    "reverse({a}), dimensions={{0}}",
    "dynamic-update-slice({a}, patch, i)",
]


def random_loop(seed):
    """Collectives among updates and swaps of a loop's state: what overlapping must not disturb."""
    rng = random.Random(seed)
    array, names = f"f32[{rng.choice([8, 200, 20000])}]", ["s0", "s1", "s2"]
    state = f"(s32[], {array}, {array}, {array})"
    lines = [f"s{n} = {array} get-tuple-element(p), index={n + 1}" for n in range(3)]
    lines += ["i = s32[] get-tuple-element(p), index=0", "patch = f32[2] slice(s0), slice={[1:3]}"]
    for n in range(rng.randint(3, 10)):
        step = rng.choice(_STEPS).format(a=rng.choice(names), b=rng.choice(names))
        lines.append(f"v{n} = {array} {step}")
        names.append(f"v{n}")
    lines += ["one = s32[] constant(1)", "j = s32[] add(i, one)"]
    lines.append(f"ROOT next = {state} tuple(j, {', '.join(rng.sample(names, 3))})")
    start, body = f"{{\np = {state} parameter(0)\n", "\n".join(lines)
    functions = f"""step {start}{body}\n}}
    test {start} i = s32[] get-tuple-element(p), index=0
      trips = s32[] constant(5)
      ROOT more = pred[] compare(i, trips), direction=LT
    }}"""
    entry = "".join(f"\nx{n} = {array} parameter({n})" for n in range(3))
    entry += f"""
    zero = s32[] constant(0)
    first = {state} tuple(zero, x0, x1, x2)
    ROOT last = {state} while(first), condition=test, body=step"""
    return module("replica_count=4", entry, functions)


PROGRAMS |= {f"random loop {seed}": random_loop(seed) for seed in range(3)}


def random_product(seed):
    """A dot with its axes in any order, and any collective along any axis next to it."""
    rng = random.Random(seed)
    ranks, size = rng.choice([(2, 2), (3, 3), (4, 4), (4, 2), (6, 3)])
    order = rng.sample(range(ranks), ranks)
    groups = str([order[n : n + size] for n in range(0, ranks, size)])
    groups = "replica_groups=" + groups.translate(str.maketrans("[]", "{}"))
    sizes = {letter: size * rng.randint(1, 4) for letter in "bijk"}
    left, right = rng.sample("bik", 3), rng.sample("bkj", 3)
    numbers = ", ".join(
        f"{side}_{role}_dims={{{letters.index(letter)}}}"
        for side, letters in (("lhs", left), ("rhs", right))
        for role, letter in (("batch", "b"), ("contracting", "k"))
    )
    dims = {"x": left, "w": right, "p": "bij"}
    dims = {name: [sizes[letter] for letter in letters] for name, letters in dims.items()}
    beside = rng.choice("xwp")
    plain, far, lines = dims[beside], *_rearranged(rng, dims[beside])
    opcode = rng.choice(["all-to-all", "reduce-scatter" if beside == "p" else "all-gather"])
    axis = rng.choice([n for n, length in enumerate(far) if length % size == 0])
    own = [n // size if a == axis and opcode != "all-to-all" else n for a, n in enumerate(far)]
    attributes = f"dimensions={{{axis}}}, {groups}" + ", to_apply=add" * ("reduce" in opcode)
    given = {"x": dims["x"], "w": dims["w"]} | ({} if beside == "p" else {beside: own})
    text = [f"{name} = s32{given[name]} parameter({n})" for n, name in enumerate("xw")]
    if beside == "p":
        text += [f"near = s32{plain} dot(x, w), {numbers}", *lines["outwards"]]
        text.append(f"y = s32{own} {opcode}(far), {attributes}")
    else:
        text += [f"far = s32{far} {opcode}({beside}), {attributes}", *lines["inwards"]]
        operands = "near, w" if beside == "x" else "x, near"
        text.append(f"y = s32{dims['p']} dot({operands}), {numbers}")
    return module(f"replica_count={ranks}", "\n".join(["", *text])).replace("f32", "s32"), ranks


def _rearranged(rng, near):
    """Other dimensions for an array, and the lines that lead from `near` to `far`, and back."""
    axis = rng.randrange(len(near))
    factor = math.gcd(near[axis], rng.choice([1, 2]))
    split = [*near[:axis], factor, near[axis] // factor, *near[axis + 1 :]]
    order = rng.sample(range(len(split)), len(split))
    far, back = [split[n] for n in order], [order.index(n) for n in range(len(order))]
    turn, turn_back = ("dimensions={" + str(axes)[1:-1] + "}" for axes in (order, back))
    outwards = [f"mid = s32{split} reshape(near)", f"far = s32{far} transpose(mid), {turn}"]
    inwards = [f"mid = s32{split} transpose(far), {turn_back}", f"near = s32{near} reshape(mid)"]
    return far, {"outwards": outwards, "inwards": inwards}
