"""Sorting, and selection of the greatest elements."""

from insitu.cpu.sorting.pruning import prune_sorts
from insitu.cpu.sorting.sort import SORT
from insitu.cpu.sorting.top_k import TOP_K

__all__ = ["ROUTINES", "prune_sorts"]

ROUTINES = {"sort": SORT, "topk": TOP_K}
