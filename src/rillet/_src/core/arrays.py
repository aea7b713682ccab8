"""Python values to NumPy arrays, by TensorFlow's rules for inferring and converting dtypes."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from rillet._src.core import dtypes
from rillet._src.core.dtypes import DType, bool_, complex128, float32, float64, int32, int64, string
from rillet._src.core.shape import TensorShape

Array = ndarray[Any, Any]

_ALIGNMENT = 64
_MAX_RANK = 64  # NumPy's limit
_INT32_MIN, _INT32_MAX = -(2**31), 2**31 - 1
_FLOAT32_MAX = 3.4028234663852886e38

# The numbers that each dtype takes with no check. Anything else goes the long way.
_PLAIN_INTS = {
    None: (_INT32_MIN, _INT32_MAX, int32.numpy),
    int32: (_INT32_MIN, _INT32_MAX, int32.numpy),
    int64: (-(2**63), 2**63 - 1, int64.numpy),
    float32: (-(2**53), 2**53, float32.numpy),
    float64: (-(2**53), 2**53, float64.numpy),
}
_PLAIN_FLOATS = {None: float32.numpy, float32: float32.numpy, float64: float64.numpy}

# TensorFlow reads Python values straight into these dtypes, and reaches the others by a cast.
_READ_DIRECTLY = {int32, int64, dtypes.uint64, dtypes.float16, float32, float64, complex128}


def aligned_empty(shape: Sequence[int], np_dtype: Any) -> Array:
    """Like `np.empty`, but the data starts on a cache line."""
    np_dtype = np.dtype(np_dtype)
    if np_dtype.hasobject:
        return np.empty(shape, np_dtype)
    raw = np.empty(math.prod(shape) * np_dtype.itemsize + _ALIGNMENT, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw))  # type: ignore[arg-type]
    return ndarray(shape, np_dtype, raw, -address % _ALIGNMENT)


def to_array(value: Any, dtype: DType | None = None, dtype_hint: DType | None = None) -> Array:
    """Returns a new C-contiguous array, as `tf.convert_to_tensor` would fill it.

    `dtype_hint` is used if there is no `dtype` and the value converts to it. Strings become `bytes` objects.
    """
    cls = type(value)
    wanted = dtype_hint if dtype is None else dtype
    if cls is float:
        if -_FLOAT32_MAX <= value <= _FLOAT32_MAX and wanted in _PLAIN_FLOATS:
            return np.array(value, _PLAIN_FLOATS[wanted])
    elif cls is int:
        plain = _PLAIN_INTS.get(wanted)
        if plain and plain[0] <= value <= plain[1]:
            return np.array(value, plain[2])
    elif cls is bool:
        if wanted is None or wanted is bool_:
            return np.array(value)
    elif (cls is list or cls is tuple) and value and (plain := _PLAIN_INTS.get(wanted)):
        low, high, storage = plain
        for item in value:
            if type(item) is not int or not low <= item <= high:
                break
        else:
            return np.array(value, storage)

    if dtype is None and dtype_hint is not None:
        try:
            return _convert(value, dtype_hint)
        except (TypeError, ValueError):
            pass
    return _convert(value, dtype)


def _convert(value: Any, dtype: DType | None) -> Array:
    if dtype is not None and not dtype.is_numpy_compatible:
        raise _wrong_dtype(value, dtype)
    if isinstance(value, TensorShape):
        return _from_shape(value, dtype)
    if isinstance(value, range) and not value:
        return np.empty(0, (dtype or int32).numpy)
    if hasattr(type(value), "__array__"):
        return _from_numpy(np.asarray(value), dtype)
    return _from_python(value, dtype)


def _wrong_dtype(value: Any, dtype: DType) -> TypeError:
    return TypeError(f"Cannot convert {reprlib.repr(value)} to a tensor of dtype {dtype.name}.")


def _from_shape(shape: TensorShape, dtype: DType | None) -> Array:
    if not shape.is_fully_defined():
        raise ValueError(f"Cannot convert a partially known TensorShape {shape} to a tensor.")
    if dtype not in (None, int32, int64):
        raise _wrong_dtype(shape, dtype)
    sizes = _narrowed(np.array(shape.as_tuple(), np.int64))
    if dtype is int32 and sizes.dtype != np.int32:
        raise ValueError(f"Cannot convert the TensorShape {shape} to int32: a dimension is too large.")
    return sizes if dtype is None else sizes.astype(dtype.numpy)


def _from_numpy(array: Array, dtype: DType | None) -> Array:
    """Arrays keep their dtype, and are cast to any other that is asked for."""
    if dtype is None:
        try:
            dtype = dtypes.from_numpy(array.dtype)
        except TypeError as error:
            raise ValueError(f"Failed to convert a NumPy array to a tensor: {error}") from None
    if dtype is string:
        return _strings(array.ravel().tolist()).reshape(array.shape)
    if array.dtype == dtype.numpy:
        return array.copy()
    return _cast(array, dtype)


def _cast(values: Any, dtype: DType) -> Array:
    try:
        with np.errstate(all="ignore"):
            return np.array(values, dtype.numpy, order="C")
    except OverflowError:
        raise ValueError(
            f"Cannot convert to a tensor: an integer is out of range for {dtype.name}."
        ) from None


def _strings(items: list[Any]) -> Array:
    result = np.empty(len(items), object)
    result[:] = [item if type(item) is bytes else _as_bytes(item) for item in items]
    return result


def _as_bytes(item: Any) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, bytes):
        return bytes(memoryview(item))
    raise ValueError(f"Cannot convert to a string tensor: found an element of type {type(item).__name__}.")


def _narrowed(integers: Array) -> Array:
    narrow = integers.astype(np.int32)
    return narrow if (narrow == integers).all() else integers


def _checked_float32(doubles: Array) -> Array:
    singles = _cast(doubles, float32)
    if np.count_nonzero(np.isinf(singles)) != np.count_nonzero(np.isinf(doubles)):
        raise ValueError("A Python float is out of range for float32. Pass dtype=float64 to keep it.")
    return singles


def _classify(cls: type) -> str:
    """NumPy's letter for a class of scalars, "[" for sequences, and "?" for anything else."""
    for kind, classes in (
        ("b", (bool, np.bool_)),
        ("i", (int, np.integer)),
        ("f", (float, np.floating)),
        ("c", (complex, np.complexfloating)),
        ("S", (str, bytes)),
    ):
        if issubclass(cls, classes):
            return kind
    if issubclass(cls, np.generic):
        return "f" if cls.__name__ == "bfloat16" else "?"
    return (
        "["
        if hasattr(cls, "__len__") and hasattr(cls, "__getitem__") and not issubclass(cls, Mapping)
        else "?"
    )


