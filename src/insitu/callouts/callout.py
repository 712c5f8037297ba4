"""Which instructions call out, and the targets that users have registered."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from insitu.callouts.config import parse_config
from insitu.errors import Error
from insitu.hlo import HloError, Instruction, Shape
from insitu.hlo.shape import U8, array_shape

JAX_CALLBACKS = ("xla_ffi_python_cpu_callback", "xla_ffi_partitioned_python_cpu_callback")
FEEDS = ("infeed", "outfeed")
_TYPED = "API_VERSION_TYPED_FFI"
_LAYOUT = re.compile(r"\](?:\{([\d,]*))?")


@dataclass(frozen=True)
class NativeTarget:
    address: int
    owner: object  # keeps the code alive
    takes_stream: bool = False  # and arrays on a GPU
    can_be_captured: bool = True  # so that a graph replays its work on that stream


TARGETS: dict[str, Callable[..., Any] | NativeTarget] = {}
GPU_TARGETS: dict[str, NativeTarget] = {}  # A name may have native code for the host too.

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule_address(capsule: object) -> int:
    return int(_capsule_pointer(capsule, _capsule_name(capsule)))


def register_custom_call(name: str, target: Any, backend: str = "cpu") -> None:
    """Say what `custom-call` runs for this `custom_call_target`, in programs compiled from now on.

    A Python function takes the operands as NumPy arrays and the attributes as keywords, and returns
    an array or a tuple of them. Native code is an address, a ctypes function or a capsule, and is
    called as the instruction's `api_version` says: through XLA's FFI, or as `f(out, in)`.
    With `backend="cuda"` native code puts work on a stream, through the FFI or as
    `f(stream, buffers, opaque, length)`.
    """
    if backend not in ("cpu", "cuda"):
        raise Error(f"unknown backend {backend!r}: choose 'cpu' or 'cuda'")
    if type(target).__name__ == "PyCapsule":
        register_native(name, NativeTarget(capsule_address(target), target, backend == "cuda"))
    elif isinstance(target, ctypes._CFuncPtr | ctypes.c_void_p | int) and target:  # type: ignore[attr-defined]
        address = ctypes.cast(target, ctypes.c_void_p).value or 0
        register_native(name, NativeTarget(address, target, backend == "cuda"))
    elif callable(target) and target:
        TARGETS[name] = target
        GPU_TARGETS.pop(name, None)
    else:
        raise Error(f"the target of {name!r} must be a function or an address, not {target!r}")


def register_native(name: str, target: NativeTarget) -> None:
    if not is_native(name):
        TARGETS.pop(name, None)
    (GPU_TARGETS if target.takes_stream else TARGETS)[name] = target


def is_native(name: str) -> bool:
    return name in GPU_TARGETS or isinstance(TARGETS.get(name), NativeTarget)


def describe_targets() -> str:
    """All that compiled code depends on: the targets themselves are bound when it is loaded."""
    on_gpu = sorted((name, target.can_be_captured) for name, target in GPU_TARGETS.items())
    return repr((sorted((name, is_native(name)) for name in TARGETS), on_gpu))


def names_a_target(text: str) -> bool:
    """Code that calls one depends on its source position too, which its errors give."""
    return any(name in text for name in (*TARGETS, *GPU_TARGETS))


def is_callout(inst: Instruction) -> bool:
    target = inst.attrs.get("custom_call_target")
    return inst.opcode in FEEDS or any(target in x for x in (JAX_CALLBACKS, TARGETS, GPU_TARGETS))


@dataclass(frozen=True)
class Callout:
    """All that a running program needs to know of such an instruction."""

    opcode: str
    target: str
    operands: list[Shape]
    results: list[Shape]
    api_version: str  # how native code is called
    config: str
    attributes: dict[str, Any]
    description: str

    @property
    def is_typed(self) -> bool:
        return self.api_version == _TYPED

    @property
    def takes_config(self) -> bool:
        return self.api_version == "API_VERSION_STATUS_RETURNING_UNIFIED"

    @staticmethod
    def of(inst: Instruction) -> Callout:
        target = inst.attrs.get("custom_call_target", inst.opcode)
        config = inst.attrs.get("backend_config", "")
        version = inst.attrs.get("api_version", "")
        try:
            attributes = parse_config(config) if version == _TYPED else {}
        except ValueError as error:
            raise HloError(inst, f"bad backend_config: {error}") from None
        description = f"%{inst.name} ({target})" + (f" at {inst.source}" if inst.source else "")
        operands, results = inst.attrs.get("declared_shapes") or _declared_shapes(inst)
        return Callout(
            inst.opcode, target, [*operands], [*results], version, config, attributes, description
        )


def _declared_shapes(inst: Instruction) -> tuple[list[Shape], list[Shape]]:
    """Of the operands and of the results, each with the layout that native code expects."""
    operands = [leaf for operand in inst.operands for _, leaf in operand.shape.leaves()]
    stated = _LAYOUT.findall(inst.attrs.get("operand_layout_constraints", ""))
    layouts = [tuple(map(int, re.findall(r"\d+", text))) or None for text in stated]
    layouts = layouts or [None] * len(operands)
    if len(layouts) != len(operands) or any(
        layout and sorted(layout) != list(range(shape.rank))
        for shape, layout in zip(operands, layouts, strict=True)
    ):
        raise HloError(inst, "operand_layout_constraints do not fit the operands")
    operands = [replace(x, layout=layout) for x, layout in zip(operands, layouts, strict=True)]
    return operands, [leaf for _, leaf in inst.shape.leaves()]


def storage_order(shape: Shape) -> list[int]:
    """The axes from the slowest to the fastest."""
    return list(reversed(shape.layout) if shape.layout else range(shape.rank))


def elements_per_byte(shape: Shape) -> int:
    """Native code expects narrow elements to be packed, as XLA has them, the first lowest."""
    return 8 // shape.dtype.bits if shape.dtype.bits in (2, 4) else 1


def stored_shape(shape: Shape) -> Shape:
    """The row-major array that has the bytes which native code expects."""
    if (count := elements_per_byte(shape)) > 1:
        return array_shape(U8, (-(-shape.size // count),))
    return shape.with_dims(shape.dims[axis] for axis in storage_order(shape))
