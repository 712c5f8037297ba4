"""What can be checked of other systems without running on them."""

import re
import sys
import time
from dataclasses import replace

import llvmlite.binding as llvm
import pytest
from children import THREADED, in_child, python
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
    # The loader would abort on a direct call to a library that is far away.
    assert not re.search(r"(bl|callq)\t_clock_gettime", native.assembly(support, target))


@pytest.mark.skipif(sys.platform != "linux", reason="other tests load Mach-O here")
def test_mach_o_objects_load_and_run():
    """In a Linux process, which only has to spell its symbols as macOS does."""
    code = """
        import ctypes, dataclasses, llvmlite.binding as llvm
        from insitu.cpu import native
        host, add_symbol, libc = native.host_target(), llvm.add_symbol, ctypes.CDLL(None)
        triple = host.triple.partition("-")[0] + "-apple-darwin24.1.0"
        native.host_target = lambda: dataclasses.replace(host, triple=triple)
        llvm.add_symbol = lambda name, address: add_symbol("_" + name, address)
        native.provide("", lambda name: native.address_of(getattr(libc, name, None)))
        for name in ("memcpy", "memset", "bzero", "__bzero"):
            llvm.add_symbol(name, native.address_of(libc[name.strip("_")]))
        executable = insitu.compile(THREADED)
        print(executable.commands.image.objects[0][:4].hex())
        print(executable(np.ones((512, 512), np.float32))[0][0])"""
    assert in_child(code) == ["cffaedfe", "262144.0"]


def test_an_unknown_system_is_refused():
    with pytest.raises(insitu.Error, match="only on Linux and macOS"):
        support_for(native.describe_target("x86_64-unknown-haiku", "x86-64", ""))


def test_windows_is_refused_on_import():
    code = (
        "import sys\nsys.platform = 'win32'\ntry: import insitu\nexcept ImportError as e: print(e)"
    )
    assert "does not support Windows" in python("-c", code).stdout