_kind: Callable[[type], str] = functools.lru_cache(maxsize=256)(_classify)


def _check_depth(value: Any) -> None:
    """Stops a list that contains itself before it is expanded."""
    for _ in range(_MAX_RANK + 1):
        if type(value) is ndarray or _kind(type(value)) != "[" or not len(value):
            return
        value = next(iter(value))
    raise ValueError(f"Cannot convert a sequence nested more than {_MAX_RANK} deep to a tensor.")


def _flatten(value: Any) -> tuple[list[int], Any, set[type]]:
    """Returns the shape of nested sequences, their scalars in order, and the classes of those."""
    shape: list[int] = []
    level = [value]
    _check_depth(value)
    while True:
        classes = set(map(type, level))
        if ndarray in classes:
            layouts = {(a.shape, a.dtype) for a in level} if len(classes) == 1 else ()
            if len(layouts) == 1 and level[0].dtype.kind in "biufc" and level[0].size:
                return [*shape, *level[0].shape], np.array(level).ravel(), {level[0].dtype.type}
            level = [item[()] if type(item) is ndarray else item for item in level]
            classes = set(map(type, level))
        nested = {_kind(cls) == "[" for cls in classes}
        if True not in nested:
            return shape, level, classes
        if False in nested or len(set(map(len, level))) > 1:
            raise ValueError("Can't convert non-rectangular Python sequence to Tensor.")
        shape.append(len(level[0]))
        level = list(itertools.chain.from_iterable(level))


def _from_python(value: Any, dtype: DType | None) -> Array:
    """The first scalar decides the family. Unlike arrays, Python values never lose their kind in a cast."""
    shape, scalars, classes = _flatten(value)
    if not classes:
        return np.empty(shape, (dtype or float32).numpy)
    kinds = set(map(_kind, classes))
    if "?" in kinds:
        culprit = next(item for item in scalars if _kind(type(item)) == "?")
        raise ValueError(
            f"Attempt to convert a value ({reprlib.repr(culprit)}) with an unsupported type "
            f"({type(culprit)}) to a Tensor."
        )
    result = _read_as(dtype, scalars, classes, kinds)
    if result is None:
        result = _read_inferred(scalars, kinds, float32 if dtype is None else float64)
        if dtype is not None and result.dtype != dtype.numpy:
            if not _may_cast(dtypes.from_numpy(result.dtype), dtype):
                raise _wrong_dtype(value, dtype)
            result = _cast(result, dtype)
    return result.reshape(shape)


def _read_as(dtype: DType | None, scalars: Any, classes: set[type], kinds: set[str]) -> Array | None:
    """Reads scalars straight into the dtype, where going by the inferred one would refuse or round them."""
    if dtype is None or dtype not in _READ_DIRECTLY or np.bool_ in classes:
        return None
    if dtype is dtypes.uint64 or dtype is int64:
        return _cast(scalars, dtype) if kinds <= set("bi") else None
    if dtype is int32:
        return _cast(scalars, int64).astype(np.int32) if kinds <= set("bi") else None
    return _cast(scalars, dtype) if kinds <= set("bifc" if dtype.is_complex else "bif") else None


def _read_inferred(scalars: Any, kinds: set[str], python_float: DType) -> Array:
    first = scalars[0]
    kind = _kind(type(first))
    if kinds == {"S"}:
        return _strings(scalars)
    if kinds == {"b"}:
        return np.array(scalars, bool_.numpy)
    if kind == "i" and kinds <= set("bi"):
        return _narrowed(_cast(scalars, int64))
    if kind in "if" and kinds <= set("bif"):
        if kind == "f" and isinstance(first, np.generic):
            return _cast(scalars, dtypes.from_numpy(first.dtype))
        doubles = _cast(scalars, float64)
        return _checked_float32(doubles) if python_float is float32 else doubles
    if kind == "c" and "S" not in kinds:
        return _cast(scalars, complex128)
    raise ValueError("Can't convert Python sequence with mixed types to Tensor.")


def _may_cast(source: DType, target: DType) -> bool:
    if source.is_integer:
        return target.is_numeric
    return (source.is_floating and target.is_floating) or (source.is_numeric and target.is_complex)
