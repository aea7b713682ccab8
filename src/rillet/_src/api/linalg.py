"""Matrix products and transposes."""

from __future__ import annotations

from typing import Any

from rillet._src.core import dtypes, errors
from rillet._src.core.convert import as_tensor
from rillet._src.core.tensor import Tensor
from rillet._src.ops import matmul as products
from rillet._src.ops import views


def matmul(
    a: Any,
    b: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    a_is_sparse: bool = False,
    b_is_sparse: bool = False,
    output_type: Any = None,
    grad_a: bool = False,
    grad_b: bool = False,
    name: str | None = None,
) -> Tensor:
    """Multiply matrices, broadcasting any batch dimensions. The `sparse` and `grad` flags are only hints."""
    dtype = None if output_type is None else dtypes.as_dtype(output_type)
    return products.matmul(a, b, transpose_a, transpose_b, adjoint_a, adjoint_b, dtype)


def matvec(
    a: Any,
    b: Any,
    transpose_a: bool = False,
    adjoint_a: bool = False,
    a_is_sparse: bool = False,
    b_is_sparse: bool = False,
    name: str | None = None,
) -> Tensor:
    """Multiply matrices by vectors, broadcasting any batch dimensions."""
    matrix = as_tensor(a)
    column = views.ExpandDims(as_tensor(b, hint=matrix.dtype), -1)
    product = products.matmul(matrix, column, transpose_a=transpose_a, adjoint_a=adjoint_a)
    result: Tensor = views.Squeeze(product, squeeze_dims=(-1,))
    return result


def matrix_transpose(a: Any, name: str | None = "matrix_transpose", conjugate: bool = False) -> Tensor:
    """Swap the last two axes."""
    matrix = as_tensor(a)
    if matrix.ndim in (0, 1):
        raise ValueError(f"matrix_transpose needs a tensor of rank at least 2, got shape {matrix.shape}.")
    if conjugate and matrix.dtype.is_complex:
        raise errors.UnimplementedError(
            None, None, f"matrix_transpose does not support conjugate=True for {matrix.dtype.name}."
        )
    return products.transposed(matrix)
