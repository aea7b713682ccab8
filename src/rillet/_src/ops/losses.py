"""Cross-entropy of a softmax. Each op also returns the gradient of its loss, which costs almost nothing."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from rillet._src.core import elementary
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import BadInput, Dims, broadcast, equal, is_static, merge, show
from rillet._src.core.lowering import Grid, Index, Lowering
from rillet._src.core.op import Call, Op
from rillet._src.core.scalar import Scalar, select
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import Tensor
from rillet._src.ops import (
    arithmetic,
    creation,
    logic,
    normalization,
    reductions,
    shapes,
    transcendental,
    views,
)

if TYPE_CHECKING:
    from rillet._src.ops.batch import Batch


def _logits_gradient(
    logits: Tensor, backprop: Tensor, of_loss: Tensor | None, of_backprop: Tensor | None
) -> Tensor:
    """`backprop` is the softmax less the labels, so a gradient for it goes through the softmax."""
    terms: list[Tensor] = []
    if of_loss is not None:
        terms.append(arithmetic.times(views.ExpandDims(of_loss, -1), backprop))
    if of_backprop is not None:
        terms.append(normalization.through_softmax(normalization.Softmax(logits), of_backprop))
    return sum(terms[1:], terms[0])


def _dense_rule(features: Spec, labels: Spec) -> list[Dims]:
    if features.extents is None or labels.extents is None:
        dims = Spec(features.dtype, None).with_rank(2, "features")
    else:
        dims = broadcast(features.dims, labels.dims)
    if len(dims) != 2:
        raise BadInput(
            "needs features and labels that broadcast to rank 2, "
            f"got {show(features.extents)} and {show(labels.extents)}"
        )
    return [dims[:1], dims]


def _broadcast_logits(features: Tensor, labels: Tensor) -> Tensor:
    extents = features._spec.extents
    if is_static(extents) and extents == labels._spec.extents:
        return features
    return features + as_tensor(creation.ZerosLike(labels))


def _dense(features: Tensor, labels: Tensor) -> list[Tensor]:
    x, wanted = normalization.shifted(_broadcast_logits(features, labels)), reductions.widened(labels)
    weights = transcendental.Exp(x)
    total = normalization.row_sum(weights)
    # A class that is masked out and not wanted adds nothing, where the product would be NaN.
    masked = logic.Equal(wanted, 0) & logic.Equal(x, -math.inf)
    loss = reductions.Sum(wanted * (transcendental.Log(total) - logic.SelectV2(masked, 0, x)), -1)
    return [reductions.converted(result, features.dtype) for result in (loss, weights / total - wanted)]


def _dense_vjp(call: Call, of_loss: Tensor | None, of_backprop: Tensor | None) -> list[Tensor | None]:
    features, labels = call.inputs
    needs_logits = call.needs[1] or of_backprop is not None
    logits = _broadcast_logits(features, labels) if needs_logits else features
    gradients: list[Tensor | None] = [None, None]
    if call.needs[0]:
        # As in TensorFlow, the labels are taken to sum to 1. Models with other labels were trained so.
        slope = _logits_gradient(logits, call.outputs[1], of_loss, of_backprop)
        gradients[0] = shapes.sum_to(slope, features)
    if call.needs[1]:
        terms = [] if of_backprop is None else [of_backprop]
        if of_loss is not None:
            terms.append(arithmetic.times(views.ExpandDims(of_loss, -1), normalization.LogSoftmax(logits)))
        gradients[1] = shapes.sum_to(-sum(terms[1:], terms[0]), labels)
    return gradients


def _dense_batch(B: Batch, features: Tensor, labels: Tensor) -> Any:
    return B.rowwise(
        *B.each(lambda: [_broadcast_logits(features, labels), _broadcast_logits(labels, features)])
    )


SoftmaxCrossEntropyWithLogits = Op(
    "SoftmaxCrossEntropyWithLogits",
    "features: T, labels: T -> loss: T, backprop: T; T: {floating}",
    rule=_dense_rule,
    any_rank=True,
    formula=_dense,
    native=True,
    vjp=_dense_vjp,
    batch=_dense_batch,
)


def _sparse_rule(features: Spec, labels: Spec) -> list[Dims]:
    rows, classes = features.with_rank(2, "features")
    rows = merge(rows, labels.with_rank(1, "labels")[0], "the rows of features and the length of labels")
    if equal(classes, 0):
        raise BadInput(f"needs at least one class, got features of shape {show(features.extents)}")
    return [(rows,), (rows, classes)]


def _report_label(labels: Array, classes: Array) -> None:
    row = ((labels < 0) | (labels >= classes)).argmax()
    raise BadInput(f"needs labels in the range [0, {classes}), got {labels[row]} in row {row}")


def _lower_sparse(L: Lowering, features: Grid, labels: Grid) -> list[Grid]:
    """Written for the compiler directly, as no formula can refuse a label."""
    rows, classes = dims = L.outputs[1].dims

    def limit(index: Index) -> Scalar:
        return L.number(classes, labels.dtype)

    L.check(
        (rows,),
        lambda i: (labels[i] < 0) | (labels[i] >= limit(i)),
        [labels, L.map((), limit)],
        _report_label,
    )

    def is_label(index: Index) -> Scalar:
        return labels[index[:1]].equal(L.number(index[1], labels.dtype))

    peak = L.reduce("max", (rows,), (classes,), lambda i, j: features[i + j].widened())

    def shifted(index: Index) -> Scalar:
        return features[index].widened() - peak[index[:1]]

    weights = L.map(dims, lambda index: elementary.exp(shifted(index)))
    total = L.reduce("add", (rows,), (classes,), lambda i, j: weights[i + j])
    chosen = L.reduce("add", (rows,), (classes,), lambda i, j: select(is_label(i + j), shifted(i + j), 0))

    def backprop(index: Index) -> Scalar:
        probability = weights[index] / total[index[:1]]
        return select(is_label(index), probability - 1, probability).cast(features.dtype)

    loss = L.map((rows,), lambda i: (elementary.log(total[i]) - chosen[i]).cast(features.dtype))
    return [loss, L.map(dims, backprop)]


SparseSoftmaxCrossEntropyWithLogits = Op(
    "SparseSoftmaxCrossEntropyWithLogits",
    "features: T, labels: Tlabels -> loss: T, backprop: T; T: {floating}; Tlabels: {index} = int64",
    rule=_sparse_rule,
    any_rank=True,
    lower=_lower_sparse,
    batch=lambda B, features, labels: B.rowwise(features, labels),
    vjp=lambda call, *upstream: [_logits_gradient(call.inputs[0], call.outputs[1], *upstream), None],
)
