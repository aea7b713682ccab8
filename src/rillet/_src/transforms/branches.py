"""Choosing between graphs at run time: the If and Case ops, their derivatives, and `cond` on nests."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rillet._src.core import nest
from rillet._src.core.composite import CompositeTensor
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import BadInput
from rillet._src.core.dispatch import dispatch
from rillet._src.core.op import Call, Op
from rillet._src.core.scope import thread, tracing
from rillet._src.core.signature import Attrs
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import Tensor
from rillet._src.graph.graph import Graph, replay
from rillet._src.ops import lists
from rillet._src.ops.indexed_slices import IndexedSlices
from rillet._src.transforms import forward, frozen_reads, subgraphs, vspace
from rillet._src.transforms.autograph import conversion
from rillet._src.transforms.narrowing import branches_of as branches_of
from rillet._src.transforms.narrowing import narrow_branches, with_branches
from rillet._src.transforms.residuals import Backward, Recording, has_gradient, is_taped, popped, zeros_for
from rillet._src.transforms.subgraphs import Subgraph


def _rule(selector: Spec, inputs: list[Spec], **attrs: Any) -> list[Spec]:
    graphs, declared = branches_of(attrs), attrs["output_shapes"]
    if "branches" in attrs:
        selector.with_rank(0, "branch_index")
    for graph in graphs:
        subgraphs.check_inputs(graph, inputs)
        subgraphs.check_dtypes(f"outputs of {graph.name}", graph.outputs, attrs["Tout"])
    if declared and len(declared) != len(attrs["Tout"]):
        raise BadInput(f"needs one of output_shapes per output, got {len(declared)}")
    columns = zip(*(subgraphs.specs_of(graph.outputs) for graph in graphs), strict=True)
    specs = [functools.reduce(subgraphs.loosest, column, column[0]) for column in columns]
    for at, shape in enumerate(declared):
        if shape.is_subtype_of(specs[at].shape):
            specs[at].extents = Spec.of(specs[at].dtype, shape).extents
    return specs


def _kernel(selector: Array, inputs: list[Array], **attrs: Any) -> list[Array]:
    graphs = branches_of(attrs)
    index = int(selector) if "branches" in attrs else int(not subgraphs.is_true(selector))
    return subgraphs.run_on_arrays(graphs[index if 0 <= index < len(graphs) else -1], inputs)


def _op_for(attrs: Attrs) -> Op:
    if subgraphs.has_state(branches_of(attrs)):
        return Case if "branches" in attrs else If
    return StatelessCase if "branches" in attrs else StatelessIf


def apply_like(kind: Attrs, inputs: Sequence[Tensor], graphs: Sequence[Graph]) -> list[Tensor]:
    """Choose between finished graphs, as an op with the attributes `kind` does, by the first input."""
    attrs = with_branches(kind, graphs)
    return dispatch(_op_for(attrs), inputs, attrs)


def _apply_derived(call: Call, graphs: Sequence[Graph], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Choose as `call` did, and pass only what the graphs use."""
    given = [call.inputs[0], *inputs, *subgraphs.share_captures(graphs)]
    kept, attrs, _ = narrow_branches(with_branches(call.attrs, graphs), range(len(graphs[0].outputs)))
    return dispatch(_op_for(attrs), [given[at] for at in kept], attrs)


def _prepare(op: Op, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor] | None:
    """A backward branch computes everything again but the results of stateful ops, which are saved for it."""
    graphs = branches_of(attrs)
    if Recording in graphs[0].derived or not (op.stateful or is_taped(inputs)):
        return None
    if (outputs := frozen_reads.with_reads_first(op, inputs, attrs)) is not None:
        return outputs
    recordings = [Recording(graph) for graph in graphs]
    saved = [
        (owner, tensor)
        for owner in recordings
        for tensor in owner.with_lengths(
            [t for node in owner.graph.nodes if node.op.stateful for t in node.outputs]
        )
    ]
    for recording in recordings:
        graph = recording.graph
        with recording.extending():
            for owner, tensor in saved:
                handle = lists.empty_list(tensor._spec)
                if owner is recording:
                    recording.lists[id(tensor)] = len(graph.outputs)
                    handle = lists.TensorListPushBack(handle, tensor)
                graph.outputs.append(graph.capture(handle))
    return apply_like(attrs, inputs, [recording.graph for recording in recordings])[: len(attrs["Tout"])]


def _vjp(call: Call, *upstream: Tensor | None) -> list[Tensor | None]:
    inputs = call.inputs[1:]
    seeds = [
        (at, g) for at, g in enumerate(upstream) if g is not None and has_gradient(call.outputs[at]._spec)
    ]
    sources = [at for at, tensor in enumerate(inputs) if call.needs[at + 1] and has_gradient(tensor._spec)]
    graphs, found = [], []
    for branch in branches_of(call.attrs):
        graph = Backward(
            branch.derived[Recording], inputs, call.outputs, lambda _, h, spec: popped(h, spec)[1]
        )
        # A gradient has the shape of this branch's output, which may be better known than the op's.
        own = [(at, graph.add_argument(vspace.vector_spec(branch.outputs[at]))) for at, _ in seeds]
        graphs.append(graph)
        found.append(dict(zip(sources, graph.gradients(own, sources), strict=True)))
    reached = [at for at in sources if any(gradients[at] is not None for gradients in found)]
    if not reached:
        return [None] * len(call.inputs)
    for graph, gradients in zip(graphs, found, strict=True):
        with tracing(graph):
            dense = [
                zeros_for(inputs[at]) if gradients[at] is None else as_tensor(gradients[at]) for at in reached
            ]
            graph.outputs = [*map(graph.capture, dense)]
        for argument, (_, seed) in zip(graph.arguments, seeds, strict=True):
            argument._spec = vspace.vector_spec(seed)
    results = dict(zip(reached, _apply_derived(call, graphs, [seed for _, seed in seeds]), strict=True))
    return [None, *map(results.get, range(len(inputs)))]


