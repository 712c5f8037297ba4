"""The machine that an export is for."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from insitu.codegen.target import Target
from insitu.cpu.native import describe_target, host_target
from insitu.cpu.platforms import platform_of
from insitu.cpu.resources import MAX_THREADS
from insitu.errors import Error
from insitu.exporter import x86

_PROBE = Path(__file__).with_name("probe.py")
_WORDS = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)
_WITH_32_BIT_POINTERS = re.compile(r"x32|ilp32")
# For each architecture, the CPU that stands for all of them, and a later one.
_CPUS = {"x86_64": ("x86-64", "x86-64-v3"), "aarch64": ("generic", "cortex-a76")}


def choose_target(triple: str | None, cpu: str | None, threads: int) -> Target:
    """A triple alone means any CPU of its architecture."""
    if type(threads) is not int or not 1 <= threads <= MAX_THREADS:
        raise Error(f"threads must be a number from 1 to {MAX_THREADS}, not {threads!r}")
    host = host_target()
    architecture, whole = _parse_triple(host.triple if triple is None else triple)
    if cpu == "native" or (cpu is None and triple is None):
        if architecture != _parse_triple(host.triple)[0]:
            raise Error(f"this machine's CPU cannot run code for {triple}: name another")
        cpu, features = host.cpu, host.features
        available = x86.features_of(host)
    else:
        cpu, features = _CPUS[architecture][0] if cpu is None else cpu, ""
        available = _features_of_cpu(whole, architecture, _checked_words("CPU", cpu))
    if architecture == "x86_64":
        features = x86.feature_string(available)
    target = replace(describe_target(whole, cpu, features), threads=threads)
    if threads > 1:
        platform_of(target)  # It refuses a system for which there is no pool.
    return target


def _checked_words(what: str, text: object) -> str:
    if not isinstance(text, str) or not _WORDS.fullmatch(text):
        raise Error(f"{text!r} is not the name of a {what}")
    return text


def _parse_triple(triple: str) -> tuple[str, str]:
    """Its architecture, and its whole form: LLVM would take `linux` for a vendor."""
    parts = llvm.get_triple_parts(_checked_words("target", triple))
    if parts.Arch not in _CPUS or parts.SubArch or _WITH_32_BIT_POINTERS.search(parts.Env):
        raise Error(
            f"cannot export for {triple}: the target must be x86_64 or aarch64, with 64-bit"
            " pointers, such as aarch64-linux-gnu"
        )
    if parts.OS == "unknown" and not re.search(r"-(none|elf)\b", triple):
        raise Error(f"{triple} names no known system: try {parts.Arch}-linux-gnu, or -none-elf")
    version = "".join(re.findall(r"-(?:darwin|macosx?|ios)([\d.]+)", triple)[:1])
    words = [parts.Arch, parts.Vendor, parts.OS + version, parts.Env]
    return parts.Arch, "-".join(words).removesuffix("-unknown")


@cache
def _features_of_cpu(triple: str, architecture: str, cpu: str) -> list[str]:
    """Those that insitu has to know of. On AArch64 it leaves them all to LLVM."""
    asked = x86.FEATURES if architecture == "x86_64" else []
    run = subprocess.run(
        [sys.executable, "-P", str(_PROBE), triple, cpu, *asked],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if re.search(r"recognized processor|64-bit code requested|Available CPUs", run.stderr):
        examples = " or ".join(_CPUS[architecture])
        raise Error(f"LLVM knows no {architecture} CPU called {cpu!r}: try {examples}")
    if run.returncode:
        reason = run.stderr.strip().rpartition("\n")[2]
        raise Error(f"LLVM cannot compile for {cpu} on {triple}: {reason}")
    return run.stdout.split()
