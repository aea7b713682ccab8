"""`tf.TensorArray`: a Python list of tensors when eager, and a tensor list in a trace."""

from __future__ import annotations

import copy
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

from rillet._src.core import dtypes, errors
from rillet._src.core.composite import CompositeTensor
from rillet._src.core.convert import as_tensor
from rillet._src.core.dtypes import DType
from rillet._src.core.scope import executing_eagerly
from rillet._src.core.shape import TensorShape, as_shape
from rillet._src.core.spec import extents_of
from rillet._src.core.tensor import Tensor
from rillet._src.core.tensor_spec import TensorSpec, TypeSpec
from rillet._src.ops import arithmetic, creation, joining, list_rows, lists, shapes


def _as_index(value: Any) -> Tensor:
    index = as_tensor(value, hint=dtypes.int32)
    return arithmetic.Cast(index, DstT=dtypes.int32) if index.dtype is dtypes.int64 else index


class TensorArray(CompositeTensor):
    """An array of tensors that a loop can fill. Always go on with the array that a write returns."""

    def __init__(
        self,
        dtype: Any,
        size: Any = None,
        dynamic_size: bool | None = None,
        clear_after_read: bool | None = None,
        tensor_array_name: str | None = None,
        handle: Any = None,
        flow: Tensor | None = None,
        infer_shape: bool = True,
        element_shape: Any = None,
        colocate_with_first_write_call: bool = True,
        name: str | None = None,
    ) -> None:
        if handle is not None:
            raise ValueError("`handle` is not supported. Pass the `flow` of another TensorArray.")
        if flow is not None and not (isinstance(flow, Tensor) and flow.dtype is dtypes.variant):
            raise TypeError(f"`flow` must be a tensor of dtype variant, got {flow!r}.")
        if (flow is None) == (size is None):
            raise ValueError("A TensorArray needs either a `size` or a `flow`.")
        self._dtype = dtypes.as_dtype(dtype)
        self._dynamic_size, self._infer_shape = bool(dynamic_size), infer_shape
        self._clear_after_read = clear_after_read is None or clear_after_read
        self._element_shape = as_shape(element_shape)
        self._flow = flow
        self._size: int | None = None
        """The length of `_flow`, if that is known."""
        self._items: list[Tensor | None] = []
        """The elements, if there is no `_flow`."""
        self._cleared: set[int] = set()
        if flow is None and executing_eagerly():
            self._items = [None] * operator.index(size)
        elif flow is None:
            size = _as_index(size)
            self._flow = lists.TensorListReserve(self._shape_argument(), size, element_dtype=self._dtype)
            if not dynamic_size and isinstance(known := shapes.known(size), int):
                self._size = known

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def element_shape(self) -> TensorShape:
        return self._element_shape

    @property
    def dynamic_size(self) -> bool:
        return self._dynamic_size

    @property
    def handle(self) -> None:
        return None

    @property
    def flow(self) -> Tensor:
        """The elements as one tensor of dtype `variant`."""
        if self._flow is not None:
            return self._flow
        flow: Tensor = lists.TensorListReserve(
            self._shape_argument(), len(self._items), element_dtype=self._dtype
        )
        for index, item in enumerate(self._items):
            if item is not None:
                flow = lists.TensorListSetItem(flow, index, item)
        return flow

    @property
    def _is_eager(self) -> bool:
        return self._flow is None and executing_eagerly()

    @property
    def _type_spec(self) -> TensorArraySpec:
        return TensorArraySpec(self._element_shape, self._dtype, self._dynamic_size, self._infer_shape)

    def _shape_argument(self) -> Tensor:
        return lists.shape_argument(extents_of(self._element_shape))

    def _known_size(self) -> int | None:
        return None if self._dynamic_size else len(self._items) if self._flow is None else self._size

    def _with_flow(self, flow: Tensor, size: int | None) -> TensorArray:
        array = copy.copy(self)
        array._flow, array._size, array._items = flow, size, []
        return array

    def _joined(self, others: Sequence[TensorArray], flow: Tensor) -> TensorArray:
        """The array that a loop or a branch gives, which is this one or one of the others."""
        arrays = [self, *others]
        sizes = {array._known_size() for array in arrays}
        result = self._with_flow(flow, sizes.pop() if len(sizes) == 1 else None)
        for other in others:
            shape = result._element_shape
            if self._infer_shape and other._infer_shape and shape.is_compatible_with(other._element_shape):
                result._element_shape = shape.merge_with(other._element_shape)  # a write shows it for all
            else:
                result._element_shape = shape.most_specific_compatible_shape(other._element_shape)
        return result

    def _converted(self, value: Any) -> Tensor:
        tensor = as_tensor(value, hint=self._dtype)
        if tensor.dtype is not self._dtype:
            message = f"This TensorArray holds {self._dtype.name}, got a value of dtype {tensor.dtype.name}."
            raise errors.InvalidArgumentError(None, None, message) if self._is_eager else ValueError(message)
        return tensor

    def _shape_with(self, shape: TensorShape) -> TensorShape:
        """The element shape once an element of this shape is written."""
        if not self._element_shape.is_compatible_with(shape):
            raise ValueError(f"This TensorArray holds elements of shape {self._element_shape}, got {shape}.")
        return self._element_shape.merge_with(shape) if self._infer_shape else self._element_shape

    def _written(self, flow: Tensor, shape: TensorShape, size: int | None) -> TensorArray:
        array = self._with_flow(flow, size)
        array._element_shape = shape
        return array

    def _position(self, index: Any, may_grow: bool = False) -> int:
        position, size = operator.index(index), len(self._items)
        if position < 0 or (position >= size and not may_grow):
            message = f"Index {position} is out of range for a TensorArray of size {size}."
            raise errors.OutOfRangeError(None, None, message)
        return position

    def _item(self, position: int) -> Tensor:
        item = self._items[position]
        if item is None and not self._element_shape.is_fully_defined():
            raise ValueError(
                f"Element {position} was never written, and the TensorArray's element_shape is not known."
            )
        if item is None:
            return as_tensor(creation.zeros_array(self._element_shape.as_list(), self._dtype.numpy))  # type: ignore[arg-type]
        return item

    def identity(self) -> TensorArray:
        """An array with the same elements."""
        return self

    def grad(self, source: Any, flow: Any = None, name: str | None = None) -> NoReturn:
        """Not available, as in TensorFlow 2: use a tape."""
        raise NotImplementedError("TensorArray.grad is not supported. Use a tf.GradientTape.")

    def read(self, index: Any, name: str | None = None) -> Any:
        """One element: zeros if it was never written. When eager, `clear_after_read` then frees it."""
        if not self._is_eager:
            shape = self._shape_argument()
            return lists.TensorListGetItem(self.flow, _as_index(index), shape, element_dtype=self._dtype)
        position = self._position(index)
        if position in self._cleared:
            message = f"Element {position} was cleared when it was first read. Pass clear_after_read=False."
            raise errors.InvalidArgumentError(None, None, message)
        item = self._item(position)
        if self._clear_after_read:
            self._items[position] = None
            self._cleared.add(position)
        return item

    def write(self, index: Any, value: Any, name: str | None = None) -> TensorArray:
        """The array with one element replaced."""
        value = self._converted(value)
        shape = self._shape_with(value.shape)
        if not self._is_eager:
            grows = {"resize_if_index_out_of_bounds": self._dynamic_size}
            flow = lists.TensorListSetItem(self.flow, _as_index(index), value, **grows)
            return self._written(flow, shape, self._known_size())
        position = self._position(index, self._dynamic_size)
        self._items += [None] * (position + 1 - len(self._items))
        self._items[position], self._element_shape = value, shape
        self._cleared.discard(position)
        return self

    def _packed(self, positions: Sequence[int]) -> Any:
        if positions:
            return joining.Pack([*map(self._item, positions)])
        shape = self._element_shape.as_list() if self._element_shape.is_fully_defined() else []
        return as_tensor(creation.zeros_array([0, *shape], self._dtype.numpy))  # type: ignore[list-item]

    def stack(self, name: str | None = None) -> Any:
        """The elements along a new first axis."""
        if self._is_eager:
            return self._packed(range(len(self._items)))
        size = self._known_size()
        attrs = {"element_dtype": self._dtype, "num_elements": -1 if size is None else size}
        return lists.TensorListStack(self.flow, self._shape_argument(), **attrs)

    def gather(self, indices: Any, name: str | None = None) -> Any:
        """Some elements along a new first axis."""
        if self._is_eager:
            return self._packed([*map(self._position, indices)])
        shape = self._shape_argument()
        return list_rows.TensorListGather(self.flow, _as_index(indices), shape, element_dtype=self._dtype)

    def concat(self, name: str | None = None) -> Any:
        """The elements joined along their first axis."""
        if self._is_eager and len(self._items) > 1:
            return joining.ConcatV2([*map(self._item, range(len(self._items)))], 0)
        shape = self._shape_argument()
        return list_rows.TensorListConcatV2(self.flow, shape, [], element_dtype=self._dtype)[0]

    def unstack(self, value: Any, name: str | None = None) -> TensorArray:
        """The array whose elements are the rows of `value`."""
        value = self._converted(value)
        if value.ndim == 0:
            raise ValueError("A TensorArray unstacks a tensor of rank 1 or more, got a scalar.")
        shape = self._shape_with(value.shape[1:])
        if not self._is_eager:
            flow = lists.TensorListFromTensor(value, lists.shape_argument(extents_of(shape)))
            return self._written(flow, shape, value.shape[0] if value.ndim else None)
        if len(value) > len(self._items) and not self._dynamic_size:
            raise ValueError(
                f"Cannot unstack {len(value)} rows into a TensorArray of size {len(self._items)}."
            )
        self._items, self._cleared = [*joining.Unpack(value, num=len(value))], set()
        self._element_shape = shape
        return self

    def scatter(self, indices: Any, value: Any, name: str | None = None) -> TensorArray:
        """The array with the rows of `value` written at `indices`."""
        value = self._converted(value)
        if self._is_eager:
            for index, row in zip(indices, joining.Unpack(value, num=len(value)), strict=True):
                self.write(index, row)
            return self
        shape = self._shape_with(value.shape[1:])
        flow = list_rows.TensorListScatterIntoExistingList(self.flow, value, _as_index(indices))
        return self._written(flow, shape, self._known_size())

    def split(self, value: Any, lengths: Any, name: str | None = None) -> TensorArray:
        """The array whose elements are consecutive runs of the rows of `value`, of these lengths."""
        value, lengths = self._converted(value), arithmetic.Cast(as_tensor(lengths), DstT=dtypes.int64)
        count = lengths.shape[0] if lengths.ndim == 1 else None
        if not self._is_eager:
            flow = list_rows.TensorListSplit(value, self._shape_argument(), lengths)
            return self._with_flow(flow, count)
        if count is None or (count != len(self._items) and not self._dynamic_size):
            message = (
                f"A TensorArray of size {len(self._items)} needs as many lengths, got shape {lengths.shape}."
            )
            raise errors.InvalidArgumentError(None, None, message)
        self._items, self._cleared = [*joining.SplitV(value, lengths, 0, num_split=count)], set()
        return self

    def size(self, name: str | None = None) -> Any:
        """The number of elements, as an int32 scalar."""
        return as_tensor(len(self._items)) if self._flow is None else lists.TensorListLength(self._flow)

    def close(self, name: str | None = None) -> None:
        """Free the elements of an eager array."""
        self._items = []

    def __repr__(self) -> str:
        return f"<tf.TensorArray dtype={self._dtype.name} element_shape={self._element_shape}>"


