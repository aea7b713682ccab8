"""Nodes of a GraphDef that cannot run. They keep their place, and fail only if something needs them."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NoReturn

from rillet._src.core import dtypes
from rillet._src.core.dtypes import DType
from rillet._src.core.op import Op
from rillet._src.core.spec import Spec
from rillet._src.graph.graph import Graph, GraphTensor, Node, has_effects
from rillet._src.graph.schemas import Message
from rillet._src.graph.wire_reader import in_dependency_order, unsupported_ops

MAX_OUTPUTS = 1 << 16
# The attributes that usually give an op's output types, the most telling first.
_TYPE_HINTS = (
    "output_types",
    "Tout",
    "component_types",
    "dtypes",
    "dtype",
    "out_type",
    "output_type",
    "DstT",
    "T",
)


class Unavailable(Op):
    """Stands in for one node's op. It is not in the table."""

    def __init__(
        self, graph: Graph, node_def: Message, missing: Collection[str], fault: Exception | None
    ) -> None:
        notation = "inputs: Tin ->; Tin: list(type)"
        super().__init__(node_def.op, notation, rule=self._refuse, kernel=self._refuse, any_rank=True)
        self.graph = graph
        self.missing = missing
        self.fault = fault
        """Why it cannot run, if no op is missing."""
        self.hints = _hinted_types(node_def)

    def __post_init__(self) -> None:
        pass

    def _refuse(self, *inputs: Any) -> NoReturn:
        graph = self.graph
        roots = [node for node in graph.nodes if node.op is self or has_effects(node)]
        check_available(needed_nodes([*roots, *(tensor.op for tensor in graph.outputs)]), graph.name)
        raise AssertionError("an unavailable op has left its graph")


def add_unavailable(graph: Graph, op: Unavailable, inputs: Sequence[GraphTensor], name: str) -> Node:
    node = graph.add_node(op, inputs, {}, name, [])
    output_of(node, max(len(op.hints) - 1, 0))
    return node


def output_of(node: Node, index: int) -> GraphTensor | None:
    """An unavailable op has as many outputs as are asked of it."""
    while isinstance(node.op, Unavailable) and len(node.outputs) <= index < MAX_OUTPUTS:
        hints = node.op.hints or [dtypes.variant]
        spec = Spec(hints[min(len(node.outputs), len(hints) - 1)], None)
        node.outputs.append(GraphTensor(node, len(node.outputs), spec))
    return node.outputs[index] if index < len(node.outputs) else None


def _hinted_types(node_def: Message) -> list[DType]:
    for name in _TYPE_HINTS:
        if name in node_def.attr:
            with contextlib.suppress(TypeError):
                return [*map(dtypes.as_dtype, node_def.attr[name].list.type or [node_def.attr[name].type])]
    return []


def learn_input_types(op: Op, node_def: Message, inputs: Sequence[GraphTensor]) -> None:
    """Give outputs of unavailable ops the dtypes that this consumer declares, so that they can be fed."""
    if not any(isinstance(tensor.op.op, Unavailable) for tensor in inputs):
        return
    declared: dict[str, Any] = {name: attribute.default for name, attribute in op.signature.attrs.items()}
    with contextlib.suppress(
        TypeError
    ):  # a dtype that is absent or unsupported is reported with the consumer
        for name in op.signature.implied.intersection(node_def.attr):
            attribute, value = op.signature.attrs[name], node_def.attr[name]
            if attribute.kind == "int":
                declared[name] = min(value.i, len(inputs))
            else:
                types = [*map(dtypes.as_dtype, value.list.type if attribute.is_list else [value.type])]
                declared[name] = types if attribute.is_list else types[0]
        types = [dtype for argument in op.signature.inputs for dtype in argument.dtypes(declared)]
        for tensor, dtype in zip(inputs, types, strict=False):
            if isinstance(tensor.op.op, Unavailable) and isinstance(dtype, DType):
                tensor.dtype, tensor._spec = dtype, Spec(dtype, tensor._spec.extents)


def needed_nodes(roots: Iterable[Node], fed: Collection[int] = ()) -> list[Node]:
    """The roots and all that they wait for, short of the tensors whose ids are in `fed`."""

    def needs(node: Node) -> list[Node]:
        waits = [n for n in node.control if not (n.outputs and all(id(t) in fed for t in n.outputs))]
        return [*(tensor.op for tensor in node.inputs if id(tensor) not in fed), *waits]

    return in_dependency_order(roots, needs)


def check_available(nodes: Iterable[Node], user: str) -> None:
    """Raise one error for all the unsupported ops among these nodes, or else the first other fault."""
    ops = [node.op for node in nodes if isinstance(node.op, Unavailable)]
    if missing := {name for op in ops for name in op.missing}:
        raise unsupported_ops(missing, user)
    for op in ops:
        if op.fault is not None:
            raise copy.copy(op.fault)
