"""A module for each kind of command, with the same kernels before it, after it and beside it."""

import re
from dataclasses import dataclass

from insitu.cuda import commands as c

ADD_PTX = """
.version 8.0
.target sm_80
.address_size 64
.visible .entry add(.param .u64 a, .param .u64 b, .param .u64 c) {
  .reg .b32 %r;
  .reg .f32 %f<3>;
  .reg .b64 %d<5>;
  ld.param.u64 %d0, [a];
  ld.param.u64 %d1, [b];
  ld.param.u64 %d2, [c];
  mov.u32 %r, %tid.x;
  mul.wide.u32 %d3, %r, 4;
  add.s64 %d0, %d0, %d3;
  add.s64 %d1, %d1, %d3;
  add.s64 %d2, %d2, %d3;
  ld.global.f32 %f0, [%d0];
  ld.global.f32 %f1, [%d1];
  add.f32 %f2, %f0, %f1;
  st.global.f32 [%d2], %f2;
  ret;
}
"""
A = "f32[16,16]"
RANK = 2  # that the tests pretend to be
HANDLER = 'custom_call_target="doubled"'
PRODUCT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"


def adding(operand, name, config='name = "NAME", kernel_data = "PTX", block_x = 256 : i32'):
    """A user's kernel that adds the operand to itself."""
    ptx = ADD_PTX.replace("\n", "\\0A").replace("entry add", f"entry {name}")
    config = config.replace("NAME", name).replace("PTX", ptx)
    return (
        f'{A} custom-call({operand}, {operand}), custom_call_target="__gpu$xla.gpu.ptx",'
        f" api_version=API_VERSION_TYPED_FFI, backend_config={{{config}}}\n"
    )


def module(body, *computations, header=""):
    """The body makes `y` from `a` and `n`. Users' kernels fuse with nothing, so they stay nodes."""
    return f"""
    HloModule m{header}
    {" ".join(computations)}
    ENTRY main {{
      x = {A} parameter(0)
      n = s32[] parameter(1)
      other = f32[300] parameter(2)
      a = {adding("x", "first")}
      {body}
      later = {adding("y", "later")}
      apart = f32[300] negate(other)
      ROOT all = ({A}, {A}, f32[300]) tuple(y, later, apart)
    }}"""


def for_interpreter(hlo):
    """Every custom call here doubles its operand."""
    hlo = hlo.replace("replica-id()", f"constant({RANK})").replace(", replica_count=4", "")
    return re.sub(rf"custom-call\((\w+)(\), {HANDLER}|, .*)", r"add(\1, \1)", hlo)


def fill(value):
    return module(f"k = f32[] constant({value})  y = {A} broadcast(k), dimensions={{}}")


def loop(first, step="r = A reverse(v), dimensions={0}  w = A add(v, r)", last=41):
    """`step` makes `w` from the state `v`, the count `i` and the constant `fixed`."""
    state = f"(s32[], {A}, {A})"
    take = f"s = {state} parameter(0)  i = s32[] get-tuple-element(s), index=0"
    return module(
        f"first = s32[] {first}  start = {state} tuple(first, a, x)"
        f"  end = {state} while(start), condition=test, body=step"
        f"  y = {A} get-tuple-element(end), index=1",
        f"test {{ {take}  k = s32[] constant({last})"
        "  ROOT p = pred[] compare(i, k), direction=LT }",
        f"step {{ {take}  v = {A} get-tuple-element(s), index=1"
        f"  fixed = {A} get-tuple-element(s), index=2  one = s32[] constant(1)"
        f"  {step.replace(' A ', f' {A} ')}"
        f"  j = s32[] add(i, one)  ROOT t = {state} tuple(j, w, fixed) }}",
    )


def branch(changed):
    return module(
        f"odd = s32[] abs(n)  one = s32[] constant(1)  which = s32[] and(odd, one)"
        f"  y = {A} conditional(which, a, a), branch_computations={{same, changed}}",
        f"same {{ ROOT a = {A} parameter(0) }}",
        f"changed {{ a = {A} parameter(0)  {changed} }}",
    )


