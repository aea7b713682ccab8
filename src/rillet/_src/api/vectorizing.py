"""`tf.vectorized_map`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from rillet._src.core import dtypes, nest
from rillet._src.core.convert import as_tensor
from rillet._src.core.scope import executing_eagerly
from rillet._src.core.tensor import Tensor
from rillet._src.core.tensor_spec import TensorSpec
from rillet._src.ops import joining, shapes, views
from rillet._src.ops.batch import Example, Extent
from rillet._src.ops.indexed_slices import IndexedSlices
from rillet._src.ops.variable import note_access
from rillet._src.transforms.autograph.conversion import converted
from rillet._src.transforms.autograph.switch import is_active
from rillet._src.transforms.batching import Fallback, vectorize
from rillet._src.transforms.function import function


def vectorized_map(
    fn: Callable[[Any], Any], elems: Any, fallback_to_while_loop: bool = True, warn: bool = True
) -> Any:
    """`fn` on each row of `elems`, stacked. Every op of `fn` runs once, on all the rows together."""
    leaves, structure = nest.flatten_with_structure(elems)
    tensors = [as_tensor(leaf) for leaf in leaves]
    size = _batch_size(tensors)

    def example(*rows: Tensor) -> Any:
        return nest.map_structure(_dense, converted(fn)(structure.unflatten(rows)))

    specs = [TensorSpec(x.shape[1:], x.dtype) for x in tensors]
    traced = function(example, autograph=is_active() or executing_eagerly()).get_concrete_function(*specs)
    if any(output.dtype in (dtypes.variant, dtypes.resource) for output in traced.graph.outputs):
        raise TypeError("vectorized_map cannot stack a TensorArray or a handle. Return its contents instead.")
    for variable in traced.variables:
        note_access(variable)
    inputs = [*(_rows(x, size) for x in tensors), *traced.captured_inputs]
    results = iter(vectorize(traced.graph, inputs, size, Fallback(fallback_to_while_loop, warn)))
    return nest.map_structure(lambda leaf: None if leaf is None else next(results), traced.structured_outputs)


def _dense(result: Any) -> Any:
    return as_tensor(result) if isinstance(result, IndexedSlices) else result


def _batch_size(tensors: list[Tensor]) -> Extent:
    """The length that the tensors share. One of length 1 serves every example."""
    shown = ", ".join(str(x.shape) for x in tensors) or "nothing"
    if not tensors or any(x.ndim == 0 for x in tensors):
        raise ValueError(f"vectorized_map needs `elems` to hold tensors of rank 1 or more, got {shown}.")
    lengths = [shapes.extent(x, 0) for x in tensors]
    known = {length for length in lengths if isinstance(length, int)} - {1}
    if len(known) > 1:
        raise ValueError(f"vectorized_map needs `elems` of one length, or of length 1, got shapes {shown}.")
    unknown = [length for length in lengths if isinstance(length, Tensor)]
    if known or not unknown:
        return min(known, default=1)
    return as_tensor(functools.reduce(shapes.BroadcastArgs, [joining.Pack([n]) for n in unknown]))[0]


def _rows(x: Tensor, size: Extent) -> Tensor:
    length = x.shape[0]
    if length == 1:
        return x[0]
    if length is None:
        x = views.BroadcastTo(x, joining.ConcatV2([[size], shapes.shape_of(x)[1:]], 0))
    return Example(x)
