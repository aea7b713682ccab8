"""Running a graph that was traced for one example on many at once.

The graph is replayed under a trace whose rules apply ordinary ops in the caller's scope. So tapes,
accumulators and enclosing traces see only those ops, and batching nests with all of them.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor, literal
from rillet._src.core.dims import BadInput, is_static
from rillet._src.core.dispatch import dispatch
from rillet._src.core.inference import failure, infer_values
from rillet._src.core.op import Op
from rillet._src.core.scope import Trace, entered, thread, tracing
from rillet._src.core.shape import TensorShape
from rillet._src.core.signature import Attrs
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import EagerTensor, Tensor
from rillet._src.graph.graph import Graph, has_effects, replay
from rillet._src.ops import shapes
from rillet._src.ops.batch import Batch, Example, Extent, stacked
from rillet._src.transforms import batching_control, batching_lists, batching_slices, subgraphs
from rillet._src.transforms.batching_lists import MayNotStack, one_by_one

_RULES = batching_lists.RULES | batching_control.RULES
"""The rules that need branches and loops themselves, and so cannot stand beside their ops."""


class Fallback(NamedTuple):
    """What to do about a call that no rule covers."""

    allowed: bool = True
    warn: bool = False

    def announce(self, name: str, reason: str, outcome: str) -> None:
        if not self.allowed:
            raise ValueError(
                f"{name} cannot be vectorized, because {reason}. "
                "Pass fallback_to_while_loop=True to run it once per example."
            ) from None
        if self.warn:
            warnings.warn(
                f"{name} {outcome} once per example, because {reason}.", RuntimeWarning, stacklevel=1
            )


class BatchTrace(Trace):
    """Answers an op for all examples. A value that they share stays a plain tensor of the caller's scope."""

    def __init__(self, size: Extent, fallback: Fallback) -> None:
        self._size = size
        self._fallback = fallback
        self._caller = thread.scope

    def constant(self, value: EagerTensor) -> Tensor:
        with entered(self._caller):
            return literal(value)

    def failure(self, op: Op, fault: BadInput) -> Exception:
        outer = self._caller.trace
        return failure(op, fault) if outer is None else outer.failure(op, fault)

    def process(self, op: Op, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        with entered(self._caller):
            if not op.stateful and not any(map(Batch.varies, inputs)):
                return dispatch(op, inputs, attrs)
            outputs = infer_values(op, subgraphs.specs_of(inputs), attrs)
            if not op.stateful and outputs and all(map(_is_index_constant, outputs)):
                return [as_tensor(spec.value, spec.dtype) for spec in outputs]
            call = batching_lists.BatchOfLists(self._inner, self._size, op, attrs, outputs)
            results = _by_rule(call, inputs)
            if isinstance(results, str):
                results = self._by_loop(call, inputs, results)
            return [*map(_as_example, results, outputs)]

    def _inner(self) -> Trace:
        return BatchTrace(self._size, self._fallback)

    def _by_loop(self, call: Batch, inputs: Sequence[Tensor], reason: str) -> list[Tensor]:
        own = [*(tensor._spec for tensor in inputs if call.varies(tensor)), *call.outputs]
        opaque = any(spec.dtype is dtypes.variant or spec.dtype is dtypes.resource for spec in own)
        if opaque or not all(is_static(spec.extents) for spec in call.outputs):
            raise MayNotStack(call.op.name, reason)
        self._fallback.announce(call.op.name, reason, "runs")
        return one_by_one(lambda example: dispatch(call.op, example, call.attrs), inputs, self._size)


def _by_rule(call: Batch, inputs: Sequence[Tensor]) -> list[Tensor] | str:
    """The results, or why no rule gives them."""
    op = call.op
    rule, formula = op.batch or _RULES.get(op), op.formula
    reason = "there is no batching rule for its inputs"
    if op.callee is not None:
        return [*map(call.marked, call.replay(call.attrs[op.callee], inputs))]
    if op.differentiated is not None or op.stateful:
        formula = None  # it would lose the op's own gradient, or all updates but one
    if not op.narrow and any(s.extents is None for s in (*subgraphs.specs_of(inputs), *call.outputs)):
        return "a rank is unknown"
    if any(call.varies(inputs[position]) for position in op.static_positions):
        rule, formula = None, batching_slices.FORMULAS.get(op)
        reason = "a shape, an axis or a bound differs between examples"
    arguments, result = op.signature.group(inputs, call.attrs), NotImplemented
    if rule is not None:
        result = rule(call, *arguments, **call.attrs)
    elif formula is not None:
        result = call.each(functools.partial(formula, *arguments, **call.attrs))
    if result is NotImplemented:
        return reason
    return [result] if op.signature.single_output else list(result or ())


def _is_index_constant(spec: Spec) -> bool:
    """As a shape is, or the first entry of `[0, i]`. Every example then shares it."""
    return spec.dtype.is_integer and spec.constant is not None


def _as_example(result: Tensor, inferred: Spec) -> Tensor:
    if isinstance(result, Example) and not result.varies:
        return result.value
    example = result if isinstance(result, Example) else Example(result)
    if inferred.value is not None and inferred.extents == example._spec.extents:
        example._spec = inferred  # some entries of an index vector may be known
    return example


def vectorize(graph: Graph, inputs: Sequence[Tensor], size: Extent, fallback: Fallback) -> list[Tensor]:
    """Every example's outputs of the graph, along a new first axis. Inputs that differ are `Example`s."""
    try:
        if any(map(has_effects, graph.live_nodes())):
            with tracing(subgraphs.Subgraph("rehearsal")):  # effects must not happen and then happen again
                _replay(graph, inputs, size, fallback._replace(warn=False))
        results = _replay(graph, inputs, size, fallback)
    except MayNotStack as obstacle:
        name, reason = obstacle.args
        fallback.announce(name, reason, "makes the whole function run")
        results = one_by_one(functools.partial(_replay_one, graph), inputs, size)
    count = TensorShape([size if isinstance(size, int) else None])
    return [with_shape(y, count.concatenate(x.shape)) for y, x in zip(results, graph.outputs, strict=True)]


def _replay(graph: Graph, inputs: Sequence[Tensor], size: Extent, fallback: Fallback) -> list[Tensor]:
    with tracing(BatchTrace(size, fallback)):
        results = replay(graph, inputs)
    return [stacked(result, size) for result in results]


def _replay_one(graph: Graph, example: Sequence[Tensor]) -> list[Tensor]:
    """A replay forgets what `set_shape` told the graph."""
    return [with_shape(y, x.shape) for y, x in zip(replay(graph, example), graph.outputs, strict=True)]


def with_shape(x: Tensor, shape: TensorShape) -> Tensor:
    """`x`, with all that `shape` tells about it."""
    return x if x.shape.merge_with(shape) == x.shape else shapes.EnsureShape(x, shape=shape)
