"""What is known about a tensor without running anything."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rillet._src.core.dims import UNKNOWN, BadInput, Dim, Dims, is_static, product, show
from rillet._src.core.dtypes import DType
from rillet._src.core.shape import TensorShape

Array: TypeAlias = NDArray[Any]


@dataclass(slots=True, eq=False)
class Spec:
    dtype: DType
    extents: Dims | None
    """None for an unknown rank."""
    value: Array | None = None
    """The contents, if known. A small integer tensor may be an object array with symbolic elements."""
    held: Spec | None = None
    """For a resource handle, what it refers to."""

    @staticmethod
    def of(dtype: DType, shape: TensorShape) -> Spec:
        return Spec(dtype, extents_of(shape))

    @property
    def dims(self) -> Dims:
        """The extents of a tensor of known rank. Rules see no others, unless their op is `any_rank`."""
        assert self.extents is not None
        return self.extents

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> Dim:
        return UNKNOWN if self.extents is None else product(self.extents)

    @property
    def shape(self) -> TensorShape:
        if self.extents is None:
            return TensorShape.of(None)
        return TensorShape.of(tuple(size if isinstance(size, int) else None for size in self.extents))

    @property
    def constant(self) -> Array | None:
        """The contents, if every element is known."""
        value = self.value
        return None if value is None or (value.dtype == object and self.dtype.is_integer) else value

    def integers(self) -> Dims | None:
        """The elements of a shape or axis argument, some maybe `UNKNOWN`; None if their count is."""
        if self.value is not None:
            return tuple(self.value.ravel().tolist())
        return (UNKNOWN,) * int(self.size) if is_static(self.extents) else None

    def with_rank(self, rank: int, name: str) -> Dims:
        """The extents of the input called `name`, which must have this rank."""
        if self.extents is None:
            return (UNKNOWN,) * rank
        if len(self.extents) != rank:
            raise BadInput(f"needs {name} of rank {rank}, got shape {show(self.extents)}")
        return self.extents


def extents_of(shape: TensorShape) -> Dims | None:
    if shape.rank is None:
        return None
    return tuple(UNKNOWN if size is None else size for size in shape.as_list())


def integer_value(elements: Any, dtype: DType) -> Array:
    """A `Spec.value` from nested ints and symbols."""
    array = np.array(elements, dtype=object)
    return array.astype(np.int64).astype(dtype.numpy) if is_static(array.ravel().tolist()) else array
