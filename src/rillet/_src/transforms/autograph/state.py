"""The variables, attributes and items that a statement may change, and their values around it."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rillet._src.core import dtypes, nest
from rillet._src.core.composite import CompositeTensor
from rillet._src.core.convert import literal
from rillet._src.core.tensor import EagerTensor, Tensor
from rillet._src.ops import creation, lists
from rillet._src.transforms import subgraphs

RETURNED, RESULT = "<returned>", "<result>"
UNSET: Any = type("Unset", (), {"__repr__": lambda self: "unset"})()
PLAIN = bool | int | float | complex | str | bytes | np.generic
"""Python values that become tensors only where they vary."""


class Need(enum.IntEnum):
    """How much a variable's value matters after a statement."""

    DEAD = 0
    OPTIONAL = 1
    """Only a nested function could read it. It is left unset if it cannot pass through the graph."""
    IF_SET = 2
    """It is read only after a jump, or in a later iteration. Where it is unset, it will not be read."""
    REQUIRED = 3
    FLAG = 4


class Jump(enum.IntEnum):
    NONE = 0
    LOOP = 1
    RETURN = 2


class Slot(NamedTuple):
    """A place that holds a value, or `UNSET`."""

    name: str
    need: Need
    reach: Jump
    """The widest jump after which its value may still be read."""
    get: Callable[[], Any]
    set: Callable[[Any], None]

    @property
    def title(self) -> str:
        return "the return value" if self.name == RESULT else f"`{self.name}`"


def _slot(role: tuple[str, int, int], get: Callable[[], Any], put: Any, delete: Any, absent: Any) -> Slot:
    def read() -> Any:
        try:
            return get()
        except absent:
            return UNSET

    def write(value: Any) -> None:
        if not is_same(value, read()):
            delete() if value is UNSET else put(value)

    return Slot(role[0], Need(role[1]), Jump(role[2]), read, write)


def _attribute_slot(role: tuple[str, int, int], owner: Callable[[], Any], name: str, absent: Any) -> Slot:
    put, delete = lambda value: setattr(owner(), name, value), lambda: delattr(owner(), name)
    return _slot(role, lambda: getattr(owner(), name), put, delete, absent)


def _item_slot(
    role: tuple[str, int, int], owner: Callable[[], Any], key: Callable[[], Any], absent: Any
) -> Slot:
    put, delete = lambda value: owner().__setitem__(key(), value), lambda: owner().__delitem__(key())
    return _slot(role, lambda: owner()[key()], put, delete, absent)


class State:
    """Converted code makes one for each statement that it runs, so all the work waits until it is needed.

    `scope` is a function that closes over the variables, which have `roles`. `skip` and `stop` name the flags
    that end the present block and the statement's own loop. Each path is its text, a function for its owner,
    and an attribute's name or a function for an item's key.
    """

    def __init__(
        self,
        scope: Any = None,
        roles: Any = (),
        skip: str | None = None,
        stop: str | None = None,
        *paths: Any,
    ) -> None:
        self._scope, self._roles, self._skip, self.stop, self._paths = scope, roles, skip, stop, paths

    @functools.cached_property
    def slots(self) -> list[Slot]:
        slots, scope = [], self._scope
        cells = dict(zip(scope.__code__.co_freevars, scope.__closure__ or (), strict=True)) if scope else {}
        for role in self._roles:
            if (cell := cells.get(role[0])) is not None:
                slots.append(_attribute_slot(role, _giving(cell), "cell_contents", ValueError))
            else:
                slots.append(_item_slot(role, _giving(scope.__globals__), _giving(role[0]), KeyError))
        absent = AttributeError, LookupError, NameError, TypeError
        for text, owner, key in sorted(self._paths, key=lambda path: len(path[0])):
            make = _attribute_slot if isinstance(key, str) else _item_slot
            slots.append(make((text, Need.REQUIRED, Jump.RETURN), owner, key, absent))
        return slots

    def flag(self, name: str | None) -> Any:
        """False, True or a tensor."""
        names = self._scope.__code__.co_freevars if name and self._scope else ()
        return self._scope.__closure__[names.index(name)].cell_contents if name in names else False

    def jump(self) -> Jump:
        """The jump that has certainly been made."""
        if self.flag(RETURNED) is True:
            return Jump.RETURN
        return Jump.LOOP if self.flag(self._skip) is True else Jump.NONE

    def assume_jump(self, flag: str) -> None:
        next(slot for slot in self.slots if slot.name == flag).set(True)

    def assume_no_jump(self) -> None:
        for slot in self.slots:
            if slot.need is Need.FLAG or slot.name == RESULT:
                slot.set(False if slot.need is Need.FLAG else UNSET)

    def save(self) -> list[Snapshot]:
        return [Snapshot(slot.get(), slot.need is not Need.DEAD) for slot in self.slots]

    def restore(self, snapshots: Sequence[Snapshot]) -> None:
        for slot, snapshot in zip(self.slots, snapshots, strict=True):
            slot.set(snapshot.holding(snapshot.leaves))


def _giving(value: Any) -> Callable[[], Any]:
    return lambda: value


class Snapshot:
    """A value as it is now, even if it is a list or a dict that is about to be changed in place."""

    def __init__(self, value: Any, deep: bool = True) -> None:
        self.value = value
        self.leaves, self.structure = [value], _LEAF
        if deep and not isinstance(value, range):
            with contextlib.suppress(TypeError):  # a dict whose keys cannot be sorted
                self.leaves, self.structure = nest.flatten_with_structure(value)

    def holding(self, leaves: Sequence[Any]) -> Any:
        """A value of this structure: the same object, if that still has these leaves."""
        if self.structure.is_leaf:
            return leaves[0]
        now = Snapshot(self.value)
        if now.structure == self.structure and all(map(is_same, now.leaves, leaves)):
            return self.value
        return self.structure.unflatten(leaves)

    def is_nested_like(self, other: Snapshot) -> bool:
        return self.structure.paths() == other.structure.paths()

    def __repr__(self) -> str:
        return _kind_of(self.value) if self.structure.is_leaf else repr(self.structure)


_LEAF = nest.flatten_with_structure(None)[1]


def _kind_of(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return f"a tensor of dtype {leaf.dtype.name} and shape {leaf.shape}"
    return (
        repr(leaf) if leaf is None or leaf is UNSET or isinstance(leaf, PLAIN) else f"a {type(leaf).__name__}"
    )


def is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, PLAIN) and repr(a) == repr(b))


def blank(leaf: Any) -> Any:
    """A stand-in for a leaf, for a path on which nobody will read it."""
    if not isinstance(leaf, Tensor | CompositeTensor):
        return leaf
    return subgraphs.rebuilt([[leaf]], [*map(_blank_tensor, subgraphs.parts_of(leaf))])[0]


def _blank_tensor(tensor: Tensor) -> Tensor:
    held = tensor._spec.held
    if tensor.dtype is dtypes.variant and held is not None:
        return lists.empty_list(held)
    zero = literal(EagerTensor(creation.zeros_array((), tensor.dtype.numpy), tensor.dtype))
    extents = [size or 0 for size in tensor.shape.as_tuple() or ()]
    return creation.Fill(extents, zero) if extents else zero
