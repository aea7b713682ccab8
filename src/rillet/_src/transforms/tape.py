"""`tf.GradientTape`."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator
from typing import Any, Self

from rillet._src.core import dtypes, nest
from rillet._src.core.convert import as_tensor
from rillet._src.core.scope import Scope, thread
from rillet._src.core.tensor import Tensor
from rillet._src.ops import creation, shapes, views
from rillet._src.ops.indexed_slices import IndexedSlices
from rillet._src.transforms.backprop import DIFFERENTIABLE, Gradient, Record


class UnconnectedGradients(enum.Enum):
    """What stands for the gradient of a source that the target does not depend on."""

    NONE = "none"
    ZERO = "zero"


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
            elif _is_variable(leaf):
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
        if self._used:
            raise RuntimeError("This tape has been used. Pass persistent=True to call gradient again.")
        zeros = UnconnectedGradients(unconnected_gradients) is UnconnectedGradients.ZERO
        leaves, structure = nest.flatten_with_structure(sources)
        tracked = [_as_tracked(leaf, "sources") for leaf in leaves]
        seeds = _seeds(target, output_gradients)
        if not self._persistent:
            self.__exit__()
            self._used = True
        gradients = self.backward(seeds, tracked, consume=not self._persistent)
        for position, (leaf, gradient) in enumerate(zip(leaves, gradients, strict=True)):
            if gradient is None and zeros:
                gradients[position] = creation.ZerosLike(leaf)
        return structure.unflatten(gradients)


def _is_variable(value: Any) -> bool:
    """Other libraries' variables count too, if they have a handle."""
    handle = getattr(value, "handle", None)
    return isinstance(handle, Tensor) and handle.dtype is dtypes.resource


def _as_tracked(value: Any, argument: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if _is_variable(value):
        return value.handle  # type: ignore[no-any-return]
    raise TypeError(f"`{argument}` must hold tensors or variables, got {type(value).__name__} {value!r}.")


def _seeds(target: Any, output_gradients: Any) -> list[tuple[Tensor, Gradient]]:
    targets = nest.flatten(target)
    given = [None] * len(targets) if output_gradients is None else nest.flatten(output_gradients)
    if len(given) != len(targets):
        raise ValueError(f"`output_gradients` needs one entry per target: {len(targets)}, got {len(given)}.")
    seeds = []
    for leaf, gradient in zip(targets, given, strict=True):
        if isinstance(leaf, IndexedSlices):
            leaf, gradient = leaf.values, getattr(gradient, "values", gradient)
        tracked = _as_tracked(leaf, "target")
        if leaf.dtype.is_floating or leaf.dtype.is_complex:
            seeds.append((tracked, _seed(as_tensor(leaf), gradient)))
    return seeds


def _seed(target: Tensor, given: Any) -> Gradient:
    if given is None:
        return creation.OnesLike(target)  # type: ignore[no-any-return]
    if isinstance(given, IndexedSlices) and given.dtype is target.dtype:
        return given
    seed = as_tensor(given, target.dtype)
    wanted, got = target.shape.as_tuple(), seed.shape.as_tuple()
    if wanted is not None and got is not None:
        if wanted == got and None not in got:
            return seed
        pairs = zip(got[::-1], wanted[::-1], strict=False)
        if len(got) > len(wanted) or any(b is not None and a not in (1, b, None) for a, b in pairs):
            raise ValueError(f"`output_gradients` must broadcast to the target's shape {wanted}, got {got}.")
    return views.BroadcastTo(seed, shapes.shape_of(target))  # type: ignore[no-any-return]
