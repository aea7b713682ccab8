"""TensorFlow's functions on the parts of complex numbers. A real number has an imaginary part of 0."""

from __future__ import annotations

import math
from typing import Any

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.tensor import Tensor
from rillet._src.ops import arithmetic, complex_parts, creation, logic


def complex(real: Any, imag: Any, name: str | None = None) -> Tensor:
    """`real + imag * 1j`."""
    x = as_tensor(real)
    y = as_tensor(imag, hint=x.dtype)
    if x.dtype is not y.dtype or x.dtype not in (dtypes.float32, dtypes.float64):
        raise TypeError(
            f"complex needs two parts of float32 or of float64, got {x.dtype.name} and {y.dtype.name}."
        )
    dtype = dtypes.complex64 if x.dtype is dtypes.float32 else dtypes.complex128
    return as_tensor(complex_parts.Complex(x, y, Tout=dtype))


def _number(value: Any, function: str) -> Tensor:
    x = as_tensor(value)
    if not x.dtype.is_numeric:
        raise TypeError(f"{function} needs numbers, got {x.dtype.name}.")
    return x


def real(input: Any, name: str | None = None) -> Tensor:
    """The real part."""
    x = _number(input, "real")
    return complex_parts.Real(x, Tout=x.dtype.real_dtype) if x.dtype.is_complex else x


def imag(input: Any, name: str | None = None) -> Tensor:
    """The imaginary part."""
    x = _number(input, "imag")
    return as_tensor(
        complex_parts.Imag(x, Tout=x.dtype.real_dtype) if x.dtype.is_complex else creation.ZerosLike(x)
    )


def angle(input: Any, name: str | None = None) -> Tensor:
    """The argument in radians, from -pi to pi."""
    x = as_tensor(input)
    if x.dtype.is_complex:
        return as_tensor(complex_parts.Angle(x, Tout=x.dtype.real_dtype))
    if not x.dtype.is_floating:
        raise TypeError(f"angle needs floating-point or complex numbers, got {x.dtype.name}.")
    return as_tensor(logic.SelectV2(x < 0, as_tensor(math.pi, x.dtype), 0))


def conj(x: Any, name: str | None = None) -> Tensor:
    """The complex conjugate."""
    z = _number(x, "conj")
    return arithmetic.Conj(z) if z.dtype.is_complex else z
