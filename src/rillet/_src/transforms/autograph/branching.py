"""Tracing both sides of a condition on a tensor, and joining what they leave behind."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rillet._src.core import dtypes
from rillet._src.core.composite import CompositeTensor
from rillet._src.core.convert import as_tensor
from rillet._src.core.scope import tracing
from rillet._src.core.tensor import Tensor
from rillet._src.graph.graph import Graph, GraphTensor, has_effects
from rillet._src.ops import logic, views
from rillet._src.ops.indexed_slices import IndexedSlices
from rillet._src.ops.variable import Variable
from rillet._src.transforms import branches, subgraphs
from rillet._src.transforms.autograph.state import (
    RESULT,
    UNSET,
    Jump,
    Need,
    Slot,
    Snapshot,
    State,
    blank,
    is_same,
)
from rillet._src.transforms.autograph.switch import is_staged, run_conditionally


def truth(value: Any) -> Any:
    """`bool(value)`, which for a traced tensor is a boolean scalar."""
    if not is_staged(value):
        return bool(value)
    tensor = as_tensor(value)
    extents = tensor.shape.as_tuple()
    if extents is not None and math.prod(1 if size is None else size for size in extents) != 1:
        raise ValueError(
            f"A condition needs a tensor with one element, got shape {tensor.shape}. Use tf.reduce_any or "
            "tf.reduce_all, or tf.where to choose element by element."
        )
    if tensor.dtype is dtypes.string:
        tensor = logic.NotEqual(tensor, b"")
    return subgraphs.as_predicate(tensor)


class _Side(NamedTuple):
    graph: Graph
    values: list[Snapshot]
    """Those of the state's slots, and then the function's result."""
    jump: Jump


class _Varying(NamedTuple):
    """A leaf that is an output of the If."""

    then: Any
    otherwise: Any


def branch(
    condition: Tensor,
    then: Callable[[], Any],
    otherwise: Callable[[], Any],
    state: State,
    peeled: bool = False,
) -> Any:
    """Stage one of two functions, whose result it gives. The state's slots get whichever values apply.

    If `then` is a `peeled` loop, what was None or unset before it stands for zeros.
    """
    before = state.save()
    sides = []
    for name, function in ("then", then), ("else", otherwise):
        graph = subgraphs.Subgraph(name)
        try:
            with tracing(graph), run_conditionally():
                result = Snapshot(function())
                sides.append(_Side(graph, [*state.save(), result], state.jump()))
        finally:
            state.restore(before)
    results: list[Any] = []
    outcome = Slot("", Need.REQUIRED, Jump.RETURN, lambda: UNSET, results.append)
    joined = []
    for position, slot in enumerate([*state.slots, outcome]):
        try:
            joined.append((slot, *_join(slot, position, sides, condition, peeled)))
        except (TypeError, ValueError):
            if slot.need is not Need.OPTIONAL:
                raise
            slot.set(UNSET)
    varying = [leaf for _, _, leaves in joined for leaf in leaves if type(leaf) is _Varying]
    outputs = iter(_apply(condition, [side.graph for side in sides], varying))
    for slot, like, leaves in joined:
        slot.set(like.holding([next(outputs) if type(leaf) is _Varying else leaf for leaf in leaves]))
    return results[0]


def _apply(condition: Tensor, graphs: Sequence[Graph], varying: Sequence[_Varying]) -> list[Any]:
    if not varying and not any(has_effects(node) for graph in graphs for node in graph.nodes):
        return []
    for side, graph in enumerate(graphs):
        with tracing(graph):
            graph.outputs = [
                graph.capture(part) for leaf in varying for part in subgraphs.parts_of(leaf[side])
            ]
    outputs = branches.apply_like({}, [condition, *subgraphs.share_captures(graphs)], graphs)
    return subgraphs.rebuilt(varying, outputs)


def _join(
    slot: Slot, position: int, sides: Sequence[_Side], condition: Tensor, peeled: bool
) -> tuple[Snapshot, list[Any]]:
    """The structure of a slot's value after the branches, and its leaves."""
    values = [side.values[position] for side in sides]
    unread = [
        side.jump > slot.reach
        or (value.value is UNSET and (side.jump > Jump.NONE or slot.need is Need.IF_SET or peeled))
        or (value.value is None and peeled)
        for side, value in zip(sides, values, strict=True)
    ]
    if values[0].value is values[1].value and values[0].structure.is_leaf:
        return values[0], values[0].leaves
    if slot.need is Need.DEAD or all(unread):
        return Snapshot(UNSET), [UNSET]
    if any(unread):
        read = unread.index(False)
        return values[read], [_from_one_side(leaf, read, sides) for leaf in values[read].leaves]
    title = slot.title if slot.name else "the expression"
    found = f"{title} is {values[0]} if the tensor condition holds, and {values[1]} if not"
    if any(value.value is UNSET for value in values):
        raise ValueError(f"{found}. Give it a value before the `if`, or in both branches.")
    if (values[0].value is None) != (values[1].value is None):
        remedy = (
            "Return a value on every path" if slot.name == RESULT else "Give it a tensor in both branches"
        )
        raise ValueError(f"{found}. {remedy}.")
    if not values[0].is_nested_like(values[1]):
        raise TypeError(f"{found}. Both branches must give it the same structure.")
    pairs = zip(values[0].leaves, values[1].leaves, strict=True)
    return values[0], [_join_leaves(pair, sides, condition, found) for pair in pairs]


def _from_one_side(leaf: Any, read: int, sides: Sequence[_Side]) -> Any:
    parts = subgraphs.parts_of(leaf) if isinstance(leaf, Tensor | CompositeTensor) else ()
    if not any(isinstance(part, GraphTensor) and part.graph is sides[read].graph for part in parts):
        return leaf
    with tracing(sides[1 - read].graph):
        return _Varying(blank(leaf), leaf) if read else _Varying(leaf, blank(leaf))


def _join_leaves(pair: tuple[Any, Any], sides: Sequence[_Side], condition: Tensor, found: str) -> Any:
    if is_same(*pair):
        return pair[0]
    if type(pair[0]) is bool and type(pair[1]) is bool:
        return views.Identity(condition) if pair[0] else logic.LogicalNot(condition)
    hint = next((leaf.dtype for leaf in pair if isinstance(leaf, Tensor | Variable)), None)
    hint = hint or (dtypes.float32 if float in map(type, pair) else None)
    dense = not all(isinstance(leaf, IndexedSlices) for leaf in pair)
    converted, types = [], []
    for side, leaf in zip(sides, pair, strict=True):
        stays = isinstance(leaf, CompositeTensor) and not (dense and isinstance(leaf, IndexedSlices))
        try:
            with tracing(side.graph):
                converted.append(leaf if stays else as_tensor(leaf, hint=hint))
                types.append([part.dtype for part in subgraphs.parts_of(converted[-1])])
        except (TypeError, ValueError):
            raise TypeError(f"{found}. Only tensors can differ between the branches, got {leaf!r}.") from None
    if not subgraphs.same_kind(*converted) or types[0] != types[1]:
        dtype_names = " and ".join("/".join(dtype.name for dtype in side) for side in types)
        raise TypeError(f"{found}. Both branches must give it the same dtype, got {dtype_names}.")
    return _Varying(*converted)
