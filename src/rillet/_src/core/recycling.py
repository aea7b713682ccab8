"""Reusing the memory of large results. The system hands out fresh pages slower than most ops fill them."""

from __future__ import annotations

import collections
import math
import weakref
from typing import Any

import numpy as np

from rillet._src.core.arrays import aligned_empty
from rillet._src.core.spec import Array

# Below these sizes malloc reuses memory by itself, and above them NumPy asks for huge pages.
RECYCLED_BYTES = range(1 << 17, 1 << 23)
_MAX_IDLE_BLOCKS = 24


class _Lease:
    """The base of an array and of all its views. It dies with the last of them."""

    __slots__ = ("__array_interface__", "__weakref__", "block")

    def __init__(self, memory: Array, interface: dict[str, Any]) -> None:
        self.__array_interface__ = interface
        # The callback is C code, so it is atomic and cannot swallow a Ctrl-C as `__del__` could.
        self.block = _Block(self, _idle.append)
        self.block.memory, self.block.interface = memory, interface


class _Block(weakref.ref[_Lease]):
    __slots__ = ("interface", "memory")
    memory: Array
    interface: dict[str, Any]


_idle: collections.deque[Any] = collections.deque(maxlen=_MAX_IDLE_BLOCKS)


def _lease(size: int) -> _Lease:
    for block in reversed(_idle.copy()):
        if len(block.memory) == size:
            try:
                _idle.remove(block)
            except (ValueError, IndexError):
                continue  # another thread was there first
            return _Lease(block.memory, block.interface)
    memory = aligned_empty((size,), np.uint8)
    return _Lease(memory, memory.__array_interface__)


def recycled_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Like `aligned_empty`, in the memory of a recent array of this size if there is one."""
    return np.ndarray(shape, dtype, np.asarray(_lease(math.prod(shape) * dtype.itemsize)))


def copy_of(array: Array) -> Array:
    if array.nbytes not in RECYCLED_BYTES or array.dtype.hasobject:
        return array.copy()
    copy = recycled_empty(array.shape, array.dtype)
    copy[...] = array
    return copy
