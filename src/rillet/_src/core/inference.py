"""Output dtypes, shapes and small integer values, from an op's definition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rillet._src.core import dtypes, errors
from rillet._src.core.dims import MAX_RANK, UNKNOWN, BadInput, BadType, is_static, product, show
from rillet._src.core.scope import Trace, thread, tracing
from rillet._src.core.signature import Attrs
from rillet._src.core.spec import Array, Spec, integer_value
from rillet._src.core.tensor import Tensor

if TYPE_CHECKING:
    from rillet._src.core.op import Op

SMALL = MAX_RANK * 2
"""Values with up to this many elements are followed through a trace: enough for any shape or paddings."""


def apply(op: Op, function: Callable[..., Any], inputs: Sequence[Any], attrs: Attrs) -> list[Any]:
    """Call one part of an op's definition on flat inputs, for flat outputs."""
    result = function(*op.signature.group(inputs, attrs), **attrs)
    return [result] if op.signature.single_output else list(result or ())


def failure(op: Op, fault: BadInput, while_tracing: bool = False) -> Exception:
    """The public error for a fault, of the class that TensorFlow raises."""
    message = f"{op.name}: {fault}"
    if while_tracing:
        return TypeError(message) if isinstance(fault, BadType) else ValueError(message)
    return errors.InvalidArgumentError(None, None, message)


class _Abstract(Tensor):
    __slots__ = ("_spec",)
    _spec: Spec

    def __init__(self, spec: Spec) -> None:
        self.dtype = spec.dtype
        self._spec = spec


class _AbstractTrace(Trace):
    """Runs a formula for its shapes alone."""

    def process(self, op: Op, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        return [_Abstract(spec) for spec in infer_values(op, [tensor._spec for tensor in inputs], attrs)]


def infer(op: Op, inputs: Sequence[Spec], attrs: Attrs) -> list[Spec]:
    """Check a call and describe its outputs. Raises `BadInput`."""
    signature = op.signature
    types = signature.output_dtypes(signature.bind([spec.dtype for spec in inputs], attrs))
    if not op.any_rank and any(spec.extents is None for spec in inputs):
        return [Spec(dtype, None) for dtype in types]
    if op.rule is not None:
        results = apply(op, op.rule, inputs, attrs)
    elif op.formula is not None:
        with tracing(_AbstractTrace()):
            tensors = apply(op, op.formula, [_Abstract(spec) for spec in inputs], attrs)
        results = [tensor._spec for tensor in tensors]
    else:
        results = [None] * len(types)
    outputs = [
        result if isinstance(result, Spec) else Spec(dtype, None if result is None else tuple(result))
        for dtype, result in zip(types, results, strict=True)
    ]
    for spec in outputs:
        _check_possible(spec)
    return outputs


def _check_possible(spec: Spec) -> None:
    known = [size for size in spec.extents or () if isinstance(size, int)]
    if len(spec.extents or ()) > MAX_RANK:
        raise BadInput(f"needs a result of rank at most {MAX_RANK}, got {spec.rank}")
    if known and (min(known) < 0 or product(size for size in known if size) >= 1 << 59):
        raise BadInput(
            f"needs a result with non-negative extents that fit in memory, got {show(spec.extents)}"
        )


def infer_values(op: Op, inputs: Sequence[Spec], attrs: Attrs) -> list[Spec]:
    """`infer`, and also the outputs' values where they are small and follow from what is known."""
    outputs = infer(op, inputs, attrs)
    if (
        op.stateful
        or op.function_attrs
        or op.calls_python
        or op.kernel is None
        or not all(_is_small(spec) and spec.value is None for spec in outputs)
    ):
        return outputs
    if all(spec.constant is not None for spec in inputs):
        try:
            arrays = thread.quietly(apply, op, op.kernel, [spec.value for spec in inputs], attrs)
        except (BadInput, errors.OpError):
            return outputs  # a fault in the data is reported if and when the op runs
        return [
            Spec(s.dtype, s.extents, np.asarray(a, s.dtype.numpy))
            for s, a in zip(outputs, arrays, strict=True)
        ]
    if op.symbolic is None or not all(_holds_extents(spec) for spec in (*inputs, *outputs)):
        return outputs
    if all(spec.value is None for spec in inputs) or any(
        inputs[p].constant is None for p in op.static_positions
    ):
        return outputs
    static = {position % len(inputs) for position in op.static_positions}
    operands = [spec.value if at in static else _as_objects(spec) for at, spec in enumerate(inputs)]
    arrays = apply(op, op.kernel if op.symbolic is True else op.symbolic, operands, attrs)
    if op.partials is not None and _overflows(arrays[0], outputs[0]):
        return outputs  # symbols do not wrap around, so the op itself must
    return [Spec(s.dtype, s.extents, integer_value(a, s.dtype)) for s, a in zip(outputs, arrays, strict=True)]


def _overflows(elements: Any, spec: Spec) -> bool:
    limit = 1 << (8 * spec.dtype.size - 1)
    return any(item >= limit or item < -limit for item in np.array(elements, object).flat)


def _is_small(spec: Spec) -> bool:
    return (
        is_static(spec.extents)
        and spec.size <= SMALL
        and spec.dtype not in (dtypes.string, dtypes.resource, dtypes.variant)
    )


def _holds_extents(spec: Spec) -> bool:
    return (spec.dtype is dtypes.int32 or spec.dtype is dtypes.int64) and _is_small(spec)


def _as_objects(spec: Spec) -> Array:
    if spec.value is None:
        return np.full(tuple(map(int, spec.dims)), UNKNOWN, object)
    return spec.value.astype(object)
