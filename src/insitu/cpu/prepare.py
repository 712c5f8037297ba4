"""Rewrites a simplified module into the forms that the CPU runs best."""

from insitu.codegen.target import Target
from insitu.cpu import products
from insitu.cpu.fft import lower_transforms
from insitu.cpu.linalg import lay_out_calls
from insitu.cpu.reductions import split_reductions
from insitu.cpu.sorting import prune_sorts
from insitu.hlo import Module
from insitu.passes.active import run_active_members
from insitu.passes.blocks import run_steps_in_blocks
from insitu.passes.columns import split_columns
from insitu.passes.expand.cumulative import use_cumulate
from insitu.passes.fuse import FusionLimits
from insitu.passes.in_place import run_routines_on_slices
from insitu.passes.tiling import tile


def prepare(module: Module, target: Target, limits: FusionLimits) -> None:
    run_active_members(module)
    split_columns(module)
    run_steps_in_blocks(module, target.vector_bytes)
    use_cumulate(module)
    tile(module, limits)
    lower_transforms(module, target)
    lay_out_calls(module)
    split_reductions(module)
    products.prepare(module, target)
    prune_sorts(module)
    run_routines_on_slices(module)
