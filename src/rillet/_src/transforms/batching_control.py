"""Branches and loops under batching.

Where the condition differs between examples, a graph still runs on the whole batch, so shapes stay fixed.
Each example that is not taking part is replaced by a copy of one that is. The graph then meets no input that
its condition guards against: no bad index, no NaN for a gradient, no inner loop that never ends.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import is_static
from rillet._src.core.op import Op
from rillet._src.core.scope import tracing
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import EagerTensor, Tensor
from rillet._src.graph.graph import Graph, graphs_of, has_effects
from rillet._src.ops import creation, gather, logic, reductions
from rillet._src.ops.batch import Batch, Example
from rillet._src.transforms import branches, loops, subgraphs
from rillet._src.transforms.batching_lists import Probe


def _can_take_turns(B: Batch, condition: Tensor, values: Sequence[Tensor], results: Sequence[Spec]) -> bool:
    """Whether examples can be copied into the place of others, and results picked example by example."""
    specs = [*(x._spec for x in values if B.varies(x)), *results]
    return (
        condition.ndim == 0
        and condition.dtype is not dtypes.string
        and not any(s.extents is None or s.dtype in (dtypes.variant, dtypes.resource) for s in specs)
        and not any(has_effects(node) for graph in graphs_of(B.op, B.attrs) for node in graph.nodes)
    )


def _only(B: Batch, active: Tensor, values: Sequence[Tensor]) -> list[Tensor]:
    """The values, with those of the last active example in place of each idle one's."""
    own = creation.Range(0, B.size, 1)
    sources = logic.SelectV2(active, own, reductions.Max(logic.SelectV2(active, own, 0), 0))
    return [Example(gather.GatherV2(B.stacked(x), sources, 0)) if B.varies(x) else x for x in values]


def _truth(B: Batch, condition: Tensor) -> Tensor:
    return reductions.converted(B.stacked(condition), dtypes.bool_)


def _picked(B: Batch, active: Tensor, new: Sequence[Tensor], old: Sequence[Tensor]) -> list[Tensor]:
    return [logic.Select(active, B.stacked(x), y) for x, y in zip(new, old, strict=True)]


def _branch(B: Batch, selector: Tensor, inputs: list[Tensor], **attrs: Any) -> Any:
    if B.varies(selector):
        return _in_turns(B, selector, inputs)
    graphs, results = [], []
    for branch in branches.branches_of(attrs):
        graphs.append(subgraphs.Subgraph(branch.name))
        with tracing(graphs[-1]):
            results.append(B.replay(branch, inputs))
    varies = [any(map(B.varies, column)) for column in zip(*results, strict=True)]
    for graph, own in zip(graphs, results, strict=True):
        with tracing(graph):
            graph.outputs = [
                graph.capture(B.stacked(x) if v else x) for x, v in zip(own, varies, strict=True)
            ]
    outputs = branches.apply_like(attrs, [selector, *subgraphs.share_captures(graphs)], graphs)
    return [x if v else B.shared(x) for x, v in zip(outputs, varies, strict=True)]


def _in_turns(B: Batch, selector: Tensor, inputs: Sequence[Tensor]) -> Any:
    """Run each branch that some example takes."""
    if not _can_take_turns(B, selector, inputs, B.outputs):
        return NotImplemented
    graphs = branches.branches_of(B.attrs)
    last = len(graphs) - 1
    if "branches" in B.attrs:
        index = B.stacked(selector)
        index = logic.SelectV2((index < 0) | (index > last), last, index)
    else:
        index = logic.SelectV2(_truth(B, selector), 0, 1)
    shapes_known = all(is_static(spec.extents) for spec in B.outputs)

    def take(number: int, active: Tensor, before: list[Tensor]) -> Any:
        own = B.replay(graphs[number], _only(B, active, inputs))
        if shapes_known:
            return _picked(B, active, own, before)
        is_first = reductions.All(index >= number, 0)  # only this branch can tell the shapes
        return branches.cond(
            is_first, lambda: [*map(B.stacked, own)], lambda: _picked(B, active, own, before)
        )

    results = [_blank(B, spec) for spec in B.outputs]
    for number in range(len(graphs)):
        active = logic.Equal(index, number)
        taken = functools.partial(take, number, active, results)
        wanted = reductions.Any(active, 0)
        if number == last and not shapes_known:
            wanted |= logic.Equal(B.size, 0)  # an empty result needs its other extents too
        results = branches.cond(wanted, taken, results.copy)
    return results


