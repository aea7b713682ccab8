"""Repeating a graph at run time: the While op, and `while_loop` on nests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rillet._src.core import nest
from rillet._src.core.composite import CompositeTensor
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import BadInput
from rillet._src.core.dispatch import dispatch
from rillet._src.core.op import Op
from rillet._src.core.scope import thread
from rillet._src.core.shape import TensorShape, as_shape
from rillet._src.core.spec import Array, Spec, extents_of
from rillet._src.core.tensor import Tensor
from rillet._src.core.tensor_spec import TypeSpec
from rillet._src.graph.graph import Graph
from rillet._src.ops import logic
from rillet._src.ops.shapes import EnsureShape
from rillet._src.transforms import loops_derivatives, subgraphs
from rillet._src.transforms.autograph import conversion
from rillet._src.transforms.narrowing import narrow_loop


def _rule(
    inputs: list[Spec], cond: Graph, body: Graph, output_shapes: Sequence[TensorShape], **hints: Any
) -> list[Spec]:
    for graph in cond, body:
        subgraphs.check_inputs(graph, inputs)
    subgraphs.check_dtypes(f"outputs of {body.name}", body.outputs, [spec.dtype for spec in inputs])
    if len(cond.outputs) != 1:
        raise BadInput(f"needs {cond.name} to return one value, got {len(cond.outputs)}")
    if output_shapes and len(output_shapes) != len(inputs):
        raise BadInput(f"needs one of output_shapes per output, got {len(output_shapes)}")
    specs = []
    for at, (spec, after, steady) in enumerate(
        zip(inputs, body.outputs, subgraphs.unchanged(body), strict=True)
    ):
        specs.append(subgraphs.loosest(spec, spec if steady else after._spec))
        if output_shapes and not steady:
            specs[-1].extents = extents_of(output_shapes[at])
    return specs


def _kernel(values: list[Array], cond: Graph, body: Graph, **hints: Any) -> list[Array]:
    while subgraphs.is_true(subgraphs.run_on_arrays(cond, values)[0]):
        values = subgraphs.run_on_arrays(body, values)
    return values


While, StatelessWhile = (
    Op(
        name,
        "input: T -> output: T; T: list(type); cond: func; body: func; output_shapes: list(shape) = [];"
        "parallel_iterations: int = 10",
        rule=_rule,
        any_rank=True,
        kernel=_kernel,
        stateful=name == "While",
        narrow=narrow_loop,
        prepare=lambda op, inputs, attrs: loops_derivatives.prepare(op, inputs, attrs),
        vjp=lambda call, *upstream: loops_derivatives.vjp(call, *upstream),
        jvp=lambda call, *tangents: loops_derivatives.jvp(call, *tangents),
    )
    for name in ("While", "StatelessWhile")
)


def apply_loop(cond: Graph, body: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Run finished graphs as a loop. The shapes of the body's inputs hold throughout."""
    attrs = {"cond": cond, "body": body, "output_shapes": tuple(tensor.shape for tensor in body.inputs)}
    return dispatch(While if subgraphs.has_state([cond, body]) else StatelessWhile, inputs, attrs)


def close_loop(cond: Graph, body: Graph, initial: Sequence[Tensor]) -> list[Tensor]:
    """Finish two freshly traced graphs, and give the loop's inputs. Captures go round unchanged."""
    captured = subgraphs.share_captures([cond, body])
    body.outputs += body.arguments[len(initial) :]
    return [*initial, *captured]


def while_loop(
    cond: Callable[..., Any],
    body: Callable[..., Any],
    loop_vars: Sequence[Any],
    shape_invariants: Any = None,
    maximum_iterations: Any = None,
) -> Any:
    """Replace `loop_vars`, a list or tuple of nests, by `body(*loop_vars)` while `cond(*loop_vars)` holds.

    `shape_invariants` is nested likewise. Its leaves are shapes or specs, or None for the initial shape.
    """
    limit = None if maximum_iterations is None else as_tensor(maximum_iterations)
    if limit is not None and limit.ndim not in (0, None):
        raise ValueError(f"`maximum_iterations` must be a scalar, got shape {limit.shape}.")
    if thread.scope.trace is None:
        return _run_now(cond, body, loop_vars, limit)
    cond, body = conversion.converted(cond), conversion.converted(body)
    variables = _Variables(loop_vars)
    initial, specs = variables.tensors, variables.specs(shape_invariants)
    count = len(initial)
    if limit is not None:
        initial, specs = [*initial, as_tensor(0, limit.dtype)], [*specs, Spec(limit.dtype, ())]

    def test(arguments: list[Tensor]) -> list[Tensor]:
        going = subgraphs.as_predicate(cond(*variables.holding(arguments[:count])))
        return [going if limit is None else logic.LogicalAnd(arguments[count] < limit, going)]

    def step(arguments: list[Tensor]) -> list[Tensor]:
        results = variables.after(body(*variables.holding(arguments[:count])), specs)
        return [*results, *(counter + 1 for counter in arguments[count:])]

    graphs = subgraphs.traced("while_cond", specs, test), subgraphs.traced("while_body", specs, step)
    return variables.holding(apply_loop(*graphs, close_loop(*graphs, initial))[:count])