def _jvp(call: Call, *tangents: Tensor | None) -> Sequence[Tensor | None]:
    branches = branches_of(call.attrs)
    if subgraphs.has_state(branches):
        return forward.transposed(_vjp, call, tangents)
    given = {at: tangent for at, tangent in enumerate(tangents[1:]) if tangent is not None}
    graphs, found = [], []
    for branch in branches:
        graphs.append(graph := Subgraph(f"{branch.name}_jvp"))
        primals = [graph.add_argument(tensor._spec) for tensor in branch.inputs]
        own = {at: graph.add_argument(vspace.vector_spec(tangent)) for at, tangent in given.items()}
        with tracing(graph):
            function = functools.partial(replay, branch)
            found.append(forward.push_forward(function, primals, [*map(own.get, range(len(primals)))]))
    reached = [at for at in range(len(call.outputs)) if any(pair[1][at] is not None for pair in found)]
    if not reached:
        return [None] * len(call.outputs)
    for graph, (outputs, pushed) in zip(graphs, found, strict=True):
        with tracing(graph):
            graph.outputs = [
                graph.capture(zeros_for(outputs[at]) if (t := pushed[at]) is None else t) for at in reached
            ]
    results = dict(
        zip(reached, _apply_derived(call, graphs, [*call.inputs[1:], *given.values()]), strict=True)
    )
    return [*map(results.get, range(len(call.outputs)))]


def _branch_op(name: str, notation: str) -> Op:
    return Op(
        name,
        f"{notation}; output_shapes: list(shape) = []",
        rule=_rule,
        any_rank=True,
        kernel=_kernel,
        stateful=not name.startswith("Stateless"),
        narrow=narrow_branches,
        prepare=_prepare,
        vjp=_vjp,
        jvp=_jvp,
    )


_SHARED = "input: Tin -> output: Tout; Tin: list(type); Tout: list(type)"
_IF = f"cond: Tcond, {_SHARED}; Tcond: type; then_branch: func; else_branch: func"
_CASE = f"branch_index: int32, {_SHARED}; branches: list(func) >= 1"
If, StatelessIf = _branch_op("If", _IF), _branch_op("StatelessIf", _IF)
Case, StatelessCase = _branch_op("Case", _CASE), _branch_op("StatelessCase", _CASE)


def cond(pred: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any]) -> Any:
    """The nest that one of two functions returns. Inside a trace both are traced, and one runs."""
    if thread.scope.trace is None:
        return true_fn() if pred else false_fn()
    return _choose({}, subgraphs.as_predicate(pred), {"true_fn": true_fn, "false_fn": false_fn})


def switch(index: Tensor, functions: Sequence[Callable[[], Any]]) -> Any:
    """The nest that one of some functions returns: the last one if `index` is out of range."""
    if thread.scope.trace is None:
        number = int(index._materialized())
        return functions[number if 0 <= number < len(functions) else -1]()
    return _choose({"branches": ()}, index, {f"branch_{at}": f for at, f in enumerate(functions)})


def _choose(kind: Attrs, selector: Tensor, functions: dict[str, Callable[[], Any]]) -> Any:
    graphs, results = [], []
    for name, function in functions.items():
        graphs.append(Subgraph(name))
        with tracing(graphs[-1]):
            results.append(conversion.converted(function)())
    for graph, result in zip(graphs[1:], results[1:], strict=True):
        try:
            nest.assert_same_structure(results[0], result)
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"{graphs[0].name} and {graph.name} must return the same structure. {error}"
            ) from None
    structure = nest.flatten_with_structure(results[0])[1]
    alternatives = [_joined(graphs, leaves) for leaves in zip(*map(nest.flatten, results), strict=True)]
    outputs = apply_like(kind, [selector, *subgraphs.share_captures(graphs)], graphs)
    return structure.unflatten(subgraphs.rebuilt(alternatives, outputs))


def _joined(graphs: Sequence[Graph], leaves: Sequence[Any]) -> list[Any]:
    """Make each branch return its version of one leaf."""
    dense = not all(isinstance(leaf, IndexedSlices) for leaf in leaves)
    converted, types = [], []
    for graph, leaf in zip(graphs, leaves, strict=True):
        with tracing(graph):
            kept = leaf is None or (
                isinstance(leaf, CompositeTensor) and not (dense and isinstance(leaf, IndexedSlices))
            )
            converted.append(leaf if kept else as_tensor(leaf))
            parts = subgraphs.parts_of(converted[-1])
            graph.outputs += map(graph.capture, parts)
        types.append([part.dtype for part in parts])
        message = (
            f"{graphs[0].name} and {graph.name} must return values of the same kind and dtype, "
            f"got {converted[0]!r} and {converted[-1]!r}."
        )
        if (leaf is None) != (leaves[0] is None):
            raise ValueError(message)
        if not subgraphs.same_kind(converted[0], converted[-1]) or types[0] != types[-1]:
            raise TypeError(message)
    return converted
