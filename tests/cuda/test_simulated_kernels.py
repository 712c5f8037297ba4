"""The simulator gives PTX its meaning, which --gpu confirms on hardware, and catches faults."""

from functools import cache

import llvmlite.binding as llvm
import numpy as np
import pytest
from cuda.pathfinder import find_bitcode_lib
from raw_driver import RawDriver
from simulator import DeviceFault, Driver

STORE_R0 = "add.u64 %rd7, %x, %offset; st.global.b32 [%rd7], %r0;"
REVERSE = """
  .shared .align 4 .b8 tile[256];
  mov.u64 %rd0, tile;
  add.u64 %rd1, %rd0, %offset;
  st.shared.b32 [%rd1], %t;
  {barrier}
  sub.u64 %rd2, %rd0, %offset;
  ld.shared.b32 %r0, [%rd2+252];
"""


def per_thread(driver, body, threads=1, functions=""):
    """What each thread leaves in %r0."""
    raw = RawDriver(driver)
    out = raw.put(np.zeros(threads, np.int32))
    raw.launch(raw.kernel(body + STORE_R0, functions), out, threads=threads)
    return raw.get(out, threads).tolist()


INSTRUCTIONS = {
    "shl.b32 %r0, 1, 32": 0,
    "shr.s32 %r0, -8, 40": -1,
    "shr.u32 %r0, -8, 28": 15,
    "mul.hi.s32 %r0, -3, 1073741824": -1,
    "mul.hi.u32 %r0, -1, 16": 15,
    "div.s32 %r0, -7, 2": -3,
    "rem.s32 %r0, -7, 2": -1,
    "div.s32 %r0, 7, -1": -7,
    "bfe.s32 %r0, 0xF00, 8, 4": -1,
    "bfe.u32 %r0, 0xF00, 9, 8": 7,
    "bfi.b32 %r0, 0x15, 0xFFF, 4, 4": 0xF5F,
    "prmt.b32 %r0, 0x03020180, 0x07060504, 0x1875": 0x01FF0705,
    "shf.l.wrap.b32 %r0, 0x80000000, 1, 33": 3,
    "shf.r.clamp.b32 %r0, 5, 9, 40": 9,
    "clz.b64 %r0, 1": 63,
    "add.cc.u32 %r1, -1, 1; addc.u32 %r0, 5, 0": 6,
    "sub.cc.u32 %r1, 0, 1; subc.u32 %r0, 5, 0": 4,
    "mov.b32 %r1, 0x180; cvt.s32.s8 %r0, %r1": -128,
    "cvt.rzi.s32.f32 %r0, 0f7F800000": 2**31 - 1,
    "cvt.rzi.s32.f32 %r0, 0f7FC00000": 0,
    "cvt.rzi.s32.f64 %r0, 0d7FF8000000000000": -(2**31),
    "cvt.rni.s32.f32 %r0, 0f40200000": 2,
    "cvt.rn.bf16.f32 %rs0, 0f3F818000; cvt.u32.u16 %r0, %rs0": 0x3F82,
    "mov.b32 %r1, 0x3F800000; add.rp.f32 %r0, %r1, 0f00800000": 0x3F800001,
    "mov.b32 %r1, 1; add.ftz.f32 %r0, %r1, %r1": 0,
    "min.f32 %r0, 0f7FC00000, 0f3F800000": 0x3F800000,
    "setp.ltu.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r0, 1, 2, %p0": 1,
    "mov.b32 %r0, 1; setp.lt.u32 %p0, -1, 0; @!%p0 mov.b32 %r0, 2": 2,
    "mov.b64 %rd0, 0x500000007; mov.b64 {%r1, %r0}, %rd0": 5,
}


def test_instructions_at_their_edges(driver):
    raw = RawDriver(driver)
    body = "".join(
        f"{text}; st.global.b32 [%x+{4 * n}], %r0;" for n, text in enumerate(INSTRUCTIONS)
    )
    out = raw.put(np.zeros(len(INSTRUCTIONS), np.int32))
    raw.launch(raw.kernel(body), out)
    got = raw.get(out, len(INSTRUCTIONS)).tolist()
    assert dict(zip(INSTRUCTIONS, got, strict=True)) == INSTRUCTIONS


FUNCTIONS = {"exp": np.exp, "log": np.log, "sin": np.sin, "tanh": np.tanh, "cbrt": np.cbrt}


@cache
def libdevice_ptx():
    """A kernel for each function and type, which applies it to an array in place."""
    text = "declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()"
    for name in FUNCTIONS:
        for suffix, kind in (("f", "float"), ("", "double")):
            text += f"""
            declare {kind} @__nv_{name}{suffix}({kind})
            define ptx_kernel void @apply_{name}_{kind}(ptr %x, ptr %y) {{
              %t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
              %at = getelementptr {kind}, ptr %x, i32 %t
              %old = load {kind}, ptr %at
              %new = call {kind} @__nv_{name}{suffix}({kind} %old)
              store {kind} %new, ptr %at
              ret void
            }}"""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(
        "sm_80", "+ptx83"
    )
    with open(find_bitcode_lib("device"), "rb") as file:
        module, library = llvm.parse_assembly(text), llvm.parse_bitcode(file.read())
    for part in (module, library):
        part.triple, part.data_layout = machine.triple, str(machine.target_data)
    module.link_in(library)
    for function in module.functions:
        if not function.is_declaration and not function.name.startswith("apply"):
            function.linkage = "internal"
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_libdevice_is_as_accurate_as_it_promises(driver, name, kind, dtype):
    raw = RawDriver(driver)
    x = np.array([*np.linspace(-20, 20, 101), 1e-30, 3e9, 1e22, np.inf, np.nan], dtype)
    address = raw.put(x)
    raw.launch(raw.load(libdevice_ptx(), f"apply_{name}_{kind}"), address, threads=x.size)
    with np.errstate(all="ignore"):
        want = FUNCTIONS[name](x.astype(np.float64))
    np.testing.assert_allclose(raw.get(address, x.size, dtype), want, rtol=4 * np.finfo(dtype).eps)


