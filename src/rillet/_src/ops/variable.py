"""`tf.Variable`: a handle, and the methods that apply ops to it."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.dispatch import dispatch
from rillet._src.core.dtypes import DType
from rillet._src.core.names import naming
from rillet._src.core.op import Op
from rillet._src.core.resources import VariableBuffer
from rillet._src.core.scope import init_scope, thread
from rillet._src.core.shape import TensorShape, as_shape
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import EagerTensor, Operand, Tensor, handle_of
from rillet._src.ops import variable_ops


class VariableSynchronization(enum.Enum):
    """When the copies of a distributed variable are brought together."""

    AUTO = 0
    NONE = 1
    ON_WRITE = 2
    ON_READ = 3


class VariableAggregation(enum.Enum):
    """How updates to the copies of a distributed variable are combined."""

    NONE = 0
    SUM = 1
    MEAN = 2
    ONLY_FIRST_REPLICA = 3


class _Creators(threading.local):
    stack: tuple[Callable[..., Any], ...] = ()


_creators = _Creators()
_next_serial = itertools.count().__next__


@contextlib.contextmanager
def variable_creator_scope(variable_creator: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's calls of `tf.Variable` to `variable_creator(next_creator, **kwargs)`."""
    previous = _creators.stack
    _creators.stack = (*previous, variable_creator)
    try:
        yield
    finally:
        _creators.stack = previous


def note_access(variable: Any) -> None:
    """Tell the trace and the recorders that a variable is about to be used."""
    scope = thread.scope
    if scope.trace is not None:
        scope.trace.variable_accessed(variable)
    for recorder in scope.recorders:
        recorder.variable_accessed(variable)


class _VariableType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        create = super().__call__
        if cls is not Variable or not _creators.stack:
            return create(*args, **kwargs)
        import inspect  # slow to import, and rarely needed

        bound = inspect.signature(Variable.__init__).bind(None, *args, **kwargs)
        bound.apply_defaults()
        del bound.arguments["self"]
        for creator in _creators.stack:
            create = functools.partial(creator, create)
        return create(**bound.arguments)


