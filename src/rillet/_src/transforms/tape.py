"""`tf.GradientTape`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Self

from rillet._src.core import dtypes, nest
from rillet._src.core.scope import Scope, thread
from rillet._src.core.tensor import Tensor
from rillet._src.ops import creation
from rillet._src.ops.indexed_slices import IndexedSlices
from rillet._src.transforms import vspace
from rillet._src.transforms.backprop import Record
from rillet._src.transforms.backprop import UnconnectedGradients as UnconnectedGradients
from rillet._src.transforms.vspace import DIFFERENTIABLE, INEXACT, Gradient


class GradientTape(Record):
    """Records the ops that run in its `with` block, to differentiate them afterwards."""

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        super().__init__()
        self._persistent = persistent
        self._watch_accessed_variables = watch_accessed_variables
        self._variables: dict[int, Any] = {}
        self._scope: Scope | None = None  # where it is recording
        self._used = False

    def __enter__(self) -> Self:
        if self._scope is not None:
            raise ValueError("This tape is already recording, so it cannot be entered again.")
        if self._used:
            self._used, self._variables = False, {}
        self._scope = thread.scope
        self._scope.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._scope is not None:
            self._scope.remove(self)
            self._scope = None

    def watch(self, tensor: Any) -> None:
        """Follow a tensor or variable, or a nest of them, from now on."""
        for leaf in nest.flatten(tensor, expand_composites=True):
            if isinstance(leaf, Tensor):
                self.track(leaf)
            elif vspace.is_variable(leaf):
                self._watch_variable(leaf)
            else:
                raise ValueError(f"A tape watches tensors and variables, got {type(leaf).__name__} {leaf!r}.")

    def variable_accessed(self, variable: Any) -> None:
        if self._watch_accessed_variables and variable.trainable:
            self._watch_variable(variable)

    def _watch_variable(self, variable: Any) -> None:
        handle = variable.handle
        self._variables[id(handle)] = variable
        if variable.dtype in DIFFERENTIABLE:
            self.track(handle)

    def watched_variables(self) -> tuple[Any, ...]:
        """The variables that it watches, in the order that they were created."""
        return tuple(sorted(self._variables.values(), key=lambda variable: getattr(variable, "_serial", 0)))

    @contextlib.contextmanager
    def stop_recording(self) -> Iterator[None]:
        """Leave the ops of a `with` block off this tape."""
        scope = self._scope
        if scope is None:
            raise RuntimeError("This tape is not recording, so it cannot be paused.")
        self.__exit__()
        try:
            yield
        finally:
            self._scope = scope
            scope.add(self)

    def reset(self) -> None:
        """Forget everything recorded and watched so far."""
        if self._scope is None:
            raise ValueError("This tape is not recording, so it cannot be reset.")
        self.clear()
        self._variables = {}

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: UnconnectedGradients | str = UnconnectedGradients.NONE,
    ) -> Any:
        """The gradient of the sum of the targets with respect to each source, nested like `sources`."""
        self._check_unused()
        zeros = UnconnectedGradients(unconnected_gradients) is UnconnectedGradients.ZERO
        leaves, structure = nest.flatten_with_structure(sources)
        tracked = [vspace.as_tracked(leaf, "sources") for leaf in leaves]
        seeds = seeds_for(target, output_gradients)
        if not self._persistent:
            self.__exit__()
            self._used = True
        gradients = self.backward(seeds, tracked, consume=not self._persistent)
        for position, (leaf, gradient) in enumerate(zip(leaves, gradients, strict=True)):
            if gradient is None and zeros:
                gradients[position] = creation.ZerosLike(leaf)
        return structure.unflatten(gradients)

    def jacobian(
        self,
        target: Any,
        sources: Any,
        unconnected_gradients: UnconnectedGradients | str = UnconnectedGradients.NONE,
        parallel_iterations: int | None = None,
        experimental_use_pfor: bool = True,
    ) -> Any:
        """The derivative of each element of `target` with respect to each element of each source."""
        from rillet._src.transforms.jacobian import jacobian

        return jacobian(
            self, target, sources, unconnected_gradients, parallel_iterations, experimental_use_pfor
        )

    def batch_jacobian(
        self,
        target: Any,
        source: Any,
        unconnected_gradients: UnconnectedGradients | str = UnconnectedGradients.NONE,
        parallel_iterations: int | None = None,
        experimental_use_pfor: bool = True,
    ) -> Any:
        """The Jacobian of each row of `target` with respect to the same row of `source`."""
        from rillet._src.transforms.jacobian import batch_jacobian

        return batch_jacobian(
            self, target, source, unconnected_gradients, parallel_iterations, experimental_use_pfor
        )

    def _check_unused(self) -> None:
        if self._used:
            raise RuntimeError("This tape has been used. Pass persistent=True to differentiate again.")


def seeds_for(
    target: Any, output_gradients: Any, argument: str = "output_gradients"
) -> list[tuple[Tensor, Gradient]]:
    """Each differentiable target with the gradient that starts its backward pass."""
    targets = nest.flatten(target)
    given = [None] * len(targets) if output_gradients is None else nest.flatten(output_gradients)
    if len(given) != len(targets):
        raise ValueError(f"`{argument}` needs one entry per target: {len(targets)}, got {len(given)}.")
    seeds: list[tuple[Tensor, Gradient]] = []
    for leaf, gradient in zip(targets, given, strict=True):
        if isinstance(leaf, IndexedSlices):
            leaf, gradient = leaf.values, getattr(gradient, "values", gradient)
        tracked = vspace.as_tracked(leaf, "target")
        if gradient is None:
            if leaf.dtype in INEXACT:
                seeds.append((tracked, vspace.ones_for(tracked)))
        elif leaf.dtype in INEXACT or leaf.dtype is dtypes.variant:
            seeds.append((tracked, vspace.fitted(gradient, tracked, f"`{argument}`")))
    return seeds
