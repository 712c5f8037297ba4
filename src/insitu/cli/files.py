"""The command's arrays and other files."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib.format import read_array

from insitu.errors import Error
from insitu.hlo import Shape
from insitu.hlo.shape import TOKEN, Array

_ZIP_MAGIC = b"PK"


def load_arrays(paths: Sequence[Path]) -> list[Array]:
    return [x.astype(x.dtype.newbyteorder("="), copy=False) for p in paths for x in _arrays_in(p)]


def _arrays_in(path: Path) -> list[Array]:
    try:
        with path.open("rb") as file:
            if not file.peek().startswith(_ZIP_MAGIC):
                return [read_array(file)]
            archive = zipfile.ZipFile(file)
            return [read_array(archive.open(member)) for member in archive.infolist()]
    except Exception as error:  # A damaged file can raise anything, from zlib to the tokenizer.
        raise Error(f"cannot read {path} as NumPy arrays (.npy or .npz): {error}") from None


def as_arguments(arrays: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
    """A token needs no file. NumPy saves a type that it lacks, such as bf16, as raw bytes."""
    rest, arguments = list(arrays), []
    for shape in shapes:
        if shape.dtype is TOKEN:
            arguments.append(np.zeros((), TOKEN.numpy))
        elif rest:
            array = rest.pop(0)
            is_raw = array.dtype == f"V{shape.dtype.bytes}"
            arguments.append(array.view(shape.dtype.numpy) if is_raw else array)
    return arguments + rest


def save_arrays(path: Path, arrays: Sequence[Array]) -> None:
    """As arr_0, arr_1 and so on."""
    plain = [x if x.dtype.isbuiltin == 1 else x.view(f"V{x.dtype.itemsize}") for x in arrays]
    with writing(path), path.open("wb") as file:
        np.savez(file, *plain)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
