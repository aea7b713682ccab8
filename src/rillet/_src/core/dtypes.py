"""Element types. There is one `DType` object per type, so `is` compares them."""

from __future__ import annotations

from typing import Any

import numpy as np

# A graph marks a reference-typed edge by adding this to the type's number.
_REF_OFFSET = 100


class DType:
    """The type of a tensor's elements. `DType(x)` is `as_dtype(x)`."""

    __slots__ = (
        "as_datatype_enum",
        "is_bool",
        "is_complex",
        "is_floating",
        "is_integer",
        "is_numeric",
        "is_unsigned",
        "name",
        "numpy",
        "size",
    )

    name: str
    as_datatype_enum: int
    size: int
    is_bool: bool
    is_complex: bool
    is_floating: bool
    is_integer: bool
    is_numeric: bool
    is_unsigned: bool
    numpy: np.dtype[Any]
    """How the elements are stored: `object` for strings, resources and variants."""

    is_quantized = False

    def __new__(cls, type_enum: Any) -> DType:
        return as_dtype(type_enum)

    @property
    def base_dtype(self) -> DType:
        return self

    @property
    def real_dtype(self) -> DType:
        """The type of the real part."""
        return float32 if self is complex64 else float64 if self is complex128 else self

    @property
    def is_numpy_compatible(self) -> bool:
        return self is not resource and self is not variant

    @property
    def as_numpy_dtype(self) -> Any:
        """The NumPy scalar type, such as `np.float32`."""
        return object if self.numpy.hasobject else self.numpy.type

    @property
    def min(self) -> Any:
        """The lowest finite value."""
        return self._range("minimum").min

    @property
    def max(self) -> Any:
        """The highest finite value."""
        return self._range("maximum").max

    @property
    def limits(self) -> tuple[int, int]:
        """The intensity range of an image of this type, without its negative part."""
        if self.is_integer:
            return 0, self.max
        if self in (float32, float64, bool_):
            return 0, 1
        raise ValueError(f"{self.name} has no intensity limits.")

    def _range(self, bound: str) -> Any:
        if self.is_integer:
            return np.iinfo(self.numpy)
        if not self.is_floating:
            raise TypeError(f"Cannot find the {bound} value of {self.name}: it is not a real number type.")
        return np.finfo(self.numpy)

    def is_compatible_with(self, other: Any) -> bool:
        return self is as_dtype(other)

    def is_subtype_of(self, other: Any) -> bool:
        return self is other

    def most_specific_common_supertype(self, types: Any) -> DType | None:
        return self if all(self == other for other in types) else None

    def __eq__(self, other: object) -> bool:
        if isinstance(other, DType):
            return self is other
        try:
            return self is as_dtype(other)
        except TypeError:
            return False

    # Hashing by identity runs no Python code, and every op hashes its dtypes.
    __hash__ = object.__hash__

    def __int__(self) -> int:
        return self.as_datatype_enum

    def __repr__(self) -> str:
        return f"tf.{self.name}"

    def __str__(self) -> str:
        return f"<dtype: '{self.name}'>"

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


