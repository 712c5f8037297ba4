"""What JAX's text for a `shard_map` says, in `frontend_attributes`, about meshes and specs."""

from __future__ import annotations

import math
import re

from insitu.hlo.groups import MAX_DEVICES
from insitu.hlo.ir import Instruction, Module

Mesh = dict[str, int]  # the size of each axis, the slowest first
Placement = list[list[int]]  # for each dimension of an array, the block that each rank holds

_MESH = re.compile(r"\b(\w+) = #sdy\.mesh<\[([^\]]*)\]")
_AXIS = re.compile(r'"([^"]*)"=(\d{1,9})')
_MANUAL_AXES = re.compile(r"manual_axes\{([^}]*)\}")
_SPEC = re.compile(r"<@(\w+), \[([^\]]*)\]")
_DIMENSION, _NAME = re.compile(r"\{([^}]*)\}"), re.compile(r'"([^"]*)"')


def _notes(holder: Module | Instruction) -> str:
    return str(holder.attrs.get("frontend_attributes", "")).replace("\\", "")


def meshes_of(module: Module) -> dict[str, Mesh]:
    found = _MESH.findall(_notes(module))
    return {name: {axis: int(n) for axis, n in _AXIS.findall(axes)} for name, axes in found}


def device_count(mesh: Mesh) -> int:
    return min(math.prod(mesh.values()), MAX_DEVICES)


def placements_of(inst: Instruction, meshes: dict[str, Mesh]) -> list[Placement]:
    """Of each array that enters or leaves a `shard_map` through this custom call."""
    manual = _NAME.findall("".join(_MANUAL_AXES.findall(_notes(inst))))
    placements = []
    for name, spec in _SPEC.findall(_notes(inst)):
        mesh, dimensions = meshes.get(name, {}), map(_NAME.findall, _DIMENSION.findall(spec))
        placements.append([_blocks(mesh, [x for x in axes if x in manual]) for axes in dimensions])
    return placements


def _blocks(mesh: Mesh, axes: list[str]) -> list[int]:
    blocks, names = [0] * device_count(mesh), list(mesh)
    for axis in filter(mesh.__contains__, axes):
        size, stride = mesh[axis], math.prod(mesh[x] for x in names[names.index(axis) + 1 :])
        blocks = [block * size + rank // stride % size for rank, block in enumerate(blocks)]
    return blocks
