"""The features of x86-64 that an export may use, and the code that asks a CPU for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container

from insitu.codegen.function import Function
from insitu.codegen.target import Target
from insitu.codegen.unit import Unit
from insitu.codegen.values import Value
from insitu.cpu.platforms import find_platform
from insitu.cpu.support.system import Shared
from insitu.hlo.shape import PRED, U32, U64

# For a function that must run on any x86-64, whatever the rest of the unit is for.
BASELINE = '"target-cpu"="x86-64" "target-features"=""'

# A leaf of CPUID, and the offset of one of its registers among eax, ebx, ecx and edx.
_HIGHEST_LEAF, _BASIC, _EXTENDED = (0, 0), (1, 8), (0x80000001, 8)
_LATER_B, _LATER_C = (7, 4), (7, 8)
_BITS = {
    _BASIC: {"sse3": 0, "ssse3": 9, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23}
    | {"avx": 28, "f16c": 29, "fma": 12},
    _EXTENDED: {"lzcnt": 5},
    _LATER_B: {"bmi": 3, "bmi2": 8, "avx2": 5, "avx512f": 16, "avx512dq": 17, "avx512cd": 28}
    | {"avx512bw": 30, "avx512vl": 31},
    _LATER_C: {"avx512vbmi": 1, "avx512vbmi2": 6, "avx512vnni": 11, "avx512bitalg": 12}
    | {"avx512vpopcntdq": 14},
}
FEATURES = [feature for bits in _BITS.values() for feature in bits]
_HAS_XGETBV = 1 << 27  # in _BASIC
_SAVES_YMM, _SAVES_ZMM = 0x06, 0xE6  # in XCR0, which the system sets

# Taking sse3 from a CPU takes every vector extension that builds on it. These are the others that
# LLVM would use unasked.
_UNCHECKED = ["gfni", "tbm", "egpr", "push2pop2", "ppx", "ndd", "ccmp", "nf", "cf", "zu"]

# LLVM has no intrinsic for CPUID, and llvmlite assembles only for the machine that it runs on.
_CPUID_CODE = (
    "53"  # push rbx
    "89 f8"  # mov eax, edi
    "31 c9"  # xor ecx, ecx
    "0f a2"  # cpuid
    "89 06"  # mov [rsi], eax
    "89 5e 04"  # mov [rsi + 4], ebx
    "89 4e 08"  # mov [rsi + 8], ecx
    "89 56 0c"  # mov [rsi + 12], edx
    "5b"  # pop rbx
    "c3"  # ret
)
_CPUID = "x86_64_sysvcc void @cpuid"
_IS_FIT = Shared("cpu_is_fit", 8)


def feature_string(available: Container[str]) -> str:
    """For LLVM, which is then left with nothing that the check does not ask about."""
    off = [f"-{feature}" for feature in (*FEATURES, *_UNCHECKED)]
    return ",".join([*off, "+64bit", *(f"+{x}" for x in FEATURES if x in available)])


def features_of(target: Target) -> list[str]:
    return [feature for feature in FEATURES if target.has(feature)]


def is_cpu_fit(f: Function) -> Value:
    """A yes is remembered, because a virtual machine takes microseconds over each CPUID."""
    if not features_of(f.target):
        return f.constant(PRED, True)
    _IS_FIT.define(f.unit)
    _define_cpuid(f.unit)
    f.when(_IS_FIT.read(f, 0).equals(0), lambda: _ask(f), rare=True)
    return _IS_FIT.read(f, 0).differs(0)


def _define_cpuid(unit: Unit) -> None:
    code = bytes.fromhex(_CPUID_CODE)
    prologue = f"[{len(code)} x i8] [{', '.join(f'i8 {byte}' for byte in code)}]"
    head = f"define {_CPUID}(i32 %leaf, ptr %registers) naked nounwind prologue {prologue}"
    unit.definitions.append(head + " {\nunreachable\n}")


def _ask(f: Function) -> None:
    target, registers = f.target, f.allocate(16)

    def cpuid(leaf: int, offset: int) -> Value:
        f.do(f"call {_CPUID}({f.constant(U32, leaf)}, {registers})")
        return f.load(registers.offset(offset), U32)

    masks: dict[tuple[int, int], int] = defaultdict(int)
    for place, bits in _BITS.items():
        masks[place] |= sum(1 << bit for feature, bit in bits.items() if target.has(feature))
    masks[_BASIC] |= _HAS_XGETBV * target.has("avx")
    # A leaf that a CPU does not have gives another's bits.
    has_all = cpuid(*_HIGHEST_LEAF) >= (_LATER_B[0] if masks[_LATER_B] else _BASIC[0])
    for place, mask in masks.items():
        if mask:
            has_all &= (cpuid(*place) & mask).equals(mask)

    def ask_system() -> list[Value]:
        platform = find_platform(target)
        needs_zmm = target.has("avx512f") and not (platform and platform.enables_avx512_on_use)
        wanted = _SAVES_ZMM if needs_zmm else _SAVES_YMM
        return [(f.call_for(U64, "llvm.x86.xgetbv", f.constant(U32, 0)) & wanted).equals(wanted)]

    if target.has("avx"):
        (has_all,) = f.switch(has_all, [ask_system, lambda: [f.constant(PRED, False)]])
    f.when(has_all, lambda: _IS_FIT.write(f, 0, 1))