def _blank(B: Batch, spec: Spec) -> Tensor:
    zero = EagerTensor(creation.zeros_array((), spec.dtype.numpy), spec.dtype)
    dims = [size if isinstance(size, int) else 0 for size in spec.dims]
    return as_tensor(creation.Fill([B.size, *dims], zero))


class _Loop:
    """The variables that a loop changes. Each is stacked only once it can differ between examples."""

    def __init__(self, B: Batch, inputs: Sequence[Tensor], body: Graph) -> None:
        self._B, self._inputs, self._body = B, inputs, body
        self.moving = [at for at, steady in enumerate(subgraphs.unchanged(body)) if not steady]
        self._varying = {at for at in self.moving if B.varies(inputs[at])}
        while True:
            after = self.probed(body)
            found = {at for at in self.moving if B.varies(after[at])}
            if found <= self._varying:
                break
            self._varying |= found

    @property
    def specs(self) -> list[Spec]:
        own = {at: self._body.inputs[at]._spec for at in self.moving}
        for at, spec in own.items():
            own[at] = Spec(spec.dtype, spec.extents, None, spec.held or self._inputs[at]._spec.held)
        return [self._B.stacked_spec(spec) if at in self._varying else spec for at, spec in own.items()]

    def probed(self, graph: Graph) -> list[Tensor]:
        """The graph's outputs, only to see which of them vary."""
        scratch = Probe(graph.name)
        with tracing(scratch):
            return self._B.replay(graph, self.values([*map(scratch.add_argument, self.specs)]))

    def values(self, carried: Sequence[Tensor]) -> list[Tensor]:
        """All of one example's variables, from the tensors that go round."""
        given = {
            at: Example(x) if at in self._varying else x for at, x in zip(self.moving, carried, strict=False)
        }
        return [given.get(at, x) for at, x in enumerate(self._inputs)]

    def carried(self, values: Sequence[Tensor]) -> list[Tensor]:
        return [self._B.stacked(values[at]) if at in self._varying else values[at] for at in self.moving]


def _loop(B: Batch, inputs: list[Tensor], cond: Graph, body: Graph, **hints: Any) -> Any:
    loop = _Loop(B, inputs, body)
    (condition,) = loop.probed(cond)
    if B.varies(condition):
        return _until_all_are_done(B, loop, condition, inputs)
    final = _repeat(
        loop.specs,
        loop.carried(inputs),
        lambda carried: B.replay(cond, loop.values(carried)),
        lambda carried: loop.carried(B.replay(body, loop.values(carried))),
    )
    return [*map(B.marked, loop.values(final))]


def _until_all_are_done(B: Batch, loop: _Loop, condition: Tensor, inputs: Sequence[Tensor]) -> Any:
    """Beside the variables go each example's results so far, and last whether it is still active."""
    moving, count = loop.moving, len(loop.moving)
    if not _can_take_turns(B, condition, inputs, [B.outputs[at] for at in moving]):
        return NotImplemented

    def going(values: Sequence[Tensor]) -> Tensor:
        return _truth(B, B.replay(B.attrs["cond"], values)[0])

    def step(carried: list[Tensor]) -> list[Tensor]:
        *results, active = carried[count:]
        after = B.replay(B.attrs["body"], _only(B, active, loop.values(carried)))
        results = _picked(B, active, [after[at] for at in moving], results)
        return [*loop.carried(after), *results, active & going(after)]

    specs = [
        *loop.specs,
        *(B.stacked_spec(B.outputs[at]) for at in moving),
        B.stacked_spec(Spec(dtypes.bool_, ())),
    ]
    initial = [*loop.carried(inputs), *(B.stacked(inputs[at]) for at in moving), going(inputs)]
    final = _repeat(specs, initial, lambda carried: [reductions.Any(carried[-1], 0)], step)
    results = dict(zip(moving, final[count:], strict=False))
    return [results[at] if at in results else B.marked(x) for at, x in enumerate(inputs)]


def _repeat(
    specs: Sequence[Spec],
    initial: Sequence[Tensor],
    test: Callable[[list[Tensor]], Sequence[Tensor]],
    step: Callable[[list[Tensor]], Sequence[Tensor]],
) -> list[Tensor]:
    graphs = subgraphs.traced("batched_cond", specs, test), subgraphs.traced("batched_body", specs, step)
    return loops.apply_loop(*graphs, loops.close_loop(*graphs, initial))[: len(initial)]


RULES: dict[Op, Callable[..., Any]] = {
    **dict.fromkeys([branches.If, branches.StatelessIf, branches.Case, branches.StatelessCase], _branch),
    **dict.fromkeys([loops.While, loops.StatelessWhile], _loop),
}