def on_slices(work):
    """Rows from `i` on, which `work` makes into `made`. The last starts need clamping."""
    return loop(
        "constant(0)",
        "zero = s32[] constant(0)"
        "  rows = f32[8,16] dynamic-slice(fixed, i, zero), dynamic_slice_sizes={8,16}"
        f"  {work}  w = A dynamic-update-slice(v, made, i, zero)",
        last=11,
    )


@dataclass(frozen=True)
class Kind:
    command: type
    node: str  # the kind of node that it makes
    hlo: str
    name: str = ""  # how the command's name starts
    patch: str = ""  # the kind of node that follows `y`, if that is another
    reads: bool = True  # whether it waits for `a`


_ROW = "r = f32[1,16] slice(x), slice={[0:1], [0:16]}"
_BIAS = f"{_ROW}  b = f32[16] reshape(r)  bias = {A} broadcast(b), dimensions={{1}}"
_UPDATE = (
    "z = s32[] constant(0)  k = f32[] constant(7)  u = f32[8,16] broadcast(k), dimensions={}"
    f"  ROOT y = {A} dynamic-update-slice(a, u, z, z)"
)
_CONVOLUTION = (
    "image = f32[4,4,4,4] reshape(a)  filter = f32[4,4,4,4] reshape(x)"
    "  made = f32[4,4,4,4] convolution(image, filter), window={size=4x4 pad=3_3x3_3 stride=2x2},"
    f" dim_labels=bf01_oi01->bf01  y = {A} reshape(made)"
)
_FFT = (
    "row = f32[256] reshape(a)  spectrum = c64[129] fft(row), fft_type=RFFT, fft_length={256}"
    f"  back = f32[256] fft(spectrum), fft_type=IRFFT, fft_length={{256}}  y = {A} reshape(back)"
)
_RANK = (
    f"id = u32[] replica-id()  k = f32[] convert(id)  ks = {A} broadcast(k), dimensions={{}}"
    f"  y = {A} add(x, ks)"
)

KINDS = {
    "empty": Kind(c.Switch, "empty", branch(_UPDATE), patch="kernel"),
    "computation id": Kind(
        c.ComputationId,
        "memset",
        module(_RANK, header=", replica_count=4"),
        patch="kernel",
        reads=False,
    ),
    "launch": Kind(c.Launch, "kernel", module(f"y = {A} reverse(a), dimensions={{0}}"), "loop y"),
    "custom kernel": Kind(c.Launch, "kernel", module(f"y = {adding('a', 'own')}"), "kernel y"),
    "copy": Kind(
        c.Memcpy, "memcpy", module(_UPDATE.replace("ROOT", "").replace("(a,", "(x,")), reads=False
    ),
    "memzero": Kind(c.Memset, "memset", fill(0), reads=False),
    "memset32": Kind(c.Memset, "memset", fill(1.1), reads=False),
    "case": Kind(c.Switch, "conditional", branch(f"ROOT y = {A} negate(a)"), patch="kernel"),
    "while": Kind(c.While, "conditional", loop("abs(n)"), patch="kernel"),
    "unrolled while": Kind(c.Repeat, "kernel", loop("constant(30)")),
    "cuBLAS": Kind(c.Traced, "graph", module(f"y = {A} dot(a, x), {PRODUCT}"), "cublas.gemm"),
    "cuBLASLt": Kind(
        c.Traced,
        "graph",
        module(f"{_BIAS}  p = {A} dot(a, x), {PRODUCT}  y = {A} add(p, bias)"),
        "cublasLt",
    ),
    "cuDNN": Kind(c.Traced, "graph", module(_CONVOLUTION), "cudnn"),
    "cuFFT": Kind(c.Traced, "graph", module(_FFT), "cufft", patch="kernel"),
    "custom call": Kind(
        c.Traced,
        "graph",
        module(f"y = {A} custom-call(a), {HANDLER}"),
        "doubled",
    ),
    "dynamic-slice fusion": Kind(
        c.Sliced, "graph", on_slices(f"made = f32[8,16] dot(rows, fixed), {PRODUCT}"), "cublas"
    ),
    "dynamic-slice copy": Kind(
        c.Sliced, "memcpy", on_slices("made = f32[8,16] reshape(rows)"), "loop"
    ),
}