class _BFloat16(DType):
    """Its NumPy type comes from ml_dtypes, which is slow to import, so it is filled in on first use."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name != "numpy":
            raise AttributeError(f"'DType' object has no attribute {name!r}")
        import ml_dtypes

        self.numpy = np.dtype(ml_dtypes.bfloat16)
        return self.numpy

    def _range(self, bound: str) -> Any:
        import ml_dtypes

        return ml_dtypes.finfo(self.numpy)  # type: ignore[no-untyped-call]


class _NumpyTable(dict[np.dtype[Any], DType]):
    """Also answers for the NumPy types that cannot be listed ahead."""

    def __missing__(self, key: np.dtype[Any]) -> DType:
        if key.kind in "SUT":
            return string
        if key.name == "bfloat16":
            self[key] = bfloat16
            return bfloat16
        if not key.isnative:
            return self[key.newbyteorder("=")]
        raise TypeError(f"NumPy type {key.name} is not supported as a tensor's dtype.")


_BY_NUMPY = _NumpyTable()
_BY_KEY: dict[str | int | type, DType] = {}


def _define(name: str, number: int, kind: str, size: int, *aliases: str | type) -> DType:
    """Makes a type. `kind` is NumPy's letter for it."""
    dtype = object.__new__(_BFloat16 if name == "bfloat16" else DType)
    dtype.name = name
    dtype.as_datatype_enum = number
    dtype.size = size
    dtype.is_bool = kind == "b"
    dtype.is_complex = kind == "c"
    dtype.is_floating = kind == "f"
    dtype.is_integer = kind in "iu"
    dtype.is_numeric = kind in "iufc"
    dtype.is_unsigned = kind == "u"
    if name != "bfloat16":
        dtype.numpy = np.dtype(object if kind == "O" else name)
        _BY_NUMPY.setdefault(dtype.numpy, dtype)
    for key in (name, f"{name}_ref", number, number + _REF_OFFSET, *aliases):
        _BY_KEY[key] = dtype
    return dtype


float16 = _define("float16", 19, "f", 2, "half", "half_ref")
bfloat16 = _define("bfloat16", 14, "f", 2)
float32 = _define("float32", 1, "f", 4, "float", "float_ref", float)
float64 = _define("float64", 2, "f", 8, "double", "double_ref")
int8 = _define("int8", 6, "i", 1)
int16 = _define("int16", 5, "i", 2)
int32 = _define("int32", 3, "i", 4)
int64 = _define("int64", 9, "i", 8)
uint8 = _define("uint8", 4, "u", 1)
uint16 = _define("uint16", 17, "u", 2)
uint32 = _define("uint32", 22, "u", 4)
uint64 = _define("uint64", 23, "u", 8)
complex64 = _define("complex64", 8, "c", 8)
complex128 = _define("complex128", 18, "c", 16)
bool_ = _define("bool", 10, "b", 1)
string = _define("string", 7, "O", 0)
resource = _define("resource", 20, "O", 0)
variant = _define("variant", 21, "O", 0)

_REFUSED = {
    11: "qint8",
    12: "quint8",
    13: "qint32",
    15: "qint16",
    16: "quint16",
    24: "float8_e5m2",
    25: "float8_e4m3fn",
    26: "float8_e4m3fnuz",
    27: "float8_e4m3b11fnuz",
    28: "float8_e5m2fnuz",
    29: "int4",
    30: "uint4",
    31: "int2",
    32: "uint2",
    33: "float4_e2m1fn",
}

from_numpy = _BY_NUMPY.__getitem__
"""Returns the `DType` for an `np.dtype`. Arrays of objects hold strings."""


def as_dtype(type_value: Any) -> DType:
    """Returns the `DType` for a name, a `DataType` number, or a NumPy or Python type."""
    if isinstance(type_value, DType):
        return type_value
    if isinstance(type_value, np.dtype):
        return from_numpy(type_value)
    if isinstance(type_value, str | int | np.integer):
        key = type_value if isinstance(type_value, str) else int(type_value)
        if key in _BY_KEY:
            return _BY_KEY[key]
        for number, name in _REFUSED.items():
            if key in (name, f"{name}_ref", number, number + _REF_OFFSET):
                raise TypeError(f"The dtype {name} is not supported: there are no quantised or float8 types.")
    elif isinstance(type_value, type):
        if type_value in _BY_KEY:
            return _BY_KEY[type_value]
        # NumPy would read any other class as `object`.
        if issubclass(type_value, np.generic) or type_value in (bool, object):
            return _BY_KEY.setdefault(type_value, from_numpy(np.dtype(type_value)))
    elif isinstance(held := getattr(type_value, "dtype", None), np.dtype):
        return from_numpy(held)
    raise TypeError(f"Cannot convert {type_value!r} to a DType.")
