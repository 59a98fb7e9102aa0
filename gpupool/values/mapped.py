"""Sends an `np.memmap` as its place in its file, so that what a worker writes to it reaches that file."""

import mmap
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray


def reduce_to_file(array: NDArray[Any]) -> Any:
    """NotImplemented unless the array is a memmap, or a view of one, that shares its memory with a file."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not isinstance(whole, np.memmap) or not isinstance(whole.base, mmap.mmap) or whole.mode == "c" or not array.size:
        return NotImplemented
    try:
        path = os.fspath(whole.filename or "")
        inode = os.stat(path).st_ino
    except FileNotFoundError:
        # A worker cannot open a file with no name. It can still read a copy, and a write to that one fails.
        return (_read_only, (np.array(array),)) if array.flags.writeable else NotImplemented
    start = array.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
    extent = path, inode, whole.offset, whole.nbytes, array.flags.writeable
    return _map_again, (extent, isinstance(array, np.memmap), array.shape, array.dtype, start, array.strides)


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    array.flags.writeable = False
    return array


def _map_again(
    extent: tuple[str, int, int, int, bool], is_memmap: bool, shape: Any, dtype: Any, start: int, strides: Any
) -> NDArray[Any]:
    path, inode, offset, size, is_writable = extent
    if os.stat(path).st_ino != inode:
        raise FileNotFoundError(f"{path} has been replaced since a memmap of it was sent to this worker")
    whole = np.memmap(path, np.uint8, "r+" if is_writable else "r", offset, (size,))
    view: Any = np.ndarray.__new__(np.memmap if is_memmap else np.ndarray, shape, dtype, whole, start, strides)
    if is_memmap:
        view.__array_finalize__(whole)  # gives it the file's name and mode
    return view  # type: ignore[no-any-return]
