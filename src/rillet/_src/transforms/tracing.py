"""Running a Python function once on placeholders, to record its graph."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rillet._src.core import dtypes, nest
from rillet._src.core.convert import as_tensor
from rillet._src.core.dispatch import dispatch
from rillet._src.core.names import name_scope
from rillet._src.core.scope import init_scope, thread, tracing
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import EagerTensor, Tensor
from rillet._src.core.tensor_spec import TensorSpec, TypeSpec
from rillet._src.graph.graph import Graph, GraphTensor, Placeholder
from rillet._src.ops import views
from rillet._src.ops.variable import Variable
from rillet._src.transforms.concrete import ConcreteFunction
from rillet._src.transforms.parameters import Literal, VariableSpec


class FunctionGraph(Graph):
    """The graph of a `tf.function`. Variables made while it is traced are initialised at once."""

    def __init__(self, name: str, may_create_variables: bool) -> None:
        super().__init__(re.sub(r"\W", "", name) or "function", thread.scope.trace)
        self.may_create_variables = may_create_variables
        self.created_variables = False
        self._lifted: dict[int, Tensor] = {}  # kept, so that two variables see one draw of a random op

    def initial_value(self, tensor: Tensor) -> EagerTensor:
        if not self.may_create_variables:
            raise ValueError(
                f"The tf.function {self.name} creates a tf.Variable each time it is traced. Create the "
                "variable outside it, or only on the first call."
            )
        self.created_variables = True
        with init_scope():
            return self._lift(tensor)._materialized()

    def _lift(self, target: Tensor) -> Tensor:
        """Run just the ops that `target` depends on."""
        values, pending = self._lifted, [target]
        while pending:
            tensor = pending.pop()
            if id(tensor) in values:
                continue
            if not isinstance(tensor, GraphTensor):
                values[id(tensor)] = tensor
            elif (constant := tensor._spec.constant) is not None:
                values[id(tensor)] = EagerTensor(constant, tensor.dtype)
            elif tensor.op.op is Placeholder:
                source = _captured_by(tensor)
                if id(source) in values:
                    values[id(tensor)] = values[id(source)]
                else:
                    pending += tensor, source
            elif missing := [operand for operand in tensor.op.inputs if id(operand) not in values]:
                pending += tensor, *missing
            else:
                node = tensor.op
                outputs = dispatch(node.op, [values[id(operand)] for operand in node.inputs], node.attrs)
                values.update(zip(map(id, node.outputs), outputs, strict=True))
        return values[id(target)]


def _captured_by(placeholder: GraphTensor) -> Tensor:
    graph = placeholder.graph
    for stand_in, source in zip(graph.inputs[len(graph.arguments) :], graph.captured, strict=True):
        if stand_in is placeholder:
            return source
    raise ValueError(
        f"A tf.Variable's initial value depends on the argument {placeholder.op.name} of {graph.name}, which "
        "has no value while tracing. Start it from a constant, such as tf.zeros(x.shape), and assign to it."
    )


def trace_function(
    graph: FunctionGraph,
    function: Callable[..., Any],
    structure: nest.Structure,
    types: Sequence[Any],
    leaves: Sequence[Any],
    argument_names: Sequence[str],
    defaults: Mapping[str, Any],
) -> ConcreteFunction:
    """Trace into `graph` a call whose (args, kwargs) have this structure, and leaves of these types."""
    named_types, stand_ins = [], []
    twins: dict[int | None, Variable] = {}
    for (is_keyword, top, *path), kind, leaf in zip(structure.paths(), types, leaves, strict=True):
        parameter = top if is_keyword else argument_names[top]
        name = "_".join(map(str, [parameter, *path]))
        if isinstance(kind, TensorSpec):
            kind = TensorSpec(kind.shape, kind.dtype, kind.name or name)
        named_types.append(kind)
        if isinstance(kind, Literal):
            stand_ins.append(kind.value)
        elif isinstance(kind, VariableSpec):
            handle = graph.add_argument(
                Spec(dtypes.resource, (), None, Spec.of(kind.dtype, kind.shape)), name
            )
            stand_ins.append(twins.setdefault(kind.alias_id, leaf._with_handle(handle)))
        else:
            stand_ins.append(placeholders(graph, kind, name))
    args, kwargs = structure.unflatten(stand_ins)
    with tracing(graph), name_scope(""):
        results, layout = nest.flatten_with_structure(function(*args, **kwargs), expand_composites=True)
        outputs = [None if result is None else _as_output(graph, result) for result in results]
    graph.outputs = [output for output in outputs if output is not None]
    if not any(isinstance(tensor, GraphTensor) for tensor in graph.captured):
        graph.outer = None  # it may outlive the trace that it was first called in
    for twin in twins.values():
        graph.variables.pop(id(twin), None)
    return ConcreteFunction(
        graph,
        graph.captured,
        structure.unflatten(named_types),
        layout.unflatten(outputs),
        graph.variables.values(),
        argument_names,
        defaults,
    )


def placeholders(graph: Graph, spec: TypeSpec, name: str) -> Any:
    return nest.map_structure(
        lambda part: graph.add_argument(Spec.of(part.dtype, part.shape), part.name or name),
        spec,
        expand_composites=True,
    )


def _as_output(graph: Graph, result: Any) -> GraphTensor:
    try:
        tensor = as_tensor(result)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"A tf.function returns nests of tensors, of values that convert to tensors and of None, "
            f"but {graph.name} returned a {type(result).__name__}."
        ) from error
    # Each output is a tensor of its own, so that a tape can tell it from an input or from another output.
    return graph.capture(views.Identity(tensor))
