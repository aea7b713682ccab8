"""`tf.autograph.experimental.set_loop_options`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple


class LoopOptions(NamedTuple):
    maximum_iterations: Any = None
    shape_invariants: Sequence[tuple[Any, Any]] = ()


def set_loop_options(
    parallel_iterations: Any = None,
    swap_memory: Any = None,
    maximum_iterations: Any = None,
    shape_invariants: Sequence[tuple[Any, Any]] | None = None,
) -> LoopOptions:
    """As the first statement of a loop on tensors, limit its iterations or let (tensor, shape) pairs vary."""
    return LoopOptions(maximum_iterations, shape_invariants or ())