def _as_sequence(result: Any, loop_vars: Sequence[Any]) -> Any:
    """What a body returned, in a container like that of `loop_vars`. A single variable may come bare."""
    if not isinstance(result, list | tuple):
        result = [result]
    elif len(loop_vars) == 1 and nest.is_nested(only := loop_vars[0]):
        is_bare = len(result) != 1 or (len(nest.flatten(only)) == 1 and not nest.is_nested(result[0]))
        result = [result] if is_bare else result
    try:
        nest.assert_same_structure(list(loop_vars), list(result), check_types=False)
    except ValueError as error:
        raise ValueError(f"The body of a loop must return the structure of its variables. {error}") from None
    return result


def _converted(leaf: Any) -> Any:
    return leaf if leaf is None or isinstance(leaf, CompositeTensor) else as_tensor(leaf)


def _run_now(
    cond: Callable[..., Any], body: Callable[..., Any], loop_vars: Sequence[Any], limit: Tensor | None
) -> Any:
    values, count = loop_vars, 0
    most = None if limit is None else limit.numpy()
    while (most is None or count < most) and cond(*values):
        values, count = _as_sequence(body(*values), loop_vars), count + 1
    return nest.map_structure(_converted, values)


class _Variables:
    """A loop's nest of variables, as flat tensors and back."""

    def __init__(self, loop_vars: Sequence[Any]) -> None:
        self._given = loop_vars
        leaves, self._structure = nest.flatten_with_structure(loop_vars)
        self._alternatives = [[_converted(leaf)] for leaf in leaves]
        self._parts = [subgraphs.parts_of(leaf) for (leaf,) in self._alternatives]
        self.tensors = [part for parts in self._parts for part in parts]

    def holding(self, tensors: Sequence[Tensor]) -> Any:
        return self._structure.unflatten(subgraphs.rebuilt(self._alternatives, tensors))

    def _name(self, leaf: int) -> str:
        return "loop_vars" + "".join(f"[{key!r}]" for key in self._structure.paths()[leaf])

    def specs(self, shape_invariants: Any) -> list[Spec]:
        invariants: list[Any] = [None] * len(self._parts)
        if shape_invariants is not None:
            try:
                invariants = self._structure.flatten_up_to(shape_invariants)
            except ValueError as error:
                raise ValueError(f"`shape_invariants` must be nested like `loop_vars`: {error}") from None
        specs: list[Spec] = []
        for leaf, (parts, invariant) in enumerate(zip(self._parts, invariants, strict=True)):
            shapes = _invariant_shapes(self._alternatives[leaf][0], parts, invariant)
            for part, shape in zip(parts, shapes, strict=True):
                if not part.shape.is_compatible_with(shape):
                    raise ValueError(
                        f"The shape invariant {shape} of {self._name(leaf)} does not cover "
                        f"its initial shape {part.shape}."
                    )
                if not part.shape.is_subtype_of(shape):
                    self.tensors[len(specs)] = EnsureShape(part, shape=shape)
                specs.append(Spec(part.dtype, extents_of(shape), None, part._spec.held))
        return specs

    def after(self, result: Any, specs: Sequence[Spec]) -> list[Tensor]:
        """The tensors in what the body returned, which must suit the next iteration."""
        tensors: list[Tensor] = []
        for leaf, value in enumerate(nest.flatten(_as_sequence(result, self._given))):
            before, name = self._alternatives[leaf][0], self._name(leaf)
            if isinstance(before, Tensor) and value is not None and not hasattr(value, "_joined"):
                value = as_tensor(value, hint=before.dtype)
            parts = subgraphs.parts_of(value)
            message = f"{name} enters the loop as {before!r}, but is {value!r} after one iteration."
            if not subgraphs.same_kind(before, value):
                raise ValueError(message)
            if [part.dtype for part in parts] != [part.dtype for part in self._parts[leaf]]:
                raise TypeError(f"{message} Its dtype must stay the same.")
            for part, spec in zip(parts, specs[len(tensors) :], strict=False):
                if not part.shape.is_subtype_of(spec.shape):
                    raise ValueError(
                        f"{name} enters the loop with shape {spec.shape}, but has shape {part.shape} after "
                        "one iteration. To let it vary, give a less specific shape in `shape_invariants`."
                    )
            self._alternatives[leaf].append(value)
            tensors += parts
        return tensors


def _invariant_shapes(value: Any, parts: Sequence[Tensor], invariant: Any) -> list[TensorShape]:
    if invariant is None or value is None or hasattr(value, "_joined"):
        return [part.shape for part in parts]
    if isinstance(invariant, TypeSpec):
        return [spec.shape for spec in nest.flatten(invariant, expand_composites=True)]
    if not isinstance(value, Tensor):
        raise TypeError(
            f"The shape invariant of a {type(value).__name__} must be a TypeSpec, got {invariant!r}."
        )
    return [as_shape(invariant)]
