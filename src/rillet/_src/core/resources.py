"""State that lives behind a resource handle."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable

from rillet._src.core import errors
from rillet._src.core.arrays import aligned_empty
from rillet._src.core.spec import Array, Spec


class Resource:
    """What a tensor of dtype `resource` holds."""

    __slots__ = ("__weakref__", "held", "name")

    def __init__(self, name: str, held: Spec | None = None) -> None:
        self.name = name
        self.held = held


next_version = itertools.count(1).__next__
latest_version = [0]
"""Changes after every write to any variable, so one comparison shows that none has moved."""


class VariableBuffer(Resource):
    """A variable's value: copy-on-write, so that what was read never changes.

    Compiled programs update `owned` in place. They hold `lock` meanwhile and then set the versions.
    """

    __slots__ = ("array", "lock", "owned", "version")

    def __init__(self, name: str, held: Spec) -> None:
        super().__init__(name, held)
        self.array: Array | None = None
        self.owned: Array | None = None  # `array` while no tensor shares it
        self.lock = threading.RLock()
        self.version = 0
        _variables[id(self)] = self

    def peek(self) -> Array:
        """The value, for use only while `lock` is held."""
        if self.array is None:
            message = f"Variable {self.name} has no value: it was never assigned, or has been destroyed."
            raise errors.FailedPreconditionError(None, None, message)
        return self.array

    def read(self) -> Array:
        with self.lock:
            self.owned = None
            return self.peek()

    def assign(self, array: Array | None) -> None:
        with self.lock:
            self.array, self.owned = array, None
            self.version = latest_version[0] = next_version()

    def update(self, function: Callable[[Array], Array]) -> None:
        """Replace the value with `function(value)`, atomically."""
        with self.lock:
            self.assign(function(self.peek()))

    def own(self) -> Array:
        """The value in memory that may be written. The caller holds `lock`."""
        if self.owned is None:
            shared = self.peek()
            copy = aligned_empty(shared.shape, shared.dtype)
            copy[...] = shared
            self.array = self.owned = copy
        return self.owned


_variables: weakref.WeakValueDictionary[int, VariableBuffer] = weakref.WeakValueDictionary()
_forking = threading.local()


def _hold_variables() -> None:
    """A child must not inherit a half-done update, nor a lock whose owner did not come along."""
    _forking.held = []
    alive = filter(None, (reference() for reference in _variables.valuerefs()))
    for variable in sorted(alive, key=id):  # the order in which programs take them
        variable.lock.acquire()
        _forking.held.append(variable.lock)


def _release_variables() -> None:
    while _forking.held:
        _forking.held.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_variables, after_in_parent=_release_variables, after_in_child=_release_variables
    )
