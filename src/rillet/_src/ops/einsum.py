"""Einstein summation, as transposes around one matrix product."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from rillet._src.core.dims import BadInput, Dim, Dims, broadcast, merge, show
from rillet._src.core.op import Op
from rillet._src.core.shape import TensorShape
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import Tensor
from rillet._src.ops import bands, logic, matmul, reductions, shapes, views

Labels = list[str | int]
"""One per axis. An axis under an ellipsis is labelled by its distance from the ellipsis's end."""

_TERM = re.compile(r"([^.,>-]*)(\.\.\.)?([^.,>-]*)")


def _terms(equation: str, count: int) -> list[tuple[str, ...]]:
    """Per operand, then for the result: the letters before the ellipsis, the ellipsis, and those after."""
    inputs, arrow, output = equation.partition("->")
    matches = [_TERM.fullmatch(term) for term in (*inputs.split(","), output)]
    if not arrow or not all(matches):
        raise BadInput(f"needs an equation such as '...ij,jk->...ik', got {equation!r}")
    if count > 2 or len(matches) != count + 1:
        raise BadInput(f"needs one or two operands with a term each, got {count} for {equation!r}")
    return [match.groups("") for match in matches if match]


def _labels(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    *terms, (first, gathers, last) = _terms(equation, len(ranks))
    inputs: list[Labels] = []
    widest = 0
    for (before, ellipsis, after), rank in zip(terms, ranks, strict=True):
        hidden = rank - len(before + after)
        if hidden < 0 or (hidden and not ellipsis):
            raise BadInput(f"needs an operand that fits {before + ellipsis + after!r}, got rank {rank}")
        inputs.append([*before, *range(hidden, 0, -1), *after])
        widest = max(widest, hidden)
    if widest and not gathers:
        raise BadInput(f"needs an ellipsis in the result for the axes under the operands', got {equation!r}")
    output: Labels = [*first, *range(widest, 0, -1), *last]
    if not set(output) <= set().union(*inputs):
        raise BadInput(f"needs each label of the result to be in an operand, got {equation!r}")
    return inputs, output


def _rule(operands: Sequence[Spec], equation: str) -> Dims:
    inputs, output = _labels(equation, [spec.rank for spec in operands])
    given = f"{equation!r} on {' and '.join(show(spec.dims) for spec in operands)}"
    sizes: dict[str | int, Dim] = {}
    for labels, spec in zip(inputs, operands, strict=True):
        for label, size in zip(labels, spec.dims, strict=True):
            seen = sizes.get(label, size)
            if isinstance(label, int):
                (sizes[label],) = broadcast((seen,), (size,))
            else:
                sizes[label] = merge(seen, size, f"the extents of {label} in {given}")
    return tuple(sizes[label] for label in output)


def _on_diagonal(x: Tensor, first: int, second: int) -> Tensor:
    """Zero wherever the indices along two negative axes differ. `second` may broadcast."""
    size = shapes.extent(x, first)
    return bands.zero_unless(logic.Equal(bands.offsets(size, size, first, second), 0), x)


def _reduced(x: Tensor, labels: Labels, wanted: Labels) -> tuple[Tensor, Labels]:
    """Take the diagonal of repeated labels, and sum over those that are not wanted."""
    axes = []
    for axis, label in enumerate(labels):
        if (first := labels.index(label)) < axis:
            x = _on_diagonal(x, first - len(labels), axis - len(labels))
        if first < axis or label not in wanted:
            axes.append(axis)
    kept = [label for axis, label in enumerate(labels) if axis not in axes]
    return reductions.Sum(x, axes) if axes else x, kept


def _arranged(x: Tensor, labels: Labels, order: Labels) -> Tensor:
    return x if labels == order else views.Transpose(x, [labels.index(label) for label in order])


def _product(a: Tensor, of_a: Labels, b: Tensor, of_b: Labels, output: Labels) -> tuple[Tensor, Labels]:
    batch = [label for label in of_a if label in of_b and label in output]
    inner = [label for label in of_a if label in of_b and label not in output]
    rows = [label for label in of_a if label not in of_b]
    columns = [label for label in of_b if label not in of_a]

    def extents(x: Tensor, labels: Labels, group: Labels) -> list[Any]:
        return [shapes.extent(x, labels.index(label)) for label in group]

    def matrices(x: Tensor, labels: Labels, down: Labels, across: Labels) -> Any:
        sides = [math.prod(extents(x, labels, group)) for group in (down, across)]
        return views.Reshape(_arranged(x, labels, batch + down + across), extents(x, labels, batch) + sides)

    y = matmul.matmul(matrices(a, of_a, rows, inner), matrices(b, of_b, inner, columns))
    shape = extents(y, batch, batch) + extents(a, of_a, rows) + extents(b, of_b, columns)
    return views.Reshape(y, shape) if shape else views.Squeeze(y), batch + rows + columns


def _ranked(x: Tensor, term: tuple[str, ...]) -> Tensor:
    before, ellipsis, _ = term
    if x.ndim is None and ellipsis:
        raise BadInput("needs an operand of known rank to differentiate an ellipsis, got an unknown rank")
    return shapes.EnsureShape(x, shape=TensorShape([None] * len(before))) if x.ndim is None else x


def _formula(given: Sequence[Tensor], equation: str) -> Tensor:
    operands = list(map(_ranked, given, _terms(equation, len(given))))
    _rule([x._spec for x in operands], equation)
    inputs, output = _labels(equation, [x._spec.rank for x in operands])
    if len(operands) == 1:
        y, labels = _reduced(operands[0], inputs[0], output)
    else:
        (a, b), (of_a, of_b) = operands, inputs
        y, labels = _product(*_reduced(a, of_a, output + of_b), *_reduced(b, of_b, output + of_a), output)
    y = _arranged(y, labels, list(dict.fromkeys(output)))
    for axis, label in enumerate(output):
        if (first := output.index(label)) < axis:
            y = views.ExpandDims(y, axis)
            y = _on_diagonal(y, first - y._spec.rank, axis - y._spec.rank)
    return y


Einsum = Op(
    "Einsum",
    "inputs: N * T -> output: T; equation: string; N: int >= 1; T: type",
    rule=_rule,
    formula=_formula,
)