def test_barrier_orders_shared_memory(driver):
    assert per_thread(driver, REVERSE.format(barrier="bar.sync 0;"), 64) == [*range(63, -1, -1)]


def test_barrier_inside_a_called_function(driver):
    body = REVERSE.format(barrier="call.uni wait, ();")
    assert per_thread(driver, body, 64, ".func wait() { bar.sync 0; ret; }") == [*range(63, -1, -1)]


@pytest.mark.parametrize(
    ("instruction", "want"),
    [
        ("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;", lambda t: t ^ 5),
        ("shfl.sync.down.b32 %r0, %t, 3, 31, -1;", lambda t: t + 3 if t % 32 < 29 else t),
        ("shfl.sync.up.b32 %r0, %t, 3, 0, -1;", lambda t: t - 3 if t % 32 >= 3 else t),
        ("shfl.sync.idx.b32 %r0, %t, 2, 0x181F, -1;", lambda t: t // 8 * 8 + 2),
        (
            "setp.lt.u32 %p0, %t, 35; vote.sync.ballot.b32 %r0, %p0, -1;",
            lambda t: 7 if t > 31 else -1,
        ),
        ("setp.lt.u32 %p0, %t, 35; bar.red.popc.u32 %r0, 0, %p0;", lambda t: 35),
    ],
)
def test_threads_exchange_values(driver, instruction, want):
    assert per_thread(driver, instruction, 64) == [want(t) for t in range(64)]


def test_atomics_count_every_thread_of_every_block(driver):
    raw = RawDriver(driver)
    total = raw.put(np.zeros(1, np.int32))
    raw.launch(raw.kernel("atom.global.add.u32 %r0, [%x], 1;"), total, threads=70, blocks=6)
    assert raw.get(total, 1) == 420


def test_missing_barrier_is_a_race(simulated):
    with pytest.raises(DeviceFault, match=r"data race .* shared"):
        per_thread(simulated, REVERSE.format(barrier=""), 64)


def test_missing_barrier_spoils_the_result_too():
    got = per_thread(Driver(finds_races=False), REVERSE.format(barrier=""), 64)
    assert got != [*range(63, -1, -1)]


def test_barrier_of_a_warp_does_not_order_other_warps(simulated):
    with pytest.raises(DeviceFault, match="data race"):
        per_thread(simulated, REVERSE.format(barrier="bar.warp.sync -1;"), 64)


def test_shuffle_ends_reads_but_does_not_publish_writes(simulated):
    first = "setp.eq.u32 %p0, %t, 0; @%p0 st.global.b32 [%x], 7;"
    shuffle, read = "shfl.sync.bfly.b32 %r0, %t, 1, 31, -1;", "ld.global.b32 %r1, [%x];"
    assert per_thread(simulated, read + shuffle + first + "bar.sync 0;", 32)[:2] == [1, 0]
    with pytest.raises(DeviceFault, match=r"data race .* ld.global.* after thread 0: .* st.global"):
        per_thread(simulated, first + shuffle + read, 32)


def test_blocks_that_add_without_atomics_race(simulated):
    raw = RawDriver(simulated)
    kernel = raw.kernel("ld.global.b32 %r0, [%x]; add.s32 %r0, %r0, 1; st.global.b32 [%x], %r0;")
    raw.launch(kernel, raw.put(np.zeros(1, np.int32)), blocks=2)
    with pytest.raises(DeviceFault, match="data race"):
        raw.cuCtxSynchronize()


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("ld.global.b32 %r0, [%x+256];", "out of bounds .* offset 256 of an allocation of 256"),
        ("st.global.b32 [%x+-4], 0;", "out of bounds"),
        (".shared .b32 cell; ld.shared.b32 %r0, [cell+4];", "out of bounds"),
        (".shared .b32 cell; mov.u64 %rd0, cell; ld.b32 %r0, [%rd0];", "out of bounds"),
        ("ld.global.v2.b32 {%r0, %r1}, [%x+4];", "misaligned"),
        ("setp.lt.u32 %p0, %t, 5; @%p0 bar.sync 0; @!%p0 bar.sync 0;", "divergent barrier"),
        (
            "setp.lt.u32 %p0, %t, 5; @%p0 shfl.sync.up.b32 %r0, %t, 1, 0, -1; bar.sync 0;",
            "deadlock",
        ),
        ("trap;", "trap"),
    ],
)
def test_faults_are_caught(simulated, body, fault):
    with pytest.raises(DeviceFault, match=fault):
        per_thread(simulated, body, 64)


def test_module_with_too_many_parameters_is_refused(driver):
    ptx = ".version 8.3\n.target sm_80\n.address_size 64\n.visible .entry k({}) {{ ret; }}"
    parameters, raw = [f".param .u64 p{n}" for n in range(4096)], RawDriver(driver)
    raw.load(ptx.format(", ".join(parameters[1:])))
    with pytest.raises(RuntimeError, match="INVALID_PTX"):
        raw.load(ptx.format(", ".join(parameters)))
