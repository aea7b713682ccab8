"""From a graph to a GraphDef that TensorFlow can run."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence

from rillet._src.core import dtypes
from rillet._src.core.op import Op
from rillet._src.core.signature import Attrs
from rillet._src.graph import schemas
from rillet._src.graph.graph import Const, Graph, GraphTensor, Node, has_effects
from rillet._src.graph.schemas import Message
from rillet._src.graph.wire_reader import output_groups
from rillet._src.graph.wire_unavailable import check_available
from rillet._src.graph.wire_values import write_attribute, write_shape

PRODUCER = 2474
"""The GraphDef version of the TensorFlow release whose ops these are."""


def write_graph(
    graph: Graph, from_version: int | None, add_shapes: bool, program_order: bool = True
) -> Message:
    """With `program_order`, control edges keep stateful nodes in order, and before the outputs."""
    if from_version is not None:
        raise NotImplementedError("as_graph_def does not support from_version.")
    check_available(graph.nodes, graph.name)
    graph_def = schemas.GraphDef()
    graph_def.versions.producer = PRODUCER
    writer = _Writer(graph_def.library)
    constants = {
        stand_in.op: tensor._materialized()
        for stand_in, tensor in zip(graph.inputs[len(graph.arguments) :], graph.captured, strict=True)
        if tensor.dtype.is_numpy_compatible and not isinstance(tensor, GraphTensor)
    }
    names = _legal_names(graph.nodes)
    waits = (
        _waits(graph.nodes, graph.outputs) if program_order else {node: node.control for node in graph.nodes}
    )
    for node in graph.nodes:
        node_def = graph_def.node.add(name=names[node])
        if node in constants:
            writer.write_op(node_def, Const, {"value": constants[node], "dtype": constants[node].dtype})
        else:
            writer.write_op(node_def, node.op, node.all_attrs())
        node_def.input.extend(f"{names[t.op]}:{t.value_index}".removesuffix(":0") for t in node.inputs)
        node_def.input.extend(f"^{names[earlier]}" for earlier in waits[node])
        for tensor in node.outputs if add_shapes else ():
            write_shape(tensor.shape, node_def.attr["_output_shapes"].list.shape.add())
    return graph_def


def _unique(name: str, taken: set[str]) -> str:
    candidate, count = name, 0
    while candidate in taken:
        count += 1
        candidate = f"{name}_{count}"
    return candidate


def _legal_names(nodes: Sequence[Node]) -> dict[Node, str]:
    """Nodes are also named after Python arguments, which may hold any letter."""
    taken = {node.name for node in nodes}
    names = {}
    for node in nodes:
        legal = re.sub(r"^(?![A-Za-z0-9.])", "x", re.sub(r"[^A-Za-z0-9_./>-]", "_", node.name))
        names[node] = legal if legal == node.name else _unique(legal, taken)
        taken.add(names[node])
    return names


def _waits(nodes: Sequence[Node], outputs: Sequence[GraphTensor]) -> dict[Node, Sequence[Node]]:
    """Each node's control inputs: a read follows the last effect, and an effect also the reads since."""
    present = set(nodes)
    used = {source for node in nodes for source in (*(t.op for t in node.inputs), *node.control)}
    waits = {node: [earlier for earlier in node.control if earlier in present] for node in nodes}
    effect: list[Node] = []
    reads: list[Node] = []
    for node in nodes:
        if has_effects(node):
            waits[node] += effect + reads
            effect, reads = [node], []
        elif any(tensor.dtype is dtypes.resource for tensor in node.inputs):
            waits[node] += effect
            reads.append(node)
    for node in {tensor.op for tensor in outputs} - used:
        if node.type == "Identity":
            waits[node] += effect
    return {node: list(dict.fromkeys(earlier)) for node, earlier in waits.items()}


class _Writer:
    def __init__(self, library: Message) -> None:
        self._library = library
        self._names: dict[Graph, str] = {}

    def write_op(self, node_def: Message, op: Op, attrs: Attrs) -> None:
        node_def.op = op.name
        for name, value in attrs.items():
            write_attribute(op.signature.attrs[name], value, node_def.attr[name], self._function_name)

    def _function_name(self, graph: Graph) -> str:
        if graph not in self._names:
            definition = schemas.FunctionDef()
            self._write_function(graph, definition)
            # TensorFlow keeps one function per name in a process, so the name must follow from the body.
            digest = hashlib.sha256(definition.SerializeToString(deterministic=True)).hexdigest()[:16]
            stem = re.sub(r"\W", "_", graph.name.removeprefix("__inference_"), flags=re.ASCII)
            name = definition.signature.name = f"__inference_{stem}_{digest}"
            if name not in self._names.values():
                self._library.function.append(definition)
            self._names[graph] = name
        return self._names[graph]

    def _write_function(self, graph: Graph, definition: Message) -> None:
        nodes = graph.live_nodes()
        check_available(nodes, graph.name)
        names, waits = _legal_names(nodes), _waits(nodes, ())
        taken = set(names.values())
        signature = definition.signature
        references: dict[int, str] = {}
        for position, tensor in enumerate(graph.inputs):
            references[id(tensor)] = _unique(f"input{position}", taken)
            argument = signature.input_arg.add(
                name=references[id(tensor)], type=tensor.dtype.as_datatype_enum
            )
            if held := tensor._spec.held:
                write_shape(held.shape, argument.handle_data.add(dtype=held.dtype.as_datatype_enum).shape)
        for node in nodes:
            node_def = definition.node_def.add(name=names[node])
            self.write_op(node_def, node.op, node.all_attrs())
            node_def.input.extend(references[id(tensor)] for tensor in node.inputs)
            node_def.input.extend(f"^{names[earlier]}" for earlier in waits[node])
            for group, tensors in output_groups(node).items():
                references.update({id(t): f"{names[node]}:{group}:{at}" for at, t in enumerate(tensors)})
            signature.is_stateful |= node.op.stateful or node.type == "StatefulPartitionedCall"
            if has_effects(node):
                signature.control_output.append(names[node])
                definition.control_ret[names[node]] = names[node]
        for position, tensor in enumerate(graph.outputs):
            signature.output_arg.add(name=f"output{position}", type=tensor.dtype.as_datatype_enum)
            definition.ret[f"output{position}"] = references[id(tensor)]
