"""The value that a tensor of dtype `variant` holds: an immutable list of arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.dims import BadInput, Dims, show
from rillet._src.core.spec import Array, Spec

_BITS = 4
_WIDTH = 1 << _BITS
_UNSET = (None,) * _WIDTH


@dataclass(frozen=True, slots=True, eq=False)
class TensorList:
    """The elements are the leaves of a tree of tuples, so a change copies only one path.

    An element that was never set is None and stands for zeros. So does a whole missing subtree.
    """

    held: Spec
    """The elements' dtype, and what was declared about their extents."""
    length: int = 0
    limit: int = -1
    """The greatest length that pushing may reach, or -1."""
    root: Any = None
    depth: int = 0
    rows: Array | None = field(default=None, init=False)
    """All the elements as one array, if the list was made from one. Compiled code then takes it as it is."""

    @staticmethod
    def of_rows(held: Spec, rows: Array) -> TensorList:
        items = TensorList.of(held, (rows[row, ...] for row in range(len(rows))))
        object.__setattr__(items, "rows", rows)
        return items

    @staticmethod
    def of(held: Spec, elements: Iterable[Array | None], limit: int = -1) -> TensorList:
        level: list[Any] = list(elements)
        length, depth = len(level), 0
        while len(level) > 1:
            level += _UNSET[: -len(level) % _WIDTH]
            level, depth = [tuple(level[at : at + _WIDTH]) for at in range(0, len(level), _WIDTH)], depth + 1
        return TensorList(held, length, limit, level[0] if level else None, depth)

    def get(self, index: int) -> Array | None:
        node = None if index >> (self.depth * _BITS) else self.root
        for level in reversed(range(self.depth)):
            if node is None:
                break
            node = node[(index >> (level * _BITS)) % _WIDTH]
        return node

    def elements(self) -> list[Array | None]:
        result: list[Array | None] = [None] * self.length
        for index, element in self.items():
            result[index] = element
        return result

    def items(self) -> Iterator[tuple[int, Array]]:
        """The elements that are set, with their positions."""
        return _leaves(self.root, self.depth, 0)

    def with_element(self, index: int, element: Array | None) -> TensorList:
        """It grows if `index` is past its end."""
        root, depth = self.root, self.depth
        while index >> (depth * _BITS):
            root, depth = (root, *_UNSET[1:]), depth + 1
        root = _replaced(root, depth, index, element)
        return TensorList(self.held, max(self.length, index + 1), self.limit, root, depth)

    def resized(self, length: int) -> TensorList:
        root = _truncated(self.root, self.depth, length) if length < self.length else self.root
        return TensorList(self.held, length, self.limit, root, self.depth)

    def zeros(self) -> TensorList:
        return replace(self, root=_mapped(self.root, self.depth, _zeros_like))

    def plus(self, other: TensorList) -> TensorList:
        """It takes time only for the elements that are set in both."""
        if self.held.dtype is not other.held.dtype or self.length != other.length:
            got = " and ".join(f"{each.length} of {each.held.dtype.name}" for each in (self, other))
            raise BadInput(f"needs lists of one dtype and length, got {got}")
        deep, shallow = (self, other) if self.depth >= other.depth else (other, self)
        root = shallow.root
        for _ in range(deep.depth - shallow.depth):
            root = (root, *_UNSET[1:])
        return replace(self, root=_added(deep.root, root, deep.depth), depth=deep.depth)

    def boxed(self) -> Array:
        """The array of the scalar tensor that holds it."""
        array = np.empty((), object)
        array[()] = self
        return array

    def __repr__(self) -> str:
        return f"<TensorList of {self.length} {self.held.dtype.name} elements>"


def holds_list(array: Array) -> bool:
    return array.dtype.hasobject and not array.ndim and type(array.item()) is TensorList


def unboxed(array: Array) -> TensorList:
    if not holds_list(array):
        raise BadInput(f"needs one tensor list, got another value of shape {show(array.shape)}")
    value: TensorList = array.item()
    return value


def list_spec(dtype: dtypes.DType, extents: Dims | None, held: Spec | None = None) -> Spec:
    """Describes a list of such elements."""
    return Spec(dtypes.variant, (), None, Spec(dtype, extents, None, held))


def add_lists(arrays: Sequence[Array]) -> Array:
    total = unboxed(arrays[0])
    for array in arrays[1:]:
        total = total.plus(unboxed(array))
    return total.boxed()


def _leaves(node: Any, depth: int, start: int) -> Iterator[tuple[int, Array]]:
    if node is not None and not depth:
        yield start, node
    elif node is not None:
        for at, child in enumerate(node):
            yield from _leaves(child, depth - 1, start * _WIDTH + at)


def _replaced(node: Any, depth: int, index: int, element: Array | None) -> Any:
    if not depth:
        return element
    children = list(node or _UNSET)
    at = (index >> ((depth - 1) * _BITS)) % _WIDTH
    children[at] = _replaced(children[at], depth - 1, index, element)
    return tuple(children)


def _truncated(node: Any, depth: int, length: int) -> Any:
    if node is None or not length:
        return None
    if length >> (depth * _BITS):
        return node
    at, rest = divmod(length, 1 << ((depth - 1) * _BITS))
    return (*node[:at], _truncated(node[at], depth - 1, rest), *_UNSET[at + 1 :])


def _mapped(node: Any, depth: int, function: Callable[[Array], Array]) -> Any:
    if node is None:
        return None
    return tuple([_mapped(child, depth - 1, function) for child in node]) if depth else function(node)


def _zeros_like(element: Array) -> Array:
    if holds_list(element):
        return unboxed(element).zeros().boxed()
    return np.full_like(element, b"") if element.dtype.hasobject else np.zeros_like(element)


def _added(a: Any, b: Any, depth: int) -> Any:
    if a is None or b is None:
        return b if a is None else a
    if depth:
        return tuple([_added(x, y, depth - 1) for x, y in zip(a, b, strict=True)])
    if a.shape != b.shape:
        raise BadInput(f"needs list elements of one shape, got {show(a.shape)} and {show(b.shape)}")
    return add_lists([a, b]) if holds_list(a) else np.asarray(a + b, a.dtype)
