"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import UNKNOWN, BadInput, Dim, Dims, broadcast, differ, equal, merge, product, show
from rillet._src.core.dtypes import DType
from rillet._src.core.lowering import Grid, Index, Lowering
from rillet._src.core.op import Call, Op
from rillet._src.core.scalar import working_dtype
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import Tensor
from rillet._src.ops import arithmetic, creation, joining, shapes, views

if TYPE_CHECKING:
    from rillet._src.ops.batch import Batch

_NATIVE_FROM = 64**3
"""The number of multiply-adds from which an eager product is compiled."""


def _swapped(dims: Sequence[Dim], swap: bool) -> Dims:
    return (*dims[:-2], dims[-1], dims[-2]) if swap else tuple(dims)


def _matrix_dims(a: Dims, b: Dims, swap_a: bool, swap_b: bool) -> Dims:
    """The rows and columns of a product."""
    if len(a) < 2 or len(b) < 2:
        raise BadInput(f"needs operands of rank at least 2, got shapes {show(a)} and {show(b)}")
    rows, inner_a = _swapped(a, swap_a)[-2:]
    inner_b, columns = _swapped(b, swap_b)[-2:]
    if differ(inner_a, inner_b):
        raise BadInput(
            f"needs equal inner dimensions, got {inner_a} and {inner_b} from shapes {show(a)} and {show(b)}"
        )
    return rows, columns


def _multiply(a: Array, b: Array) -> Array:
    dtype = dtypes.from_numpy(a.dtype)
    wide = working_dtype(dtype)
    return a @ b if wide is dtype else (a.astype(wide.numpy) @ b.astype(wide.numpy)).astype(a.dtype)


def _is_large(a: Spec, b: Spec, swap_a: bool, swap_b: bool) -> bool:
    left, right = _swapped(a.dims, swap_a), _swapped(b.dims, swap_b)
    work = product((*broadcast(left[:-2], right[:-2]), *left[-2:], right[-1]))
    return a.dtype in (dtypes.float32, dtypes.float64) and work >= _NATIVE_FROM


def _lower(L: Lowering, a: Grid, b: Grid, swap_a: bool, swap_b: bool) -> Grid:
    def batch(operand: Grid, index: Index) -> list[Dim]:
        skipped = len(index) - len(operand.dims)
        return [
            index[axis] if size == L.dims[axis] or not equal(size, 1) else 0
            for axis, size in enumerate(operand.dims[:-2], skipped)
        ]

    return L.contract(
        L.dims,
        (_swapped(a.dims, swap_a)[-1],),
        (a, lambda index, inner: _swapped((*batch(a, index), index[-2], inner[0]), swap_a)),
        (b, lambda index, inner: _swapped((*batch(b, index), inner[0], index[-1]), swap_b)),
    )


def _gradients(call: Call, upstream: Tensor, swap_a: bool, swap_b: bool, multiply: Any) -> list[Any]:
    """Both gradients, before any batch is summed. `multiply` takes two operands and whether to swap each."""
    a, b = call.inputs
    for_a = (b, upstream, swap_b, True) if swap_a else (upstream, b, False, not swap_b)
    for_b = (upstream, a, True, swap_a) if swap_b else (a, upstream, not swap_a, False)
    return [
        multiply(*operands) if needed else None
        for operands, needed in zip((for_a, for_b), call.needs, strict=True)
    ]


def _plain(a: Tensor, b: Tensor, swap_a: bool, swap_b: bool) -> Tensor:
    # A call with no attributes is the quickest to dispatch.
    result: Tensor = (
        MatMul(a, b, transpose_a=swap_a, transpose_b=swap_b) if swap_a or swap_b else MatMul(a, b)
    )
    return result


def _batched(a: Tensor, b: Tensor, swap_a: bool, swap_b: bool) -> Tensor:
    result: Tensor = BatchMatMulV2(a, b, adj_x=swap_a, adj_y=swap_b)
    return result


def _plain_vjp(call: Call, upstream: Tensor) -> list[Tensor | None]:
    swaps = call.attrs["transpose_a"], call.attrs["transpose_b"]
    if not upstream.dtype.is_complex:
        return _gradients(call, upstream, *swaps, _plain)
    # A complex gradient needs adjoints, which only the batched op has.
    operands = [transposed(x) if swap else x for x, swap in zip(call.inputs, swaps, strict=True)]
    gradients = _gradients(call._replace(inputs=operands), upstream, False, False, _batched)
    return [transposed(g) if swap and g is not None else g for g, swap in zip(gradients, swaps, strict=True)]


