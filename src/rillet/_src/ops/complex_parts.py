"""Making complex numbers and taking them apart. Only NumPy computes on them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rillet._src.core.dims import BadType, Dims
from rillet._src.core.dtypes import DType
from rillet._src.core.op import Call, Op
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import Tensor
from rillet._src.ops import arithmetic, shapes
from rillet._src.ops.pointwise import batch_broadcasting, batch_same_shape, broadcast_shape


def _complex_rule(real: Spec, imag: Spec, Tout: DType) -> Dims | None:
    if Tout.real_dtype is not real.dtype:
        raise BadType(f"needs parts of {Tout.real_dtype.name} for {Tout.name}, got {real.dtype.name}")
    return broadcast_shape(real, imag)


def _complex_kernel(real: Array, imag: Array, Tout: DType) -> Array:
    result = np.empty(np.broadcast_shapes(real.shape, imag.shape), Tout.numpy)
    result.real, result.imag = real, imag  # `real + 1j * imag` would make NaN of an infinity
    return result


def _complex_vjp(call: Call, g: Tensor) -> list[Tensor | None]:
    return [
        shapes.sum_to(part(g, Tout=x.dtype), x) if needed else None
        for part, x, needed in zip((Real, Imag), call.inputs, call.needs, strict=True)
    ]


Complex: Op = Op(
    "Complex",
    "real: T, imag: T -> out: Tout; T: {float32, float64} = float32; Tout: {complex} = complex64",
    rule=_complex_rule,
    any_rank=True,
    kernel=_complex_kernel,
    vjp=_complex_vjp,
    batch=batch_broadcasting,
    linear=True,
)


def _part(name: str, kernel: Callable[[Array], Any], gradient: Callable[..., Any], linear: bool) -> Op:
    return Op(
        name,
        "input: T -> output: Tout; T: {complex} = complex64; Tout: {float32, float64} = float32",
        rule=arithmetic.real_part_rule,
        any_rank=True,
        kernel=lambda z, Tout: kernel(z),
        vjp=lambda call, g: [gradient(g, call.inputs[0])],
        batch=batch_same_shape,
        linear=linear,
    )


Real: Op = _part("Real", np.real, lambda g, z: Complex(g, 0, Tout=z.dtype), linear=True)
Imag: Op = _part("Imag", np.imag, lambda g, z: Complex(0, g, Tout=z.dtype), linear=True)
Angle = _part(
    "Angle",
    np.angle,
    lambda g, z: arithmetic.over(Complex(0, g, Tout=z.dtype), arithmetic.Conj(z)),
    linear=False,
)
