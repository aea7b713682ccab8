"""Ops that combine the elements along some axes."""

from __future__ import annotations

import functools
import math
import typing
from collections.abc import Callable, Sequence

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import UNKNOWN, BadInput, Dim, Dims, canonical_axis, equal, greatest, product, show
from rillet._src.core.dtypes import DType
from rillet._src.core.lowering import Combiner, Grid, Index, Lowering
from rillet._src.core.op import Call, Op, no_gradient
from rillet._src.core.scalar import Scalar, select, working_dtype
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import Tensor
from rillet._src.ops import arithmetic, creation, logic, shapes, views

_NATIVE_SIZE = 1 << 17
"""From this many elements, an eager call is worth compiling."""
_SHORT_SUM = 128
"""NumPy adds rows one after another, so longer sums get a wider accumulator."""


def converted(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else arithmetic.Cast(x, DstT=dtype)


def widened(x: Tensor) -> Tensor:
    """`x` in the dtype to compute in, so that a formula rounds to half precision only once."""
    return converted(x, working_dtype(x.dtype))


def _is_large(x: Spec, axes: Spec, **attrs: typing.Any) -> bool:
    return x.size >= _NATIVE_SIZE


def _positions(axes: Dims, rank: int) -> list[int]:
    positions = sorted(canonical_axis(axis, rank) for axis in axes)
    if len(set(positions)) < len(positions):
        raise BadInput(f"needs axes without a duplicate, got {show(axes)} for rank {rank}")
    return positions


def _reduced_dims(x: Spec, axes: Spec, keep_dims: bool) -> Dims | None:
    given = axes.integers()
    if given is None or UNKNOWN in given:
        if keep_dims:
            return tuple(1 if size == 1 else UNKNOWN for size in x.dims)
        return None if given is None else (UNKNOWN,) * (x.rank - len(given))
    positions = _positions(given, x.rank)
    if keep_dims:
        return tuple(1 if axis in positions else size for axis, size in enumerate(x.dims))
    return tuple(size for axis, size in enumerate(x.dims) if axis not in positions)


# Kernels

_add: Callable[..., Array] = np.add.reduce


def _is_half(x: Array) -> bool:
    return x.itemsize == 2 and x.dtype.kind not in "iu"


def _bound(dtype: DType, highest: bool) -> float:
    """The value that no element passes."""
    if dtype.is_floating:
        return math.inf if highest else -math.inf
    return highest if dtype.is_bool else int(dtype.max if highest else dtype.min)


def _total(x: Array, axis: tuple[int, ...], keep_dims: bool) -> Array:
    """The sum, in a dtype that may be wider than that of `x`."""
    dtype = np.dtype(np.float32) if _is_half(x) else x.dtype
    if x.size > _SHORT_SUM and dtype.kind in "fc" and math.prod([x.shape[a] for a in axis]) > _SHORT_SUM:
        dtype = np.promote_types(dtype, np.float64)
    return _add(x, axis, dtype, keepdims=keep_dims)


def _sum(x: Array, axes: Array, keep_dims: bool) -> Array:
    return np.asarray(_total(x, tuple(axes.ravel().tolist()), keep_dims), x.dtype)


def _mean(x: Array, axes: Array, keep_dims: bool) -> Array:
    axis = tuple(axes.ravel().tolist())
    count = math.prod([x.shape[a] for a in axis])
    if x.dtype.kind not in "iu":
        return np.asarray(_total(x, axis, keep_dims) / count, x.dtype)
    total = _add(x, axis, f"{x.dtype.kind}8", keepdims=keep_dims)
    count = max(count, 1)
    return np.asarray((total - np.fmod(total, count)) // count).astype(x.dtype)  # towards zero


def _by_ufunc(ufunc: typing.Any) -> Callable[..., Array]:
    def kernel(x: Array, axes: Array, keep_dims: bool) -> Array:
        axis = tuple(axes.ravel().tolist())
        dtype = np.float32 if _is_half(x) else x.dtype
        if x.size or ufunc.identity is not None:
            return np.asarray(ufunc.reduce(x, axis, dtype, keepdims=keep_dims), x.dtype)
        start = _bound(dtypes.from_numpy(x.dtype), highest=ufunc is np.minimum)
        return np.asarray(ufunc.reduce(x, axis, dtype, keepdims=keep_dims, initial=start), x.dtype)

    return kernel


# Lowerings


def _combine(
    L: Lowering, how: Combiner, x: Grid, positions: list[int], term: Callable[[Scalar], Scalar]
) -> Grid:
    """`term(element)` combined along the axes at `positions`, in the shape of the output."""

    def read(index: Index, inner: Index) -> Scalar:
        return term(x[_source(index, inner, positions, len(x.dims))])

    return L.reduce(how, L.dims, tuple(x.dims[axis] for axis in positions), read)


def _source(index: Index, inner: Index, positions: Sequence[int], rank: int) -> list[Dim]:
    """The index into the input, from one into the output (with or without the reduced axes)."""
    source = list(index)
    replaced = len(index) == rank
    for axis, at in zip(positions, inner, strict=True):
        source[axis : axis + replaced] = [at]
    return source


def _lower_by(how: Combiner) -> Callable[..., Grid]:
    def lower(L: Lowering, x: Grid, axes: Grid, keep_dims: bool) -> Grid:
        positions = _positions(axes.integers(), len(x.dims))
        return _combine(L, how, x, positions, lambda element: element) if positions else x

    return lower


def _lower_mean(L: Lowering, x: Grid, axes: Grid, keep_dims: bool) -> Grid:
    positions = _positions(axes.integers(), len(x.dims))
    if not positions:
        return x
    count, dtype = product(x.dims[axis] for axis in positions), working_dtype(x.dtype)
    if dtype.is_integer:
        count, dtype = greatest(count, 1), dtypes.uint64 if dtype.is_unsigned else dtypes.int64
    total = _combine(L, "add", x, positions, lambda element: element.cast(dtype))
    return L.map(L.dims, lambda i: (total[i] / L.number(count, dtype)).cast(x.dtype))


# Derivatives


class _Reduced:
    """The axes of one call, as its derivative needs them. No op is emitted for what is known statically."""

    def __init__(self, call: Call) -> None:
        self.x, self.axes = call.inputs
        self._keep_dims = call.attrs["keep_dims"]
        extents, given = self.x._spec.extents, self.axes._spec.constant
        known = extents is not None and given is not None
        self._positions = _positions(self.axes._spec.integers() or (), self.x._spec.rank) if known else None

    @functools.cached_property
    def _mask(self) -> Tensor:
        """For each axis of the input, whether it is reduced."""
        rank = shapes.rank_of(self.x)
        axes = views.Reshape(converted(self.axes, dtypes.int32), [-1, 1])
        matches = logic.Equal(logic.SelectV2(axes < 0, axes + rank, axes), creation.Range(0, rank, 1))
        return as_tensor(Any(matches, 0))

    def aligned(self, y: Tensor) -> Tensor:
        """Something of the output's shape, made to broadcast against the input."""
        if self._keep_dims:
            return y
        if self._positions is None:
            return as_tensor(views.Reshape(y, logic.SelectV2(self._mask, 1, shapes.shape_of(self.x))))
        if self._positions != list(range(len(self._positions))):
            for axis in self._positions:
                y = views.ExpandDims(y, axis)
        return y

    def spread(self, y: Tensor) -> Tensor:
        return as_tensor(views.BroadcastTo(self.aligned(y), shapes.shape_of(self.x)))

    def count(self, dtype: DType) -> Tensor:
        """How many elements go into each result, or 1 for none."""
        count: typing.Any
        if self._positions is None:
            count = Prod(logic.SelectV2(self._mask, shapes.shape_of(self.x), 1), 0)
        else:
            count = math.prod(shapes.extent(self.x, axis) for axis in self._positions)
        if isinstance(count, Tensor):
            return converted(arithmetic.Maximum(count, 1), dtype)
        return as_tensor(max(count, 1), dtype)


def _sum_vjp(call: Call, upstream: Tensor) -> list[Tensor | None]:
    return [_Reduced(call).spread(upstream), None]


def _mean_vjp(call: Call, upstream: Tensor) -> list[Tensor | None]:
    reduced, wide = _Reduced(call), widened(upstream)
    return [reduced.spread(converted(wide / reduced.count(wide.dtype), upstream.dtype)), None]


def _extreme_vjp(call: Call, upstream: Tensor) -> list[Tensor | None]:
    reduced, wide = _Reduced(call), widened(upstream)
    chosen = converted(logic.Equal(reduced.x, reduced.aligned(call.outputs[0])), wide.dtype)
    share = chosen / Sum(chosen, reduced.axes, keep_dims=True)
    return [converted(arithmetic.times(reduced.aligned(wide), share), upstream.dtype), None]


def _prod_vjp(call: Call, upstream: Tensor) -> list[Tensor | None]:
    """Each element's gradient is the product of the others.

    That is the whole product divided by the element, once those that cannot be divided out (zero, infinity,
    NaN) are set apart. Double precision keeps a whole product in range where the quotient is.
    """
    reduced = _Reduced(call)
    x = converted(reduced.x, dtypes.complex128 if upstream.dtype.is_complex else dtypes.float64)

    def along(op: Op, terms: Tensor) -> Tensor:
        return as_tensor(op(terms, reduced.axes, keep_dims=True))

    ratio = x / x
    apart = logic.NotEqual(ratio, ratio)
    ordinary = logic.SelectV2(apart, 1, x)
    count = along(Sum, converted(apart, dtypes.int32))
    all_apart = along(Prod, logic.SelectV2(apart, x, 1))
    # Of two zeros, each needs the other as a variable, or the second derivative would be lost.
    partner = along(Sum, logic.SelectV2(apart, x, 0)) - x
    others_apart = logic.SelectV2(
        apart & (count <= 2), logic.SelectV2(logic.Equal(count, 1), 1, partner), all_apart
    )
    others = converted(along(Prod, ordinary) / ordinary * others_apart, upstream.dtype)
    slope = arithmetic.Conj(others) if x.dtype.is_complex else others
    return [arithmetic.times(reduced.aligned(upstream), slope), None]


def _reduction(name: str, types: str, **parts: typing.Any) -> Op:
    element, type_attr = ("bool", "") if types == "bool" else ("T", f"T: {{{types}}}; ")
    return Op(
        name,
        f"input: {element}, reduction_indices: Tidx -> output: {element}; "
        f"keep_dims: bool = False; {type_attr}Tidx: {{index}} = int32",
        rule=_reduced_dims,
        static=("reduction_indices",),
        native=_is_large,
        batch=lambda B, x, axes, **attrs: B.along(x, axes),
        **parts,
    )


Sum = _reduction(
    "Sum", "numbertype", kernel=_sum, symbolic=True, lower=_lower_by("add"), vjp=_sum_vjp, linear=True
)
Mean = _reduction("Mean", "numbertype", kernel=_mean, lower=_lower_mean, vjp=_mean_vjp, linear=True)
Prod: Op = _reduction(
    "Prod", "numbertype", kernel=_by_ufunc(np.multiply), symbolic=True, lower=_lower_by("mul"), vjp=_prod_vjp
)
Max = _reduction(
    "Max", "realnumbertype", kernel=_by_ufunc(np.maximum), lower=_lower_by("max"), vjp=_extreme_vjp
)
Min = _reduction(
    "Min", "realnumbertype", kernel=_by_ufunc(np.minimum), lower=_lower_by("min"), vjp=_extreme_vjp
)
All = _reduction("All", "bool", kernel=_by_ufunc(np.logical_and), lower=_lower_by("and"), vjp=no_gradient)
Any = _reduction("Any", "bool", kernel=_by_ufunc(np.logical_or), lower=_lower_by("or"), vjp=no_gradient)


# The position of an extreme. The first of equals wins, and a NaN loses to everything.


def _searched_dims(x: Spec, axis: Spec, output_type: DType) -> Dims | None:
    axis.with_rank(0, "dimension")
    (given,) = axis.integers() or (UNKNOWN,)
    if given is not UNKNOWN:
        length = x.dims[canonical_axis(given, x.rank)]
        if equal(length, 0):
            raise BadInput(f"needs an axis that is not empty, got axis {given} of shape {show(x.dims)}")
    return _reduced_dims(x, axis, keep_dims=False)


def _search(name: str, largest: bool, index_types: str, output_types: str) -> Op:
    def kernel(x: Array, axis: Array, output_type: DType) -> Array:
        if x.dtype.kind not in "iub":
            wide = x.astype(np.float32) if _is_half(x) else x
            x = np.fmax(wide, -np.inf) if largest else np.fmin(wide, np.inf)
        found = x.argmax(int(axis)) if largest else x.argmin(int(axis))
        return np.asarray(found).astype(output_type.numpy, copy=False)

    def key(element: Scalar) -> Scalar:
        if not element.dtype.is_floating:
            return element.cast(dtypes.int32) if element.dtype.is_bool else element
        element, worst = element.widened(), _bound(element.dtype, highest=not largest)
        return select(element > worst if largest else element < worst, element, worst)

    def lower(L: Lowering, x: Grid, axis: Grid, output_type: DType) -> Grid:
        positions = _positions(axis.integers(), len(x.dims))
        length = x.dims[positions[0]]
        dtype = dtypes.int32 if length <= dtypes.int32.max else dtypes.int64
        best = _combine(L, "max" if largest else "min", x, positions, key)

        def candidate(index: Index, inner: Index) -> Scalar:
            element = key(x[_source(index, inner, positions, len(x.dims))])
            return select(element.equal(best[index]), L.number(inner[0], dtype), int(dtype.max))

        first = L.reduce("min", L.dims, (length,), candidate)
        return L.map(L.dims, lambda index: first[index].cast(output_type))

    return Op(
        name,
        "input: T, dimension: Tidx -> output: output_type; T: {realnumbertype, bool}; "
        f"Tidx: {{{index_types}}} = int32; output_type: {{{output_types}}} = int64",
        rule=_searched_dims,
        static=("dimension",),
        kernel=kernel,
        lower=lower,
        native=_is_large,
        vjp=no_gradient,
        batch=lambda B, x, axes, **attrs: B.along(x, axes),
    )


ArgMax = _search("ArgMax", True, "int16, index", "int16, uint16, index")
ArgMin = _search("ArgMin", False, "index", "index")
