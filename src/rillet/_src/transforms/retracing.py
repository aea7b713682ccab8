"""Noticing that a `tf.function` is traced again and again, and saying why."""

from __future__ import annotations

import logging
import reprlib
from typing import Any

from rillet._src.core.locations import current_origin, show
from rillet._src.core.tensor_spec import TensorSpec
from rillet._src.transforms.parameters import Literal

_FIRST_WARNING = 5
"""A warning comes with this trace, and then whenever the count has grown tenfold."""


class Retracing:
    def __init__(self, name: str) -> None:
        self._name = name
        self._count, self._next_warning = 0, _FIRST_WARNING
        self._previous: dict[str, Any] = {}

    def note(self, types: dict[str, Any]) -> None:
        """Count a trace, given the type of each leaf of its arguments by name."""
        previous, self._previous = self._previous, types
        self._count += 1
        if self._count < self._next_warning:
            return
        self._next_warning *= 10
        pairs = {name: (previous.get(name), types.get(name)) for name in {**previous, **types}}
        changed = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
        lines = [f"  {name}: {_text(old)} -> {_text(new)}" for name, (old, new) in changed.items()]
        remedies = dict.fromkeys(_remedy(*pair) for pair in changed.values())
        origin = current_origin()
        logging.getLogger("rillet").warning(
            "The tf.function %s has been traced %d times, which is slow. Since the last trace:\n%s\n%s%s",
            self._name,
            self._count,
            "\n".join(lines[:8]) or "  the containers of the arguments have changed",
            " ".join(remedies),
            f" It was called from:\n{show(origin)}" if origin else "",
        )


def _text(kind: Any) -> str:
    if isinstance(kind, TensorSpec):
        return f"{kind.dtype.name} tensor of shape {kind.shape}"
    if isinstance(kind, Literal):
        return "another object" if kind.is_weak and kind.value is None else reprlib.repr(kind.value)
    return "absent" if kind is None else repr(kind)


def _remedy(old: Any, new: Any) -> str:
    if old is None or new is None:
        return "Each structure of the arguments gets its own trace."
    if isinstance(old, Literal) or isinstance(new, Literal):
        return "Each Python value gets its own trace: pass a tensor instead."
    return "Each dtype and shape gets its own trace: for shapes, use reduce_retracing or an input_signature."
