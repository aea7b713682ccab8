"""Tensors: the base class, and the plain eager kind."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from rillet._src.core import dtypes, errors
from rillet._src.core.dtypes import DType
from rillet._src.core.recycling import copy_of
from rillet._src.core.resources import Resource
from rillet._src.core.shape import TensorShape
from rillet._src.core.spec import Array, Spec

HOST_DEVICE = "/job:localhost/replica:0/task:0/device:CPU:0"


class Operand:
    """Something that Python's operators apply to. `ops.operators` defines them."""

    __slots__ = ()
    __array_priority__ = 100  # so that `ndarray + tensor` is ours

    if TYPE_CHECKING:

        def __add__(self, other: Any) -> Tensor: ...
        def __radd__(self, other: Any) -> Tensor: ...
        def __sub__(self, other: Any) -> Tensor: ...
        def __rsub__(self, other: Any) -> Tensor: ...
        def __mul__(self, other: Any) -> Tensor: ...
        def __rmul__(self, other: Any) -> Tensor: ...
        def __truediv__(self, other: Any) -> Tensor: ...
        def __rtruediv__(self, other: Any) -> Tensor: ...
        def __floordiv__(self, other: Any) -> Tensor: ...
        def __rfloordiv__(self, other: Any) -> Tensor: ...
        def __mod__(self, other: Any) -> Tensor: ...
        def __rmod__(self, other: Any) -> Tensor: ...
        def __pow__(self, other: Any) -> Tensor: ...
        def __rpow__(self, other: Any) -> Tensor: ...
        def __matmul__(self, other: Any) -> Tensor: ...
        def __rmatmul__(self, other: Any) -> Tensor: ...
        def __and__(self, other: Any) -> Tensor: ...
        def __rand__(self, other: Any) -> Tensor: ...
        def __or__(self, other: Any) -> Tensor: ...
        def __ror__(self, other: Any) -> Tensor: ...
        def __xor__(self, other: Any) -> Tensor: ...
        def __rxor__(self, other: Any) -> Tensor: ...
        def __lt__(self, other: Any) -> Tensor: ...
        def __le__(self, other: Any) -> Tensor: ...
        def __gt__(self, other: Any) -> Tensor: ...
        def __ge__(self, other: Any) -> Tensor: ...
        def __eq__(self, other: Any) -> Any: ...
        def __ne__(self, other: Any) -> Any: ...
        def __neg__(self) -> Tensor: ...
        def __abs__(self) -> Tensor: ...
        def __invert__(self) -> Tensor: ...
        def __getitem__(self, key: Any) -> Tensor: ...

    def __hash__(self) -> int:
        raise TypeError(f"{type(self).__name__} is unhashable. Use its .ref() as the key instead.")

    def ref(self) -> Reference:
        """A hashable stand-in, equal only to other references to this same object."""
        return Reference(self)


class Reference:
    __slots__ = ("_target",)

    def __init__(self, target: Any) -> None:
        self._target = target

    def deref(self) -> Any:
        return self._target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reference) and other._target is self._target

    def __hash__(self) -> int:
        return id(self._target)

    def __repr__(self) -> str:
        return f"<Reference wrapping {self._target!r}>"


class Tensor(Operand):
    """An immutable array with a dtype and a shape."""

    __slots__ = ("__weakref__", "dtype")
    dtype: DType

    @property
    def _spec(self) -> Spec:
        raise NotImplementedError

    def _materialized(self) -> EagerTensor:
        """This tensor's value, for an op that runs at once. Other kinds wait, copy or refuse here."""
        raise NotImplementedError

    @property
    def shape(self) -> TensorShape:
        return self._spec.shape

    @property
    def ndim(self) -> int | None:
        return self.shape.rank

    @property
    def device(self) -> str:
        return HOST_DEVICE

    def get_shape(self) -> TensorShape:
        return self.shape

    def set_shape(self, shape: Any) -> None:
        if not self.shape.is_compatible_with(shape):
            raise ValueError(f"The tensor's shape {self.shape} is not compatible with {TensorShape(shape)}.")

    def numpy(self) -> Any:
        """A copy of the contents: an array, or a NumPy scalar (bytes for a string) at rank 0."""
        return self._materialized().numpy()

    def __len__(self) -> int:
        shape = self.shape
        if shape.rank == 0:
            raise TypeError("A scalar tensor has no len() and cannot be iterated over.")
        length = None if shape.rank is None else shape.as_list()[0]
        if length is None:
            raise errors.OperatorNotAllowedInGraphError(
                f"The length of a traced tensor of shape {shape} is not known. Use tf.shape(x)[0]."
            )
        return length

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __tf_tensor__(self, dtype: DType | None = None, name: str | None = None) -> Tensor:
        return self


class EagerTensor(Tensor):
    """A computed value in host memory. Nothing ever writes to its array."""

    __slots__ = ("_array",)

    def __init__(self, array: Array, dtype: DType) -> None:
        self._array = array
        self.dtype = dtype

    @property
    def _spec(self) -> Spec:
        if self.dtype is dtypes.resource:
            return Spec(self.dtype, (), None, self._array.item().held)
        if self.dtype is dtypes.variant and not self._array.ndim:
            return Spec(self.dtype, (), self._array, self._array.item().held)
        return Spec(self.dtype, self._array.shape, self._array)

    def _materialized(self) -> EagerTensor:
        return self

    @property
    def shape(self) -> TensorShape:
        return TensorShape.of(self._array.shape)

    @property
    def backing_device(self) -> str:
        return self.device

    def numpy(self) -> Any:
        if self.dtype is dtypes.resource:
            raise errors.InvalidArgumentError(None, None, "A resource handle has no NumPy value.")
        array = self._array
        return copy_of(array) if array.ndim else array[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A tensor is immutable, so it becomes an array only by a copy.")
        return np.asarray(self.numpy(), self._array.dtype if dtype is None else dtype)

    def __bool__(self) -> bool:
        return bool(self._array)

    def __int__(self) -> int:
        return int(self._array)

    def __float__(self) -> float:
        return float(self._array)

    def __complex__(self) -> complex:
        return complex(self._array)

    def __index__(self) -> int:
        return operator.index(self._array)

    def __copy__(self) -> EagerTensor:
        return self

    def __deepcopy__(self, memo: Any) -> EagerTensor:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return EagerTensor, (self.__array__(), self.dtype)

    def __format__(self, format_spec: str) -> str:
        return (
            format(self.numpy(), format_spec) if self._array.ndim == 0 else format(self._array, format_spec)
        )

    def _text(self, form: Any) -> str:
        if self.dtype is dtypes.resource:
            return f"<ResourceHandle {self._array.item().name}>"
        array = self._array
        text: str = form(array.item() if form is repr and not array.ndim else array)
        return f"\n{text}" if "\n" in text else text

    def __repr__(self) -> str:
        return f"<tf.Tensor: shape={self.shape}, dtype={self.dtype.name}, numpy={self._text(repr)}>"

    def __str__(self) -> str:
        return f"tf.Tensor({self._text(str)}, shape={self.shape}, dtype={self.dtype.name})"


def from_array(array: Array) -> EagerTensor:
    """Wrap an array that nobody will write to."""
    return EagerTensor(array, dtypes.from_numpy(array.dtype))


def handle_of(resource: Resource) -> EagerTensor:
    array = np.empty((), object)
    array[()] = resource
    return EagerTensor(array, dtypes.resource)
