"""Jacobians: a tape's backward pass, batched over the elements of the target."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rillet._src.core import dtypes, nest
from rillet._src.core.convert import as_tensor
from rillet._src.core.scope import thread, tracing
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import Tensor
from rillet._src.graph.graph import Graph, replay
from rillet._src.ops import checks, creation, joining, logic, reductions, shapes, views
from rillet._src.ops.batch import Batch, Example, Extent, stacked
from rillet._src.ops.variable import note_access
from rillet._src.transforms.batching import Fallback, vectorize, with_shape
from rillet._src.transforms.batching_lists import one_by_one

if TYPE_CHECKING:
    from rillet._src.transforms.tape import GradientTape


def jacobian(
    tape: GradientTape,
    target: Any,
    sources: Any,
    unconnected_gradients: Any = "none",
    parallel_iterations: int | None = None,
    experimental_use_pfor: bool = True,
) -> Any:
    """Per source, the derivative of each element of `target`, of shape `target.shape + source.shape`."""
    _check_options(tape, parallel_iterations, experimental_use_pfor)
    leaves, structure = nest.flatten_with_structure(sources)
    value = _value_of(target, "target")
    shape, size = shapes.shape_of(value), _size(value, 0)

    def row(index: Tensor) -> Any:
        seed = views.Reshape(_unit(index, size, value), shapes.shape_of(value))
        return tape.gradient(target, leaves, seed, unconnected_gradients)

    results = _rows(row, size, parallel_iterations, experimental_use_pfor)
    for position, (rows, source) in enumerate(zip(results, leaves, strict=True)):
        if rows is not None:
            whole = views.Reshape(rows, joining.ConcatV2([shape, shapes.shape_of(rows)[1:]], 0))
            results[position] = with_shape(whole, value.shape.concatenate(source.shape))
    return structure.unflatten(results)


def batch_jacobian(
    tape: GradientTape,
    target: Any,
    source: Any,
    unconnected_gradients: Any = "none",
    parallel_iterations: int | None = None,
    experimental_use_pfor: bool = True,
) -> Tensor:
    """The Jacobian of each `target[i]` for `source[i]`, the only row that it may depend on."""
    _check_options(tape, parallel_iterations, experimental_use_pfor)
    value, origin = _value_of(target, "target"), _value_of(source, "source")
    _check_batches(value, origin)
    size = _size(value, 1)

    def row(index: Tensor) -> Any:
        seed = stacked(_unit(index, size, value), shapes.extent(value, 0))
        return tape.gradient(target, [source], views.reshape_like(seed, value), unconnected_gradients)

    (rows,) = _rows(row, size, parallel_iterations, experimental_use_pfor)
    shape = joining.ConcatV2([shapes.shape_of(value), shapes.shape_of(origin)[1:]], 0)
    if rows is None:  # as in TensorFlow, whatever `unconnected_gradients` says
        whole = creation.Fill(shape, as_tensor(0, value.dtype))
    else:
        flat = views.Reshape(rows, [size, shapes.extent(origin, 0), _size(origin, 1)])
        whole = views.Reshape(Batch.moved(flat, 0, 1), shape)
    return with_shape(whole, value.shape.concatenate(origin.shape[1:]))


def _check_options(tape: GradientTape, parallel_iterations: int | None, vectorized: bool) -> None:
    if parallel_iterations is not None and parallel_iterations < 1:
        raise ValueError(f"`parallel_iterations` must be None or positive, got {parallel_iterations}.")
    if not vectorized and thread.scope.trace is None and not tape._persistent:
        raise RuntimeError(
            "An eager Jacobian with experimental_use_pfor=False needs a tape with persistent=True."
        )


def _value_of(value: Any, argument: str) -> Tensor:
    if not isinstance(value, Tensor) and not hasattr(value, "handle"):
        raise TypeError(f"`{argument}` must be one tensor or variable, got a {type(value).__name__}.")
    return as_tensor(value)


def _check_batches(target: Tensor, source: Tensor) -> None:
    needed = "batch_jacobian needs a target and a source of rank 2 or more, with equal first dimensions"
    if {target.ndim, source.ndim} & {0, 1} or not target.shape[:1].is_compatible_with(source.shape[:1]):
        raise ValueError(f"{needed}, got shapes {target.shape} and {source.shape}.")
    lengths = [shapes.extent(x, 0) for x in (target, source)]
    if not all(isinstance(length, int) for length in lengths):
        checks.Assert(logic.Equal(*lengths), [f"{needed}, got", *lengths])


def _size(x: Tensor, first_axis: int) -> Extent:
    """The product of the extents from this axis on."""
    if (count := x.shape[first_axis:].num_elements()) is not None:
        return count
    return as_tensor(reductions.Prod(shapes.shape_of(x)[first_axis:], 0))


def _unit(index: Tensor, size: Extent, like: Tensor) -> Tensor:
    return reductions.converted(logic.Equal(creation.Range(0, size, 1), index), like.dtype)


def _rows(row: Callable[[Tensor], Any], size: Extent, at_once: int | None, vectorized: bool) -> list[Any]:
    """Per source, None or the gradients that `row` gives for each index, along a new first axis."""

    def dense(index: Tensor) -> list[Tensor | None]:
        return [None if gradient is None else as_tensor(gradient) for gradient in row(index)]

    if not vectorized and thread.scope.trace is None and size:
        # Nothing is traced, so a custom gradient may look at its values.
        columns = zip(*(dense(as_tensor(index)) for index in range(int(size))), strict=True)  # type: ignore[arg-type]
        return [None if column[0] is None else joining.Pack(column) for column in columns]
    graph = Graph("jacobian_row", thread.scope.trace)
    with tracing(graph):
        gradients = dense(graph.add_argument(Spec(dtypes.int32, ()), "index"))
        graph.outputs = [graph.capture(gradient) for gradient in gradients if gradient is not None]
    for variable in graph.variables.values():
        note_access(variable)
    indices = Example(creation.Range(0, size, 1))
    if not vectorized:
        results = one_by_one(lambda inputs: replay(graph, inputs), [indices, *graph.captured], size)
    elif at_once is None or (isinstance(size, int) and size <= at_once):
        results = vectorize(graph, [indices, *graph.captured], size, Fallback())
    else:
        results = _in_chunks(graph, size, at_once)
    found = iter(results)
    return [None if gradient is None else next(found) for gradient in gradients]


def _in_chunks(graph: Graph, size: Extent, at_once: int) -> list[Tensor]:
    """The last chunk is filled up with indices past the end, whose rows are dropped."""
    count = (size + at_once - 1) // at_once
    chunks = views.Reshape(creation.Range(0, count * at_once, 1), [count, at_once])

    def chunk(indices: list[Tensor]) -> list[Tensor]:
        return vectorize(graph, [Example(indices[0]), *graph.captured], at_once, Fallback())

    return [
        views.Reshape(rows, Batch.prefixed(count * at_once, shapes.shape_of(rows)[2:]))[:size]
        for rows in one_by_one(chunk, [Example(chunks)], count)
    ]