class TensorArraySpec(TypeSpec):
    """Describes a `TensorArray`."""

    __slots__ = ("_dtype", "_dynamic_size", "_element_shape", "_infer_shape")

    def __init__(
        self,
        element_shape: Any = None,
        dtype: Any = dtypes.float32,
        dynamic_size: bool = False,
        infer_shape: bool = True,
    ) -> None:
        self._element_shape = as_shape(element_shape)
        self._dtype = dtypes.as_dtype(dtype)
        self._dynamic_size, self._infer_shape = bool(dynamic_size), bool(infer_shape)

    @staticmethod
    def from_value(value: Any) -> TensorArraySpec:
        if not isinstance(value, TensorArray):
            raise TypeError(f"`value` must be a TensorArray, got {type(value).__name__}.")
        return value._type_spec

    @property
    def value_type(self) -> type:
        return TensorArray

    def _serialize(self) -> tuple[Any, ...]:
        return self._element_shape, self._dtype, self._dynamic_size, self._infer_shape

    @property
    def _component_specs(self) -> list[TensorSpec]:
        return [TensorSpec([], dtypes.variant)]

    def _to_components(self, value: TensorArray) -> list[Tensor]:
        return [value.flow]

    def _from_components(self, components: Sequence[Tensor]) -> TensorArray:
        array = TensorArray.__new__(TensorArray)
        array.__dict__.update(
            {name: getattr(self, name) for name in self.__slots__},
            _flow=components[0],  # which may be a placeholder of any kind
            _size=None,
            _items=[],
            _cleared=set(),
            _clear_after_read=False,
        )
        return array
