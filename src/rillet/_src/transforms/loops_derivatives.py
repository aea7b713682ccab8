"""Derivatives of a loop, which are loops too."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import is_static
from rillet._src.core.op import Call, Op
from rillet._src.core.scope import tracing
from rillet._src.core.signature import Attrs
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import Tensor
from rillet._src.graph.graph import Graph, GraphTensor, Node, replay
from rillet._src.ops import arithmetic, lists, views
from rillet._src.ops.indexed_slices import IndexedSlices
from rillet._src.transforms import forward, frozen_reads, loops, subgraphs, vspace
from rillet._src.transforms.narrowing import narrow_loop
from rillet._src.transforms.residuals import (
    Backward,
    Recording,
    has_gradient,
    is_taped,
    popped,
    value_of,
    zeros_for,
)
from rillet._src.transforms.vspace import Gradient

_COUNTER = Spec(dtypes.int32, ())
_VIEWS = frozenset(
    {
        "StridedSlice",
        "Slice",
        "GatherV2",
        "TensorListGetItem",
        "Reshape",
        "ExpandDims",
        "Squeeze",
        "Transpose",
    }
)
_FREE = frozenset({"Identity", "IdentityN", "StopGradient", "Shape", "ShapeN", "Size", "Rank"})


def _is_index(tensor: Tensor) -> bool:
    spec = tensor._spec
    return (spec.dtype.is_integer or spec.dtype.is_bool) and is_static(spec.extents) and spec.size <= 8


def _values_to_save(body: Graph) -> list[GraphTensor]:
    """Those that change between iterations, but for views of what does not and for index arithmetic."""
    steady = {id(tensor) for tensor, same in zip(body.inputs, subgraphs.unchanged(body), strict=True) if same}
    saved = [tensor for tensor in body.inputs if id(tensor) not in steady]
    inputs, viewed = {tensor.op for tensor in body.inputs}, set(steady)
    for node in body.nodes:
        if node in inputs:
            continue
        if node.op.stateful:
            saved += node.outputs
        elif all(id(tensor) in steady for tensor in node.inputs):
            steady.update(map(id, node.outputs))
            viewed.update(map(id, node.outputs))
        elif node.type in _VIEWS and id(node.inputs[0]) in viewed:
            viewed.update(map(id, node.outputs))
        elif not _is_cheap(node):
            # An inner loop runs again for its lists: a list of lists could not be kept in native code.
            again = "body" in node.attrs
            saved += [tensor for tensor in node.outputs if not (again and tensor.dtype is dtypes.variant)]
    return saved


def _is_cheap(node: Node) -> bool:
    return node.type in _FREE or (not node.op.narrow and all(map(_is_index, (*node.inputs, *node.outputs))))


def prepare(op: Op, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor] | None:
    """Run the loop with a list for each value that its gradient could need, and then a counter."""
    if Recording in attrs["body"].derived or not (op.stateful or is_taped(inputs)):
        return None
    if (outputs := frozen_reads.with_reads_first(op, inputs, attrs)) is not None:
        return outputs
    recording = Recording(attrs["body"])
    body, initial = recording.graph, list(inputs)
    for at, same in enumerate(subgraphs.unchanged(body)):
        body.outputs[at] = body.arguments[at] if same else body.outputs[at]
    for tensor in recording.with_lengths(_values_to_save(body)):
        recording.lists[id(tensor)] = len(initial)
        initial.append(lists.empty_list(tensor._spec))
        with recording.extending():
            handle = recording.add_argument(lists.spec_for(tensor._spec))
            body.outputs.append(lists.TensorListPushBack(handle, tensor))
    with recording.extending():
        body.outputs.append(body.capture(body.add_argument(_COUNTER) + 1))
    cond = _test_of(attrs["cond"], body)
    return loops.apply_loop(cond, body, [*initial, as_tensor(0)])[: len(inputs)]


def _test_of(cond: Graph, body: Graph) -> Graph:
    """A condition for a body that has gained variables."""
    count = len(cond.inputs)
    graph = subgraphs.traced(cond.name, subgraphs.specs_of(body.arguments), lambda x: replay(cond, x[:count]))
    graph.outer = None
    return graph


def _run(cond: Graph, body: Graph, initial: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
    """The outputs at `wanted` of a loop that was traced just now. Only what they need is passed."""
    inputs = loops.close_loop(cond, body, initial)
    kept, attrs, _ = narrow_loop({"cond": cond, "body": body, "output_shapes": ()}, wanted)
    outputs = loops.apply_loop(attrs["cond"], attrs["body"], [inputs[at] for at in kept])
    return [outputs[kept.index(at)] for at in wanted]


class _BackwardLoop:
    """The body of a loop's gradient. It carries the gradients at `seeded`, and pops the saved values."""

    def __init__(self, call: Call, seeded: Sequence[int], sources: Sequence[int]) -> None:
        self._body: Graph = call.attrs["body"]
        self.graph = Backward(self._body.derived[Recording], call.inputs, call.outputs, self._pop)
        self._next: dict[int, Tensor] = {}
        self.seeds = {at: self.graph.add_argument(vspace.vector_spec(self._body.inputs[at])) for at in seeded}
        self._starts: dict[int, Tensor] = {}
        self.gradients = dict(zip(sources, self.graph.gradients([*self.seeds.items()], sources), strict=True))

    def _pop(self, graph: Backward, handle: Tensor, spec: Spec) -> Tensor:
        argument = graph.add_argument(lists.spec_for(spec))
        rest, item = popped(argument, spec)
        self.carry(argument, handle, rest)
        return item

    def carry(self, argument: Tensor, start: Tensor, following: Tensor) -> None:
        self._starts[id(argument)], self._next[id(argument)] = start, following

    def accumulate(self, start: Tensor, like: Spec, term: Gradient) -> Tensor:
        total = self.graph.add_argument(like)
        with tracing(self.graph):
            self.carry(total, start, vspace.add(total, as_tensor(term)))
        return total

    def accumulate_rows(self, start: Tensor, rows: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        handle = lists.TensorListFromTensor(start, lists.shape_argument(lists.row_of(start._spec).extents))
        total: Tensor = self.graph.add_argument(lists.spec_for(lists.row_of(start._spec)))
        updated = total
        with tracing(self.graph):
            length = lists.TensorListLength(total)
            for index, row in rows:
                at = arithmetic.Cast(views.Reshape(index, []), DstT=dtypes.int32)
                updated = lists.add_at(updated, arithmetic.FloorMod(at, length), row)
        self.carry(total, handle, updated)
        return total

    def run(self, count: Tensor, wanted: Sequence[Tensor]) -> list[Tensor]:
        """The last values of some of its arguments."""
        graph = self.graph
        with tracing(graph):
            counter = graph.add_argument(_COUNTER)
            following = counter + 1
        self.carry(counter, as_tensor(0), following)
        for tensor in [*self._next.values()]:
            graph.capture(tensor)  # this may pop more values
        graph.outputs = [graph.capture(self._next[id(argument)]) for argument in graph.arguments]
        position = {id(argument): at for at, argument in enumerate(graph.arguments)}
        test = lambda arguments: [arguments[position[id(counter)]] < count]
        cond = subgraphs.traced("while_gradient_cond", subgraphs.specs_of(graph.arguments), test)
        initial = [self._starts[id(argument)] for argument in graph.arguments]
        return _run(cond, graph, initial, [position[id(argument)] for argument in wanted])


def _single_rows(gradient: Gradient, graph: Graph) -> list[tuple[Tensor, Tensor]] | None:
    """(index, row) pairs, if the gradient comes only from reads such as `xs[t]`."""
    if isinstance(gradient, IndexedSlices):
        if gradient.indices.shape != [1]:
            return None
        with tracing(graph):
            return [(gradient.indices, views.Squeeze(gradient.values, squeeze_dims=[0]))]
    rows: list[tuple[Tensor, Tensor]] = []
    pending = [gradient]
    while pending:
        term = pending.pop()
        if not isinstance(term, GraphTensor) or term.graph is not graph or len(rows) + len(pending) > 8:
            return None
        node = term.op
        if node.type == "AddV2":
            pending += node.inputs
        elif node.type == "StridedSliceGrad" and _takes_one_row(node):
            with tracing(graph):
                rows.append((node.inputs[1][0], node.inputs[4]))
        else:
            return None
    return rows


def _takes_one_row(node: Node) -> bool:
    masks, (shape, _, _, strides, row) = node.attrs, node.inputs
    steps, extents = strides._spec.integers(), shape._spec.integers()
    if steps is None or extents is None or set(steps) != {1} or row.ndim != len(extents) - 1:
        return False
    whole = (masks["begin_mask"] & masks["end_mask"]) | masks["ellipsis_mask"]
    plain = masks["shrink_axis_mask"] == 1 and not masks["new_axis_mask"] and not masks["ellipsis_mask"] & 1
    return bool(plain and whole | 1 == (1 << len(steps)) - 1)


def _reached(body: Graph, needs: Sequence[bool]) -> list[int]:
    """The loop's variables that could come to depend on those that `needs` marks."""
    inputs, nodes = body.inputs, body.live_nodes()
    positions = {at for at, tensor in enumerate(inputs) if needs[at] and has_gradient(tensor._spec)}
    while True:
        reached = {id(inputs[at]) for at in positions}
        for node in nodes:
            if any(id(tensor) in reached for tensor in node.inputs):
                reached.update(id(tensor) for tensor in node.outputs if has_gradient(tensor._spec))
        found = {at for at, tensor in enumerate(body.outputs) if id(tensor) in reached}
        if found <= positions:
            return sorted(positions)
        positions |= found


def vjp(call: Call, *upstream: Tensor | None) -> list[Tensor | None]:
    body: Graph = call.attrs["body"]
    steady, sources, inputs = subgraphs.unchanged(body), _reached(body, call.needs), body.inputs
    results = [upstream[at] if same and call.needs[at] else None for at, same in enumerate(steady)]
    seeded = [at for at in sources if not steady[at] and upstream[at] is not None]
    while seeded:  # a variable that gets a gradient passes it on in the iteration before
        loop = _BackwardLoop(call, seeded, sources)
        more = [
            at for at in sources if not steady[at] and at not in seeded and loop.gradients[at] is not None
        ]
        if not more:
            break
        seeded = sorted(seeded + more)
    else:
        return results

    def start(at: int) -> Tensor:
        given = upstream[at]
        return zeros_for((call.inputs if steady[at] else call.outputs)[at]) if given is None else given

    totals: dict[int, Tensor] = {}
    for at, gradient in loop.gradients.items():
        if at in loop.seeds:
            with tracing(loop.graph):
                following = zeros_for(inputs[at]) if gradient is None else as_tensor(gradient)
            loop.carry(loop.seeds[at], start(at), following)
            totals[at] = loop.seeds[at]
        elif gradient is not None and call.needs[at]:
            # To add a whole tensor for the sake of one row would make the loop quadratic.
            rows = _single_rows(gradient, loop.graph)
            like = vspace.vector_spec(inputs[at])
            totals[at] = (
                loop.accumulate_rows(start(at), rows) if rows else loop.accumulate(start(at), like, gradient)
            )
    wanted = [at for at in totals if call.needs[at]]
    for at, total in zip(wanted, loop.run(call.outputs[-1], [totals[at] for at in wanted]), strict=True):
        like = vspace.vector_spec(call.inputs[at])
        if total.dtype is not like.dtype:
            total = lists.stack_like(total, value_of(call.inputs[at]))
        results[at] = total
    return results


def jvp(call: Call, *tangents: Tensor | None) -> Sequence[Tensor | None]:
    cond, body = call.attrs["cond"], call.attrs["body"]
    if subgraphs.has_state([cond, body]):
        return forward.transposed(vjp, call, tangents)  # from saved values, as it must not run again
    inputs, count = body.inputs, len(tangents)
    active = [
        at for at, tangent in enumerate(tangents) if tangent is not None and has_gradient(inputs[at]._spec)
    ]
    while True:
        graph = subgraphs.Subgraph(f"{body.name}_jvp")
        primals = [graph.add_argument(tensor._spec) for tensor in inputs]
        own = {at: graph.add_argument(vspace.vector_spec(inputs[at])) for at in active}
        with tracing(graph):
            outputs, pushed = forward.push_forward(
                functools.partial(replay, body), primals, [*map(own.get, range(count))]
            )
        more = [
            at
            for at in range(count)
            if at not in own and pushed[at] is not None and has_gradient(inputs[at]._spec)
        ]
        if not more:
            break
        active = sorted(active + more)
    steady = subgraphs.unchanged(body)
    with tracing(graph):
        outputs = [primals[at] if steady[at] else outputs[at] for at in range(count)]
        outputs += [
            own[at] if steady[at] else zeros_for(outputs[at]) if (t := pushed[at]) is None else t
            for at in active
        ]
        graph.outputs = [*map(graph.capture, outputs)]
    starts = [zeros_for(call.inputs[at]) if (t := tangents[at]) is None else t for at in active]
    results = _run(_test_of(cond, graph), graph, [*call.inputs, *starts], range(count, count + len(active)))
    return [*map(dict(zip(active, results, strict=True)).get, range(count))]
