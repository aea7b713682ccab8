"""The family of ops that work element by element.

One formula on elements gives such an op its lowering. Written with the functions here, which take arrays as
well, it is the NumPy kernel too. One partial per input gives the derivative.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from rillet._src.core import dims, table
from rillet._src.core.dims import BadInput, Dims
from rillet._src.core.lowering import Grid, Index, Lowering
from rillet._src.core.op import Call, Op
from rillet._src.core.scalar import Scalar, select, working_dtype
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import Tensor

if TYPE_CHECKING:
    from rillet._src.ops.batch import Batch

Formula: TypeAlias = Callable[..., Any]
Partials: TypeAlias = Sequence[Callable[..., Tensor] | None]

LARGE = 1 << 16
"""From this many elements, an eager call that NumPy is slow at repays its compilation."""


def unary(types: str) -> str:
    return f"x: T -> y: T; T: {{{types}}}"


def binary(types: str) -> str:
    return f"x: T, y: T -> z: T; T: {{{types}}}"


def either(on_elements: Formula, on_arrays: Formula) -> Formula:
    """One function for formulas, from its two implementations."""
    return lambda first, *rest: (on_elements if isinstance(first, Scalar) else on_arrays)(first, *rest)


choose = either(select, np.where)
equal = either(Scalar.equal, np.equal)
not_equal = either(Scalar.not_equal, np.not_equal)
copysign = either(Scalar.copysign, np.copysign)
remainder = either(Scalar.remainder, np.fmod)
floor = either(Scalar.floor, np.floor)


def is_integer(x: Scalar | Array) -> bool:
    return x.dtype.is_integer if isinstance(x, Scalar) else x.dtype.kind in "iu"


class Guard(NamedTuple):
    """The integers that an op refuses as its second input."""

    refuses: Formula
    message: str

    def check(self, values: Array) -> None:
        if self.refuses(values).any():
            raise BadInput(self.message)

    def lower(self, lowering: Lowering, values: Grid) -> None:
        if all(size == 1 for size in values.dims):
            known = values[(0,) * len(values.dims)].known
            if known is not None and not self.refuses(known):
                return
        lowering.check(values.dims, lambda index: self.refuses(values[index]), [values], self.check)


def broadcast_shape(*inputs: Spec, **attrs: Any) -> Dims | None:
    if any(spec.extents is None for spec in inputs):
        return None
    return dims.broadcast(*(spec.dims for spec in inputs))


def same_shape(*inputs: Spec, **attrs: Any) -> Dims | None:
    """The rule of an op that does not broadcast."""
    shapes = [spec.extents for spec in inputs if spec.extents is not None]
    if not shapes:
        return None
    for shape in shapes:
        if len(shape) != len(shapes[0]) or any(map(dims.differ, shape, shapes[0])):
            raise BadInput(f"needs inputs of one shape, got {dims.show(shapes[0])} and {dims.show(shape)}")
    merge = functools.partial(dims.merge, what="the inputs' extents")
    return tuple(functools.reduce(merge, sizes) for sizes in zip(*shapes, strict=True))


def is_large(*inputs: Spec, **attrs: Any) -> bool:
    return any(spec.size >= LARGE for spec in inputs)


def _outruns_ufunc(*inputs: Spec, **attrs: Any) -> bool:
    """NumPy has one thread, and no vector loops for the 16-bit floats."""
    is_narrow = working_dtype(inputs[0].dtype) is not inputs[0].dtype
    return any(spec.size >= (LARGE if is_narrow else 2 * LARGE) for spec in inputs)


def rounded_once(formula: Formula) -> Formula:
    """A kernel that runs `formula` in float32 where its inputs are 16-bit floats."""

    def kernel(*arrays: Array, **attrs: Any) -> Any:
        stored = arrays[0].dtype
        if stored.itemsize != 2 or stored.kind in "iu":
            return formula(*arrays, **attrs)
        return formula(*[array.astype(np.float32) for array in arrays], **attrs).astype(stored)

    return kernel


def _guarded(kernel: Formula, guard: Guard) -> Formula:
    def checked(x: Array, y: Array) -> Any:
        if is_integer(y):
            if not x.size:
                return np.empty(np.broadcast_shapes(x.shape, y.shape), x.dtype)
            guard.check(y)
        return kernel(x, y)

    return checked


def lower_formula(formula: Formula, guard: Guard | None = None) -> Callable[..., Grid]:
    def lower(lowering: Lowering, *inputs: Grid, **attrs: Any) -> Grid:
        dtype = lowering.outputs[0].dtype
        if guard is not None and dtype.is_integer:
            guard.lower(lowering, inputs[1])

        def element(index: Index) -> Scalar:
            result: Scalar = formula(*(grid.broadcast_at(index).widened() for grid in inputs), **attrs)
            return result.cast(dtype)

        return lowering.map(lowering.dims, element)

    return lower


def vjp_from(partials: Partials, broadcasts: bool) -> Callable[[Call, Tensor], list[Tensor | None]]:
    def vjp(call: Call, upstream: Tensor) -> list[Tensor | None]:
        from rillet._src.ops import shapes  # a program that never differentiates does not load it

        gradients: list[Tensor | None] = []
        for partial, needed, source in zip(partials, call.needs, call.inputs, strict=True):
            if partial is None or not needed:
                gradients.append(None)
                continue
            if source.dtype.is_complex:  # the gradient is upstream times the conjugate of the partial
                conj = table.lookup("Conj")
                gradient = conj(partial(conj(upstream), *call.inputs, *call.outputs, **call.attrs))
            else:
                gradient = partial(upstream, *call.inputs, *call.outputs, **call.attrs)
            gradients.append(shapes.sum_to(gradient, source) if broadcasts else gradient)
        return gradients

    return vjp


def batch_broadcasting(B: Batch, *inputs: Tensor, **attrs: Any) -> Any:
    return B.broadcasting(*inputs)


def batch_same_shape(B: Batch, *inputs: Tensor, **attrs: Any) -> Any:
    return B.leading(*inputs)


def pointwise(
    name: str,
    notation: str,
    formula: Formula,
    partials: Partials | None,
    *,
    kernel: Formula | Literal["formula"] | None = "formula",
    rule: Callable[..., Dims | None] = broadcast_shape,
    symbolic: Formula | None = None,
    guard: Guard | None = None,
    native: Callable[..., bool] | None = None,
    batch: Callable[..., Any] | None = None,
) -> Op:
    """Define a pointwise op.

    `formula` never sees a 16-bit float. `partials` is None if asking for a gradient is an error.
    `symbolic` is the op on single extents. By default, large eager calls are compiled unless `kernel` is a
    ufunc.
    """
    on_arrays = rounded_once(formula) if kernel == "formula" else kernel
    broadcasts = rule is not same_shape and len(partials or ()) > 1
    return Op(
        name,
        notation,
        rule=rule,
        any_rank=True,
        kernel=_guarded(on_arrays, guard) if on_arrays and guard else on_arrays,
        symbolic=None
        if symbolic is None
        else lambda *arrays: np.frompyfunc(symbolic, len(arrays), 1)(*arrays),
        lower=lower_formula(formula, guard),
        native=native or (_outruns_ufunc if isinstance(kernel, np.ufunc) else is_large),
        vjp=None if partials is None else vjp_from(partials, broadcasts),
        batch=batch or (batch_same_shape if rule is same_shape else batch_broadcasting),
        partials=partials,
    )
