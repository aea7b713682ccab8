"""The custom gradients of a loaded SavedModel. Each becomes a graph when it is first needed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rillet._src.core import nest
from rillet._src.core.op import Op
from rillet._src.core.scope import init_scope
from rillet._src.core.tensor import Tensor
from rillet._src.core.tensor_spec import TensorSpec
from rillet._src.formats.checkpoint_reader import blaming
from rillet._src.formats.saved_functions import SavedTrace
from rillet._src.graph.graph import Graph, replay
from rillet._src.transforms import vspace
from rillet._src.transforms.carried import Gradients, carrier


class ForwardValue(NamedTuple):
    """A tensor of a forward function that a gradient function reads."""

    function: str
    name: str


def attach(
    trace: SavedTrace, inputs: Sequence[Tensor], find: Callable[[str, str], Tensor | None]
) -> tuple[Op, list[Tensor]] | None:
    """The op for a marked IdentityN of `inputs`, and its further inputs. None if the file lacks a part.

    The saved function takes a gradient per input and returns one, or None. The results come first, and get
    none.
    """
    layout = nest.flatten(trace.outputs)
    usable = len(layout) == len(inputs) and all(s is None or isinstance(s, TensorSpec) for s in layout)
    if not usable or any(map(_is_unsupported, trace.bound)):
        return None
    found = [find(*item) for item in trace.bound if isinstance(item, ForwardValue)]
    reads = [tensor for tensor in found if tensor is not None]
    if len(reads) < len(found):
        return None
    results = next((at for at, spec in enumerate(layout) if spec is not None), len(layout))

    def bound(saved: Sequence[Tensor]) -> list[Tensor]:
        rest = iter(saved)
        return [
            next(rest) if isinstance(b, ForwardValue) else vspace.as_tracked(b, "bound") for b in trace.bound
        ]

    @functools.cache
    def graph() -> Graph:
        if missing := trace.library.missing_for_function(trace.name):
            names = ", ".join(sorted(missing))
            raise LookupError(f"A loaded tf.custom_gradient needs ops that are not supported: {names}.")
        with blaming(trace.source), init_scope():
            specs = [*map(vspace.vector_spec, inputs), *(tensor._spec for tensor in bound(reads))]
            return trace.library.function(trace.name, specs)

    def backward(upstream: Sequence[Tensor], sources: Sequence[Tensor], saved: Sequence[Tensor]) -> Gradients:
        # It reads only the results' gradients, so the sources just fill their places.
        outputs = iter(replay(graph(), [*upstream, *sources, *bound(saved)]))
        return [
            None if spec is None else vspace.fitted(next(outputs), source, "A loaded custom gradient")
            for spec, source in zip(layout[results:], sources, strict=True)
        ]

    return carrier(results, len(inputs) - results, backward), reads


def _is_unsupported(item: object) -> bool:
    return not (isinstance(item, ForwardValue | Tensor) or vspace.is_variable(item))
