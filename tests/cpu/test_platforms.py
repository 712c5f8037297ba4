"""What can be checked of other systems without running on them."""

import time
from dataclasses import replace

import llvmlite.binding as llvm
import pytest
from children import THREADED, python
from support import plan_of

import insitu
from insitu.codegen.unit import Unit
from insitu.cpu import native
from insitu.cpu.backend import CpuBackend
from insitu.cpu.platforms import platform_of
from insitu.cpu.recorder import Recording
from insitu.cpu.support import support_for


def test_the_clock_is_this_system_s():
    assert platform_of(native.host_target()).monotonic_clock == time.CLOCK_MONOTONIC


@pytest.mark.parametrize(
    ("triple", "cpu"), [("arm64-apple-darwin24.1.0", "apple-m1"), ("x86_64-apple-macos13", "core2")]
)
def test_the_runtime_and_a_program_compile_for_macos(triple, cpu):
    target = replace(native.describe_target(triple, cpu, ""), threads=4)
    support = support_for(target).text()
    assert "@clock_gettime(i32 6," in support
    program = Recording(plan_of(THREADED, CpuBackend(target)), Unit(target)).unit.text()
    for text in (support, program):
        code = llvm.ObjectFileRef.from_data(native.object_code(text, target))
        assert b"__text" in [section.name() for section in code.sections()]


def test_an_unknown_system_is_refused():
    with pytest.raises(insitu.Error, match="only on Linux and macOS"):
        support_for(native.describe_target("x86_64-unknown-haiku", "x86-64", ""))


def test_windows_is_refused_on_import():
    code = (
        "import sys\nsys.platform = 'win32'\ntry: import insitu\nexcept ImportError as e: print(e)"
    )
    assert "does not support Windows" in python("-c", code).stdout