def _rows_product(rows: Tensor, matrix: Tensor, swap_rows: bool, swap_matrix: bool) -> Tensor:
    """Any number of matrices times one, as a single product."""
    rows = transposed(rows) if swap_rows else rows
    *outer, inner = (shapes.extent(rows, axis) for axis in range(rows._spec.rank))
    flat = matmul(views.Reshape(rows, [math.prod(outer), inner]), matrix, transpose_b=swap_matrix)
    return as_tensor(views.Reshape(flat, [*outer, shapes.extent(flat, 1)]))


def _batch(B: Batch, a: Tensor, b: Tensor, swap_a: bool, swap_b: bool, conjugates: bool) -> Tensor:
    left, right = (B.aligned(x, B.outputs[0].rank) for x in (a, b))
    if conjugates and a.dtype.is_complex:
        left, right = arithmetic.Conj(left) if swap_a else left, arithmetic.Conj(right) if swap_b else right
    if right.ndim == 2:
        return _rows_product(left, right, swap_a, swap_b)
    if left.ndim == 2:
        return transposed(_rows_product(right, left, not swap_b, not swap_a))
    if _swapped(a._spec.dims, swap_a)[-1] == _swapped(b._spec.dims, swap_b)[-2] == 1:
        # Outer products, as in per-example gradients: as a pointwise op they fuse into what reads them.
        return (transposed(left) if swap_a else left) * (transposed(right) if swap_b else right)
    return matmul(left, right, swap_a, swap_b)


MatMul = Op(
    "MatMul",
    "a: T, b: T -> product: T; transpose_a: bool = False; transpose_b: bool = False;"
    "T: {inexact, index, uint8, uint16, uint32, uint64}; grad_a: bool = False; grad_b: bool = False",
    rule=lambda a, b, transpose_a, transpose_b, **hints: _matrix_dims(
        a.with_rank(2, "a"), b.with_rank(2, "b"), transpose_a, transpose_b
    ),
    any_rank=True,
    kernel=lambda a, b, transpose_a, transpose_b, **hints: _multiply(
        a.T if transpose_a else a, b.T if transpose_b else b
    ),
    native=lambda a, b, transpose_a, transpose_b, **hints: _is_large(a, b, transpose_a, transpose_b),
    lower=lambda L, a, b, transpose_a, transpose_b, **hints: _lower(L, a, b, transpose_a, transpose_b),
    vjp=_plain_vjp,
    batch=lambda B, a, b, transpose_a, transpose_b, **hints: _batch(B, a, b, transpose_a, transpose_b, False),
    multilinear=True,
)


def _same_batch_rule(x: Spec, y: Spec, adj_x: bool, adj_y: bool, **hints: bool) -> Dims:
    matrix = _matrix_dims(x.dims, y.dims, adj_x, adj_y)
    pairs = zip(x.dims[:-2], y.with_rank(x.rank, "y")[:-2], strict=True)
    return (*(merge(a, b, "batch dimensions") for a, b in pairs), *matrix)


def _broadcast_rule(x: Spec, y: Spec, adj_x: bool, adj_y: bool, **hints: Any) -> Dims:
    matrix = _matrix_dims(x.dims, y.dims, adj_x, adj_y)
    return (*broadcast(x.dims[:-2], y.dims[:-2]), *matrix)


def _adjoint(matrices: Array) -> Array:
    return matrices.mT.conj() if matrices.dtype.kind == "c" else matrices.mT


def _batched_kernel(x: Array, y: Array, adj_x: bool, adj_y: bool, **hints: bool) -> Array:
    return _multiply(_adjoint(x) if adj_x else x, _adjoint(y) if adj_y else y)


def _batched_vjp(call: Call, upstream: Tensor) -> list[Tensor | None]:
    x, y = call.inputs
    adj_x, adj_y = call.attrs["adj_x"], call.attrs["adj_y"]
    rank = x.ndim
    # One matrix shared by the whole batch gets its gradient from one product over all the rows.
    shared = y.ndim == 2 and rank is not None and not adj_x and not x.dtype.is_complex
    needs = call.needs[0], call.needs[1] and not shared
    gradients = _gradients(call._replace(needs=needs), upstream, adj_x, adj_y, _batched)
    for_x, for_y = (
        None if g is None else _sum_batch(g, like) for g, like in zip(gradients, (x, y), strict=True)
    )
    if shared and call.needs[1]:
        rows = math.prod(shapes.extent(x, axis) for axis in range((rank or 0) - 1))
        left, right = (views.Reshape(t, [rows, shapes.extent(t, -1)]) for t in (x, upstream))
        for_y = _plain(right, left, True, False) if adj_y else _plain(left, right, True, False)
    return [for_x, for_y]


