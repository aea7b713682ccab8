"""Nested containers of values (`tf.nest`).

Sequences other than strings, mappings, mapping views and attrs classes are containers, and anything else
is a leaf. Mappings are walked in sorted key order and rebuilt in their own order.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, MutableMapping, Sequence
from typing import Any

from rillet._src.core.composite import CompositeTensor
from rillet._src.core.tensor_spec import TensorSpec, TypeSpec

# A container is described by the tuple (kind, class, static part, children), and a leaf by None.
_Node = tuple["_Kind", type, Any, tuple[Any, ...]] | None


class _Kind:
    """How one family of containers comes apart and goes back together. The base serves sequences."""

    def split(self, value: Any) -> tuple[Any, Iterable[Any]]:
        """Returns the hashable static part and the children."""
        return None, value

    def build(self, cls: Any, static: Any, children: list[Any]) -> Any:
        return cls(children)

    def keys(self, static: Any, count: int) -> Iterable[Any]:
        """Returns the path element of each child."""
        return range(count)


class _View(_Kind):
    """Ranges and mapping views cannot hold other values, so they come back as lists."""

    def build(self, cls: Any, static: Any, children: list[Any]) -> Any:
        return children


class _NamedTuple(_Kind):
    def split(self, value: Any) -> tuple[Any, Iterable[Any]]:
        return tuple(value._fields), value

    def build(self, cls: Any, static: Any, children: list[Any]) -> Any:
        return cls(*children)

    def keys(self, static: Any, count: int) -> Iterable[Any]:
        return tuple(static)


class _Attrs(_NamedTuple):
    def split(self, value: Any) -> tuple[Any, Iterable[Any]]:
        names = tuple(field.name for field in value.__attrs_attrs__)
        return names, [getattr(value, name) for name in names]


class _Mapping(_Kind):
    def split(self, value: Any) -> tuple[Any, Iterable[Any]]:
        try:
            keys = tuple(sorted(value))
        except TypeError:
            raise TypeError(f"nest only supports dicts with sortable keys, but got {list(value)}.") from None
        return (keys, tuple(value), getattr(value, "default_factory", None)), [value[key] for key in keys]

    def build(self, cls: Any, static: Any, children: list[Any]) -> Any:
        keys, own_order, default_factory = static
        items = dict(zip(keys, children, strict=True))
        if own_order != keys:
            items = {key: items[key] for key in own_order}
        if cls is dict:
            return items
        if not issubclass(cls, MutableMapping):
            return cls(items)
        result = cls(default_factory) if issubclass(cls, collections.defaultdict) else cls()
        for key, child in items.items():
            result[key] = child
        return result

    def keys(self, static: Any, count: int) -> Iterable[Any]:
        return tuple(static[0])


class _Custom(_Kind):
    """Classes with `__tf_flatten__` and `__tf_unflatten__`."""

    def split(self, value: Any) -> tuple[Any, Iterable[Any]]:
        metadata, children = value.__tf_flatten__()
        return metadata, children

    def build(self, cls: Any, static: Any, children: list[Any]) -> Any:
        return cls.__tf_unflatten__(static, tuple(children))


class _Composite(_Kind):
    """A composite tensor, or its spec. Either is rebuilt as the composite tensor."""

    def split(self, value: Any) -> tuple[Any, Iterable[Any]]:
        if isinstance(value, TypeSpec):
            return value, (value._component_specs,)
        spec = value._type_spec
        return spec, (spec._to_components(value),)

    def build(self, cls: Any, static: Any, children: list[Any]) -> Any:
        return static._from_components(children[0])

    def keys(self, static: Any, count: int) -> Iterable[Any]:
        return (static.value_type.__name__,)


_SEQUENCE, _VIEW, _NAMED_TUPLE, _ATTRS = _Kind(), _View(), _NamedTuple(), _Attrs()
_MAPPING, _CUSTOM, _COMPOSITE = _Mapping(), _Custom(), _Composite()


@functools.lru_cache(maxsize=1024)
def _plain_kind(cls: type) -> _Kind | None:
    if issubclass(cls, str | bytes):
        return None
    if issubclass(cls, Mapping):
        return _MAPPING
    if hasattr(cls, "__attrs_attrs__"):
        return _ATTRS
    if hasattr(cls, "__tf_flatten__") and hasattr(cls, "__tf_unflatten__"):
        return _CUSTOM
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _NAMED_TUPLE
    if issubclass(cls, range | MappingView):
        return _VIEW
    return _SEQUENCE if issubclass(cls, Sequence) else None


@functools.lru_cache(maxsize=1024)
def _expanded_kind(cls: Any) -> _Kind | None:
    if issubclass(cls, CompositeTensor | TypeSpec) and not issubclass(cls, TensorSpec):
        return _COMPOSITE
    return _plain_kind(cls)


def _describe(value: Any, leaves: list[Any], kind_of: Callable[[type], _Kind | None]) -> _Node:
    cls = type(value)
    kind = kind_of(cls)
    if kind is None:
        leaves.append(value)
        return None
    static, children = kind.split(value)
    return kind, cls, static, tuple([_describe(child, leaves, kind_of) for child in children])


def _build(node: _Node, leaves: Iterator[Any]) -> Any:
    if node is None:
        return next(leaves)
    kind, cls, static, children = node
    return kind.build(cls, static, [next(leaves) if c is None else _build(c, leaves) for c in children])


def _paths(node: _Node, prefix: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    if node is None:
        yield prefix
        return
    kind, _, static, children = node
    for key, child in zip(kind.keys(static, len(children)), children, strict=True):
        yield from _paths(child, (*prefix, key))


def _up_to(node: _Node, value: Any) -> Iterator[Any]:
    if node is None:
        yield value
        return
    kind, _, static, children = node
    cls: type = type(value)
    own_kind = _plain_kind(cls)
    parts: tuple[Any, Iterable[Any]] = (None, ()) if own_kind is None else own_kind.split(value)
    own_static, members = parts[0], list(parts[1])
    if (
        own_kind is None
        or len(members) != len(children)
        or (_MAPPING in (kind, own_kind) and (kind is not own_kind or static[0] != own_static[0]))
    ):
        raise ValueError(f"got {flatten_with_structure(value)[1]} in place of {_show(node)}")
    for child, member in zip(children, members, strict=True):
        yield from _up_to(child, member)


class Structure:
    """A nest without its leaves. Equal structures rebuild equal nests, down to the order of dict keys."""

    __slots__ = ("_root", "num_leaves")

    def __init__(self, root: _Node, num_leaves: int) -> None:
        self._root = root
        self.num_leaves = num_leaves

    @property
    def is_leaf(self) -> bool:
        return self._root is None

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        if len(leaves) != self.num_leaves:
            raise ValueError(
                f"Could not pack sequence: the structure {self} has {self.num_leaves} elements, "
                f"but the flat sequence has {len(leaves)}."
            )
        return _build(self._root, iter(leaves))

    def flatten_up_to(self, value: Any) -> list[Any]:
        """What `value` holds where this structure has leaves. Raises ValueError if it is nested otherwise."""
        return list(_up_to(self._root, value))

    def paths(self) -> list[tuple[Any, ...]]:
        """For each leaf, the indices, keys and field names that lead to it."""
        return list(_paths(self._root, ()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._root == other._root

    def __hash__(self) -> int:
        return hash(self._root)

    def __repr__(self) -> str:
        return _show(self._root)


def _show(node: _Node) -> str:
    if node is None:
        return "*"
    kind, cls, static, children = node
    parts = [_show(child) for child in children]
    if isinstance(kind, _Mapping | _NamedTuple):
        parts = [f"{key}={part}" for key, part in zip(kind.keys(static, len(parts)), parts, strict=True)]
    return f"{cls.__name__}({', '.join(parts)})"


def flatten_with_structure(value: Any, expand_composites: bool = False) -> tuple[list[Any], Structure]:
    """Returns the leaves, and the structure that puts them back."""
    leaves: list[Any] = []
    root = _describe(value, leaves, _expanded_kind if expand_composites else _plain_kind)
    return leaves, Structure(root, len(leaves))


def is_nested(seq: Any) -> bool:
    """Whether the value is a container rather than a leaf."""
    cls: type = type(seq)
    return _plain_kind(cls) is not None


def flatten(structure: Any, expand_composites: bool = False) -> list[Any]:
    """Returns the leaves in order."""
    return flatten_with_structure(structure, expand_composites)[0]


def pack_sequence_as(structure: Any, flat_sequence: Any, expand_composites: bool = False) -> Any:
    """Returns a nest like `structure` that has the given leaves."""
    if not is_nested(flat_sequence):
        raise TypeError(f"`flat_sequence` must be a sequence, but got {type(flat_sequence).__name__}.")
    return flatten_with_structure(structure, expand_composites)[1].unflatten(flat_sequence)


def map_structure(func: Callable[..., Any], *structure: Any, **kwargs: bool) -> Any:
    """Calls `func` on the matching leaves of several nests, and returns the results nested like the first.

    The keyword arguments are `check_types` and `expand_composites`, as in `assert_same_structure`.
    """
    if not callable(func):
        raise TypeError(f"`func` must be callable, but got {func!r}.")
    if not structure:
        raise ValueError("Must provide at least one structure.")
    check_types = kwargs.pop("check_types", True)
    expand_composites = kwargs.pop("expand_composites", False)
    if kwargs:
        raise ValueError(
            f"Only `check_types` and `expand_composites` are valid keywords, not {list(kwargs)}."
        )
    columns, layouts = zip(*[flatten_with_structure(s, expand_composites) for s in structure], strict=True)
    for other in layouts[1:]:
        _check_same(layouts[0], other, check_types)
    return layouts[0].unflatten([func(*row) for row in zip(*columns, strict=True)])


def assert_same_structure(
    nest1: Any, nest2: Any, check_types: bool = True, expand_composites: bool = False
) -> None:
    """Raises ValueError if the nests differ in layout, and TypeError if they differ in container types."""
    first, second = (flatten_with_structure(nest, expand_composites)[1] for nest in (nest1, nest2))
    _check_same(first, second, check_types)


def _check_same(first: Structure, second: Structure, check_types: bool) -> None:
    if difference := _find_difference(first._root, second._root, check_types):
        error, reason = difference
        raise error(
            f"The two structures don't have the same nested structure: {reason}.\n"
            f"First structure: {first}\nSecond structure: {second}"
        )


def _find_difference(a: _Node, b: _Node, check_types: bool) -> tuple[type[Exception], str] | None:
    if a is None or b is None:
        return None if a is b else (ValueError, f"{_show(a or b)} is nested where the other has a leaf")
    (kind_a, cls_a, static_a, children_a), (kind_b, cls_b, static_b, children_b) = a, b
    if check_types and not _same_type(a, b):
        return TypeError, f"one has a {cls_a.__name__} where the other has a {cls_b.__name__}"
    if check_types and kind_a is kind_b is _MAPPING and static_a[0] != static_b[0]:
        return ValueError, f"the keys {list(static_a[0])} and {list(static_b[0])} differ"
    if _COMPOSITE in (kind_a, kind_b) and (
        kind_a is not kind_b or static_a.most_specific_common_supertype([static_b]) is None
    ):
        return ValueError, f"{static_a or _show(a)} and {static_b or _show(b)} are incompatible"
    if len(children_a) != len(children_b):
        return ValueError, f"{_show(a)} and {_show(b)} differ in length"
    for child_a, child_b in zip(children_a, children_b, strict=True):
        if difference := _find_difference(child_a, child_b, check_types):
            return difference
    return None


def _same_type(a: tuple[_Kind, type, Any, Any], b: tuple[_Kind, type, Any, Any]) -> bool:
    (kind_a, cls_a, static_a, _), (kind_b, cls_b, static_b, _) = a, b
    if kind_a is kind_b is _NAMED_TUPLE:
        return cls_a.__name__ == cls_b.__name__ and bool(static_a == static_b)
    if kind_a is kind_b and kind_a in (_MAPPING, _COMPOSITE):
        return True
    # Subclasses of list stand in for lists, as the wrappers that track a module's attributes do.
    return cls_a is cls_b or (issubclass(cls_a, list) and issubclass(cls_b, list))
