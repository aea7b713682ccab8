"""A graph as one flat list of ops over numbered values, with its calls inlined."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from rillet._src.core import dtypes
from rillet._src.core.locations import Origin
from rillet._src.core.op import Op
from rillet._src.core.signature import Attrs
from rillet._src.core.tensor import EagerTensor
from rillet._src.graph.graph import Const, Graph, graphs_of, has_effects
from rillet._src.ops.views import Identity


class Applied(NamedTuple):
    op: Op
    inputs: Sequence[int]
    attrs: Attrs
    outputs: Sequence[int]
    origin: Origin
    has_effects: bool


def _narrowed(applied: Applied, needed: set[int]) -> Applied:
    """A loop or a branch without the outputs that are not needed."""
    if applied.op.narrow is None:
        return applied
    wanted = [at for at, value in enumerate(applied.outputs) if value in needed]
    inputs, attrs, outputs = applied.op.narrow(applied.attrs, wanted)
    inputs, outputs = [applied.inputs[at] for at in inputs], [applied.outputs[at] for at in outputs]
    return applied._replace(inputs=inputs, attrs=attrs, outputs=outputs)


def _resizes_list(op: Op, attrs: Attrs) -> bool:
    nodes = [node for graph in graphs_of(op, attrs) for node in graph.nodes]
    resizes = op.name == "TensorListResize" or attrs.get("resize_if_index_out_of_bounds", False)
    return resizes or any(_resizes_list(n.op, n.attrs) for n in nodes)


class Listing:
    """The first values are the arguments, then the handles in `bound`. Its other tensors are constants."""

    def __init__(
        self, graph: Graph, bound: Sequence[EagerTensor], wanted: Sequence[int] | None = None
    ) -> None:
        """`wanted` picks some of the graph's outputs."""
        self._fresh = itertools.count().__next__
        self.ops: list[Applied] = []
        self.constants: dict[int, EagerTensor] = {}
        self.handles = [tensor for tensor in bound if tensor.dtype is dtypes.resource]
        self.arguments = len(graph.inputs) - len(bound)
        numbers = [self._fresh() for _ in range(self.arguments + len(self.handles))]
        handles = iter(numbers[self.arguments :])
        given = [
            next(handles) if tensor.dtype is dtypes.resource else self._constant(tensor) for tensor in bound
        ]
        self.outputs = self._inline(graph, numbers[: self.arguments] + given)
        if wanted is not None:
            self.outputs = [self.outputs[position] for position in wanted]
        self._prune()
        self._made_at = dict.fromkeys(numbers, -1)
        self._last_use: dict[int, int] = {}
        for at, applied in enumerate(self.ops):
            self._made_at.update(dict.fromkeys(applied.outputs, at))
            self._last_use.update(dict.fromkeys(applied.inputs, at))
        self._last_use.update(dict.fromkeys(self.outputs, len(self.ops)))
        self._alive: dict[int, list[int]] = {}

    def _constant(self, tensor: EagerTensor) -> int:
        self.constants[number := self._fresh()] = tensor
        return number

    def _inline(self, graph: Graph, inputs: Sequence[int]) -> list[int]:
        numbers = dict(zip(map(id, graph.inputs), inputs, strict=True))
        for node in graph.live_nodes():
            given = [numbers[id(tensor)] for tensor in node.inputs]
            if node.op is Const:
                outputs = [self._constant(node.attrs["value"])]
            elif node.op is Identity:
                outputs = given
            elif node.op.callee is not None:
                outputs = self._inline(node.attrs[node.op.callee], given)
            else:
                outputs = [self._fresh() for _ in node.outputs]
                self.ops.append(Applied(node.op, given, node.attrs, outputs, node.origin, has_effects(node)))
            numbers.update(zip(map(id, node.outputs), outputs, strict=True))
        return [numbers[id(tensor)] for tensor in graph.outputs]

    def _prune(self) -> None:
        needed, kept = set(self.outputs), []
        for applied in reversed(self.ops):
            if applied.has_effects or needed.intersection(applied.outputs):
                applied = _narrowed(applied, needed)
                needed.update(applied.inputs)
                kept.append(applied)
        self.ops = kept[::-1]

    @functools.cached_property
    def has_loop(self) -> bool:
        return any("body" in applied.attrs for applied in self.ops)

    @functools.cached_property
    def resizes_lists(self) -> bool:
        return any(_resizes_list(applied.op, applied.attrs) for applied in self.ops)

    def is_used(self, value: int) -> bool:
        return value in self._last_use

    def alive(self, at: int) -> list[int]:
        """The values, other than constants, that exist before op number `at` and are used from there on."""
        if at not in self._alive:
            self._alive[at] = [
                v for v, made in self._made_at.items() if made < at <= self._last_use.get(v, -1)
            ]
        return self._alive[at]
