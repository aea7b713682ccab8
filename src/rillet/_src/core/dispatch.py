"""The one call that every op goes through."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from rillet._src.core import errors
from rillet._src.core.backend import HOST_ONLY, backend
from rillet._src.core.dims import BadInput
from rillet._src.core.inference import apply, failure, infer
from rillet._src.core.scope import Scope, thread, tracing
from rillet._src.core.signature import Attrs
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import EagerTensor, Tensor

if TYPE_CHECKING:
    from rillet._src.core.op import Op

Plan: TypeAlias = Callable[[Sequence[Any]], list[Tensor]]
_PLANS_PER_OP = 4096


def dispatch(op: Op, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
    """Apply an op to flat inputs, under whatever is tracing or recording on this thread."""
    scope = thread.scope
    if scope.trace is None and not scope.recorders:
        return execute(op, inputs, attrs)
    try:
        if attrs or op.signature.stored:
            attrs = op.signature.normalized(attrs)
        return _intercept(scope, op, inputs, attrs)
    except BadInput as fault:
        raise scope.trace.failure(op, fault) if scope.trace else failure(op, fault) from None


def expands_when_followed(op: Op) -> bool:
    """Whether it is a composite that is differentiated through its parts."""
    return op.vjp is None and op.formula is not None and bool(op.signature.outputs)


def _intercept(scope: Scope, op: Op, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
    following = [recorder for recorder in scope.recorders if recorder.follows(inputs)]
    if following and op.formula is not None and expands_when_followed(op):
        # Its parts are recorded in its place, so the backward pass never has to rerun it.
        infer(op, [tensor._spec for tensor in inputs], attrs)
        return apply(op, op.formula, inputs, attrs)
    if following and op.prepare is not None:
        infer(op, [tensor._spec for tensor in inputs], attrs)
        if (prepared := op.prepare(op, inputs, attrs)) is not None:
            return prepared
    outputs = execute(op, inputs, attrs) if scope.trace is None else scope.trace.process(op, inputs, attrs)
    for recorder in following:
        recorder.record(op, inputs, attrs, outputs)
    return outputs


def execute(op: Op, inputs: Sequence[Any], attrs: Attrs) -> list[Tensor]:
    """Run an op now. Checks and the choice of kernel happen once per signature."""
    try:
        key = [*attrs.items()] if attrs else []
        for tensor in inputs:
            key += tensor.dtype.name, tensor._array.shape
        for position in op.static_positions:
            key.append(inputs[position]._array.tobytes())
        plan: Plan = op.plans[tuple(key)]
    except (KeyError, AttributeError, TypeError, IndexError):
        return _execute_unplanned(op, inputs, attrs)
    try:
        return plan(inputs)
    except (BadInput, MemoryError) as fault:
        raise _public(op, fault) from None


def _execute_unplanned(op: Op, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
    values = [tensor._materialized() for tensor in inputs]
    try:
        normalized = op.signature.normalized(attrs)
        plan = _make_plan(op, values, normalized)
        _remember(op, values, attrs, plan)
        return plan(values)
    except (BadInput, MemoryError) as fault:
        raise _public(op, fault) from None


def _remember(op: Op, inputs: Sequence[EagerTensor], attrs: Attrs, plan: Plan) -> None:
    if op.calls_python or any(op.signature.attrs[name].kind in ("tensor", "func") for name in attrs):
        return  # the table would keep them alive
    if any(isinstance(value, list | np.ndarray | Tensor) for value in attrs.values()):
        return
    if len(op.plans) >= _PLANS_PER_OP:
        op.plans.clear()
    key: list[Any] = [*attrs.items()]
    for tensor in inputs:
        key += tensor.dtype.name, tensor._array.shape
    op.plans[(*key, *(inputs[position]._array.tobytes() for position in op.static_positions))] = plan


def _public(op: Op, fault: BadInput | MemoryError) -> Exception:
    if isinstance(fault, BadInput):
        return failure(op, fault)
    return errors.ResourceExhaustedError(None, None, f"{op.name}: out of memory. {fault}")


def _make_plan(op: Op, inputs: Sequence[EagerTensor], attrs: Attrs) -> Plan:
    # A plan serves any values, so rules see only those that are part of its key.
    specs = [Spec(spec.dtype, spec.extents, None, spec.held) for spec in (tensor._spec for tensor in inputs)]
    for position in op.static_positions:
        specs[position].value = inputs[position]._array
    types = [spec.dtype for spec in infer(op, specs, attrs)]
    wanted = op.native(*op.signature.group(specs, attrs), **attrs) if callable(op.native) else op.native
    if (wanted or not (op.kernel or op.formula)) and not any(spec.dtype.name in HOST_ONLY for spec in specs):
        run = backend().compile_op(op, inputs, attrs)
        return lambda tensors: [*map(EagerTensor, run(*[tensor._array for tensor in tensors]), types)]
    return host_plan(op, types, attrs)


def execute_on_host(op: Op, inputs: Sequence[EagerTensor], attrs: Attrs) -> list[Tensor]:
    """Run an op that the compiler has turned down. `attrs` are normalised."""
    try:
        types = op.signature.output_dtypes(op.signature.bind([tensor.dtype for tensor in inputs], attrs))
        return host_plan(op, types, attrs)(inputs)
    except (BadInput, MemoryError) as fault:
        raise _public(op, fault) from None


def host_plan(op: Op, types: Sequence[Any], attrs: Attrs) -> Plan:
    """Run a checked call by the op's kernel, or else by its formula."""
    if op.kernel is None:
        return functools.partial(_expand, op, attrs)
    kernel = op.kernel
    if op.function_attrs or op.calls_python:  # it runs other ops, and `quietly` is not re-entrant
        return lambda tensors: [
            *map(EagerTensor, apply(op, kernel, [t._array for t in tensors], attrs), types)
        ]
    if op.signature.single_output and not op.signature.has_lists:
        run = functools.partial(kernel, **attrs) if attrs else kernel
        dtype = types[0]

        def simple(tensors: Sequence[Any]) -> list[Tensor]:
            if len(tensors) == 2:  # spelt out, this saves a seventh of a small `a + b`
                result = thread.quietly(run, tensors[0]._array, tensors[1]._array)
            else:
                result = thread.quietly(run, *[tensor._array for tensor in tensors])
            return [
                EagerTensor(result if type(result) is np.ndarray else np.asarray(result, dtype.numpy), dtype)
            ]

        return simple

    def general(tensors: Sequence[Any]) -> list[Tensor]:
        results = thread.quietly(apply, op, kernel, [tensor._array for tensor in tensors], attrs)
        return [
            EagerTensor(np.asarray(a, dtype.numpy), dtype) for a, dtype in zip(results, types, strict=True)
        ]

    return general


def _expand(op: Op, attrs: Attrs, tensors: Sequence[Tensor]) -> list[Tensor]:
    if op.formula is None:
        types = ", ".join(tensor.dtype.name for tensor in tensors)
        raise errors.UnimplementedError(None, None, f"{op.name}: there is no kernel for inputs of {types}.")
    with tracing(None):
        results = apply(op, op.formula, tensors, attrs)
    # A formula may hand back an input, and a tape must be able to tell the two apart.
    return [EagerTensor(result._materialized()._array, result.dtype) for result in results]
