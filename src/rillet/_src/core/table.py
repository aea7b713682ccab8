"""The op table. Families are imported only when something needs them."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rillet._src.core import errors

if TYPE_CHECKING:
    from rillet._src.core.op import Op

_OPS: dict[str, Op] = {}
_PACKAGES = ("rillet._src.ops", "rillet._src.transforms")

registered_gradients: dict[str, Callable[..., Sequence[Any]]] = {}
"""The `vjp`s that users have registered, by name: for ops without one, and for saved nodes that name one."""


def register(op: Op) -> bool:
    """Add an op; false if its name is taken."""
    return _OPS.setdefault(op.name, op) is op


def all_ops() -> Mapping[str, Op]:
    for name in _PACKAGES:
        for module in pkgutil.iter_modules(importlib.import_module(name).__path__):
            importlib.import_module(f"{name}.{module.name}")
    return _OPS


def find(name: str) -> Op | None:
    return _OPS.get(name) or all_ops().get(name)


def lookup(name: str) -> Op:
    op = find(name)
    if op is None:
        raise errors.NotFoundError(None, None, f"Op {name!r} is not supported.")
    return op
