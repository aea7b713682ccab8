"""The sparse gradient of reading some rows of a tensor."""

from __future__ import annotations

from typing import Any

from rillet._src.core import dtypes
from rillet._src.core.composite import CompositeTensor
from rillet._src.core.convert import as_tensor
from rillet._src.core.dtypes import DType
from rillet._src.core.shape import TensorShape, as_shape
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import Tensor
from rillet._src.core.tensor_spec import TensorSpec, TypeSpec
from rillet._src.ops import gather


class IndexedSlices(CompositeTensor):
    """A tensor of `dense_shape` that is zero but for `values[i]` added to each row `indices[i]`."""

    __slots__ = ("__weakref__", "_dense_shape", "_indices", "_values")

    def __init__(self, values: Any, indices: Any, dense_shape: Any = None) -> None:
        self._values = values
        self._indices = indices
        self._dense_shape = dense_shape

    @property
    def values(self) -> Any:
        return self._values

    @property
    def indices(self) -> Any:
        return self._indices

    @property
    def dense_shape(self) -> Any:
        return self._dense_shape

    @property
    def dtype(self) -> DType:
        return dtypes.as_dtype(self._values.dtype)

    @property
    def device(self) -> str:
        return str(self._values.device)

    @property
    def shape(self) -> TensorShape:
        """What is known of `dense_shape` without running anything."""
        extents = None if self._dense_shape is None else as_tensor(self._dense_shape)._spec.integers()
        return Spec(self.dtype, extents).shape

    @property
    def _type_spec(self) -> IndexedSlicesSpec:
        indices_shape = self._indices.shape.merge_with(self._values.shape[:1])
        shape = TensorShape([None]).concatenate(self._values.shape[1:])
        if self._dense_shape is None:
            return IndexedSlicesSpec(shape, self.dtype, self._indices.dtype, None, indices_shape)
        shape = shape.merge_with(self.shape)
        return IndexedSlicesSpec(
            shape, self.dtype, self._indices.dtype, self._dense_shape.dtype, indices_shape
        )

    def __tf_tensor__(self, dtype: DType | None = None, name: str | None = None) -> Tensor:
        if self._dense_shape is None:
            raise ValueError(f"IndexedSlices need a dense_shape to become a tensor, got {self}.")
        dense: Tensor = gather.UnsortedSegmentSum(self._values, self._indices, self._dense_shape[0])
        return dense

    def __neg__(self) -> IndexedSlices:
        return IndexedSlices(-self._values, self._indices, self._dense_shape)

    def __str__(self) -> str:
        dense_shape = "" if self._dense_shape is None else f", dense_shape={self._dense_shape!s}"
        return f"IndexedSlices(indices={self._indices!s}, values={self._values!s}{dense_shape})"


class IndexedSlicesSpec(TypeSpec):
    """Describes `IndexedSlices`. Without a `dense_shape_dtype`, they have no dense shape."""

    __slots__ = ("_dense_shape_dtype", "_dtype", "_indices_dtype", "_indices_shape", "_shape")

    def __init__(
        self,
        shape: Any = None,
        dtype: Any = dtypes.float32,
        indices_dtype: Any = dtypes.int64,
        dense_shape_dtype: Any = None,
        indices_shape: Any = None,
    ) -> None:
        self._shape = as_shape(shape)
        self._dtype = dtypes.as_dtype(dtype)
        self._indices_dtype = dtypes.as_dtype(indices_dtype)
        self._dense_shape_dtype = None if dense_shape_dtype is None else dtypes.as_dtype(dense_shape_dtype)
        self._indices_shape = as_shape(indices_shape).with_rank(1)

    @property
    def value_type(self) -> type:
        return IndexedSlices

    def _serialize(self) -> tuple[Any, ...]:
        return self._shape, self._dtype, self._indices_dtype, self._dense_shape_dtype, self._indices_shape

    @property
    def _component_specs(self) -> tuple[TensorSpec, ...]:
        values = TensorSpec(self._indices_shape.concatenate(self._shape[1:]), self._dtype)
        indices = TensorSpec(self._indices_shape, self._indices_dtype)
        if self._dense_shape_dtype is None:
            return values, indices
        return values, indices, TensorSpec([self._shape.rank], self._dense_shape_dtype)

    def _to_components(self, value: IndexedSlices) -> tuple[Any, ...]:
        if value.dense_shape is None:
            return value.values, value.indices
        return value.values, value.indices, value.dense_shape

    def _from_components(self, components: Any) -> IndexedSlices:
        return IndexedSlices(*components)