class Variable(Operand, metaclass=_VariableType):
    """A tensor whose value can be replaced. What was read from it never changes."""

    def __init__(
        self,
        initial_value: Any = None,
        trainable: bool | None = None,
        validate_shape: bool = True,
        caching_device: Any = None,
        name: str | None = None,
        variable_def: Any = None,
        dtype: Any = None,
        import_scope: str | None = None,
        constraint: Callable[[Tensor], Tensor] | None = None,
        synchronization: VariableSynchronization | None = VariableSynchronization.AUTO,
        aggregation: VariableAggregation | None = VariableAggregation.NONE,
        shape: Any = None,
        experimental_enable_variable_lifting: bool | None = True,
    ) -> None:
        trace = thread.scope.trace
        if variable_def is not None or import_scope is not None:
            raise ValueError("`variable_def` and `import_scope` are not supported. Pass an `initial_value`.")
        if experimental_enable_variable_lifting is False and trace is not None:
            raise NotImplementedError("`experimental_enable_variable_lifting=False` is not supported.")
        if initial_value is None:
            raise ValueError("A tf.Variable needs an `initial_value`.")
        if constraint is not None and not callable(constraint):
            raise ValueError(f"`constraint` must be None or callable, got {constraint!r}.")
        self._synchronization = VariableSynchronization(synchronization or 0)
        self._aggregation = VariableAggregation(aggregation or 0)
        on_read = self._synchronization is VariableSynchronization.ON_READ
        self._trainable = not on_read if trainable is None else trainable
        self._constraint = constraint
        self._name = naming.prefix + (name or "Variable")
        self._serial = _next_serial()

        given = initial_value() if callable(initial_value) else initial_value
        tensor = as_tensor(given, None if dtype is None else dtypes.as_dtype(dtype))
        value = tensor._materialized() if trace is None else trace.initial_value(tensor)
        self._dtype = value.dtype
        self._shape = value.shape if shape is None else as_shape(shape)
        if not self._shape.is_compatible_with(value.shape):
            raise ValueError(f"The initial value has shape {value.shape}, but `shape` is {self._shape}.")
        self._validate_shape = bool(validate_shape) and self._shape.is_fully_defined()
        self._handle: Tensor = self._new_handle(value._array)

    def _new_handle(self, array: Array) -> EagerTensor:
        buffer = VariableBuffer(self._name, Spec.of(self._dtype, self._shape))
        buffer.assign(array)
        return handle_of(buffer)

    def _with_handle(self, handle: Tensor) -> Self:
        """A twin that works on another handle, such as a function's argument."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _handle=handle)
        return twin

    @property
    def handle(self) -> Tensor:
        return self._handle

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def shape(self) -> TensorShape:
        return self._shape

    @property
    def name(self) -> str:
        return f"{self._name}:0"

    @property
    def device(self) -> str:
        return self._handle.device

    @property
    def trainable(self) -> bool:
        return self._trainable

    @property
    def constraint(self) -> Callable[[Tensor], Tensor] | None:
        return self._constraint

    @property
    def synchronization(self) -> VariableSynchronization:
        return self._synchronization

    @property
    def aggregation(self) -> VariableAggregation:
        return self._aggregation

    def get_shape(self) -> TensorShape:
        return self._shape

    def read_value(self) -> Tensor:
        """The present value."""
        note_access(self)
        return dispatch(variable_ops.ReadVariableOp, (self._handle,), {"dtype": self._dtype})[0]

    def value(self) -> Tensor:
        """The present value."""
        return self.read_value()

    def sparse_read(self, indices: Any, name: str | None = None) -> Tensor:
        """The rows at `indices`."""
        note_access(self)
        rows: Tensor = variable_ops.ResourceGather(self._handle, indices, dtype=self._dtype)
        return rows

    def is_initialized(self, name: str | None = None) -> Tensor:
        """Whether it has a value."""
        return dispatch(variable_ops.VarIsInitializedOp, (self._handle,), {})[0]

    def assign(
        self, value: Any, use_locking: bool | None = False, name: str | None = None, read_value: bool = True
    ) -> Self | None:
        """Replace the value. Like every update, this is atomic and returns the variable, unread."""
        tensor = as_tensor(value, self._dtype)
        if not self._shape.is_compatible_with(tensor.shape):
            raise ValueError(
                f"Variable {self.name} needs a value of shape {self._shape}, got {tensor.shape}."
            )
        self._write(variable_ops.AssignVariableOp, tensor, validate_shape=self._validate_shape)
        return self if read_value else None

    def assign_add(
        self, delta: Any, use_locking: bool | None = False, name: str | None = None, read_value: bool = True
    ) -> Self | None:
        """Add a tensor of the same shape."""
        self._write(variable_ops.AssignAddVariableOp, as_tensor(delta, self._dtype))
        return self if read_value else None

    def assign_sub(
        self, delta: Any, use_locking: bool | None = False, name: str | None = None, read_value: bool = True
    ) -> Self | None:
        """Subtract a tensor of the same shape."""
        self._write(variable_ops.AssignSubVariableOp, as_tensor(delta, self._dtype))
        return self if read_value else None

    def _write(self, op: Op, value: Tensor, **attrs: Any) -> None:
        note_access(self)
        dispatch(op, (self._handle, value), attrs)

    def _snapshot(self) -> EagerTensor:
        """A copy of the value. Unlike a read, it leaves the buffer free to be updated in place."""
        if thread.scope.trace is not None:
            raise NotImplementedError(f"Variable {self.name} has no NumPy value while a function is traced.")
        buffer = self._handle._materialized()._array.item()
        with buffer.lock:
            return EagerTensor(buffer.peek().copy(), self._dtype)

    def numpy(self) -> Any:
        """A copy of the value: an array, or a NumPy scalar (bytes for a string) at rank 0."""
        array = self._snapshot()._array
        return array if array.ndim else array[()]

    def __tf_tensor__(self, dtype: DType | None = None, name: str | None = None) -> Tensor:
        return self.read_value()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A variable becomes an array only by a copy.")
        return np.asarray(self._snapshot()._array, dtype)

    def __bool__(self) -> bool:
        return bool(self._snapshot() if thread.scope.trace is None else self.read_value())

    def __int__(self) -> int:
        return int(self._snapshot())

    def __float__(self) -> float:
        return float(self._snapshot())

    def __complex__(self) -> complex:
        return complex(self._snapshot())

    def __len__(self) -> int:
        return (self._shape.rank and self._shape[0]) or len(self.read_value())

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.read_value())

    def _refuse_in_place(self, other: Any) -> NoReturn:
        raise RuntimeError(
            "Augmented assignment such as `v += x` would replace the tf.Variable with a tensor. "
            "Use v.assign, v.assign_add or v.assign_sub to update it, or `y = v + x` for a new tensor."
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _refuse_in_place

    def __getstate__(self) -> dict[str, Any]:
        with init_scope():
            return {**self.__dict__, "_handle": self._snapshot()._array}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._handle = self._new_handle(state["_handle"])

    def __copy__(self) -> Self:
        return self

    def __format__(self, format_spec: str) -> str:
        return format(self._snapshot(), format_spec) if format_spec else repr(self)

    def __repr__(self) -> str:
        text = f"<tf.Variable {self.name!r} shape={self._shape} dtype={self._dtype.name}"
        handle = self._handle
        if thread.scope.trace is None and type(handle) is EagerTensor and self.is_initialized():
            return f"{text}, numpy={self._snapshot()._text(repr)}>"
        return f"{text}>"
