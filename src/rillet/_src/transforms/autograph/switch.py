"""Whether AutoGraph is at work on this thread."""

from __future__ import annotations

import contextlib
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from rillet._src.core import errors
from rillet._src.core.locations import is_internal
from rillet._src.core.scope import thread
from rillet._src.core.tensor import Operand


class _Switch(threading.local):
    is_on = False
    escaped: Exception | None = None


_switch = _Switch()


@contextlib.contextmanager
def autograph_enabled(is_on: bool) -> Iterator[None]:
    previous = _switch.is_on, _switch.escaped
    _switch.is_on, _switch.escaped = is_on, None
    try:
        yield
        _check_nothing_escaped()
    finally:
        _switch.is_on, _switch.escaped = previous


@contextlib.contextmanager
def run_conditionally() -> Iterator[None]:
    """Around the tracing of code that the graph may skip."""
    try:
        yield
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not is_internal(frame.f_code.co_filename):
            _switch.escaped = error
        raise


def _check_nothing_escaped() -> None:
    if _switch.escaped is not None:
        raise errors.OperatorNotAllowedInGraphError(
            f"{_switch.escaped!r} was raised where a tensor decides whether code runs, and caught. "
            "A graph cannot catch exceptions, so it would take the handler on every call. Use an `if`."
        ) from _switch.escaped


def is_active() -> bool:
    """If not, converted code is plain Python and nothing more is converted."""
    return _switch.is_on and thread.scope.trace is not None


def is_staged(value: Any) -> bool:
    """Whether control flow on this value belongs in the graph."""
    return isinstance(value, Operand) and is_active()