def _sum_batch(gradient: Tensor, operand: Tensor) -> Tensor:
    """Undo broadcasting, which only batch dimensions take part in."""
    ours, theirs = gradient._spec.extents, operand._spec.extents
    if ours is not None and theirs is not None and ours[:-2] == theirs[:-2] and UNKNOWN not in ours[:-2]:
        return gradient
    return shapes.sum_to(gradient, operand)


_BATCH_ATTRS = "adj_x: bool = False; adj_y: bool = False; grad_x: bool = False; grad_y: bool = False"


def _batched_op(name: str, types: str, rule: Any) -> Op:
    return Op(
        name,
        f"x: T, y: T -> output: T; T: {{{types}}}; {_BATCH_ATTRS}",
        rule=rule,
        kernel=_batched_kernel,
        native=lambda x, y, adj_x, adj_y, **hints: _is_large(x, y, adj_x, adj_y),
        lower=lambda L, x, y, adj_x, adj_y, **hints: _lower(L, x, y, adj_x, adj_y),
        vjp=_batched_vjp,
        batch=lambda B, x, y, adj_x, adj_y, **hints: _batch(B, x, y, adj_x, adj_y, True),
        multilinear=True,
    )


BatchMatMul = _batched_op("BatchMatMul", "inexact, index", _same_batch_rule)
BatchMatMulV2 = _batched_op(
    "BatchMatMulV2", "inexact, index, int16, uint8, uint16, uint32, uint64", _broadcast_rule
)


def _widening_formula(x: Tensor, y: Tensor, Tout: DType, **attrs: bool) -> Any:
    return BatchMatMulV2(*(t if t.dtype is Tout else arithmetic.Cast(t, DstT=Tout) for t in (x, y)), **attrs)


BatchMatMulV3 = Op(
    "BatchMatMulV3",
    "x: Ta, y: Tb -> output: Tout; Ta: {inexact, signed, uint8}; Tb: {inexact, signed, uint8};"
    f"Tout: {{inexact, int16, index}}; {_BATCH_ATTRS}",
    rule=_broadcast_rule,
    formula=_widening_formula,
)


def transposed(x: Tensor) -> Tensor:
    """`x` with its last two axes swapped."""
    rank = x.ndim
    order: Any
    if rank is None:
        last = shapes.Rank(x) - 1
        order = joining.ConcatV2([creation.Range(0, last - 1, 1), [last, last - 1]], 0)
    else:
        order = _swapped(range(rank), True)
    result: Tensor = views.Transpose(x, order)
    return result


def matmul(
    a: Any,
    b: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    output_type: DType | None = None,
) -> Tensor:
    """The product of two matrices or batches of them, by the simplest op that can compute it."""
    if (transpose_a and adjoint_a) or (transpose_b and adjoint_b):
        raise ValueError("matmul can transpose an operand or take its adjoint, but was asked for both.")
    left = as_tensor(a)
    right = as_tensor(b, hint=left.dtype)
    ranks = left.ndim, right.ndim
    if 0 in ranks or 1 in ranks:
        raise ValueError(
            f"matmul needs operands of rank at least 2, got shapes {left.shape} and {right.shape}. "
            "For a vector, use tf.linalg.matvec or add an axis."
        )
    widens = output_type is not None and not (left.dtype is right.dtype is output_type)
    is_complex = left.dtype.is_complex or right.dtype.is_complex
    swap_a, swap_b = bool(transpose_a or adjoint_a), bool(transpose_b or adjoint_b)
    if ranks == (2, 2) and not widens and not (is_complex and (adjoint_a or adjoint_b)):
        return _plain(left, right, swap_a, swap_b)
    if is_complex:  # the batched ops conjugate whatever they swap
        left, right = transposed(left) if transpose_a else left, transposed(right) if transpose_b else right
        swap_a, swap_b = bool(adjoint_a), bool(adjoint_b)
    if not widens:
        return _batched(left, right, swap_a, swap_b)
    result: Tensor = BatchMatMulV3(left, right, Tout=output_type, adj_x=swap_a, adj_y=swap_b)
    return result
