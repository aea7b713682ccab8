"""Which line of the user's program an op came from."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeAlias, TypeVar

from rillet._src.core.errors import OpError

Origin: TypeAlias = tuple[str, int] | None
"""A file name and a line number."""
T = TypeVar("T")
E = TypeVar("E", bound=BaseException)

_RILLET = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(linecache.__file__) + os.sep
_HEADING = "\nThe op was created at:\n"


class _Inherited(threading.local):
    origin: Origin = None


_inherited = _Inherited()


@functools.lru_cache(maxsize=4096)
def is_internal(filename: str) -> bool:
    """Whether a file belongs to rillet or to Python itself."""
    if filename.startswith(_STANDARD_LIBRARY):
        return "-packages" not in filename[len(_STANDARD_LIBRARY) :] or filename.startswith(_RILLET)
    return filename.startswith((_RILLET, "<frozen "))


def on_behalf_of(origin: Origin, function: Callable[..., T], *args: Any) -> T:
    """Call `function`. The ops that rillet makes meanwhile count as coming from `origin`."""
    previous, _inherited.origin = _inherited.origin, origin
    try:
        return function(*args)
    finally:
        _inherited.origin = previous


_ON_BEHALF = on_behalf_of.__code__
_passed_over: set[str] = set()
"""Internal files other than this one."""


def current_origin(skip: int = 0) -> Origin:
    """The innermost line outside rillet that this thread is running. The first `skip` callers are ours."""
    frame: FrameType | None = sys._getframe(skip + 1)
    while frame is not None:
        filename = frame.f_code.co_filename
        if filename not in _passed_over:  # this runs for every frame of every traced op
            if not is_internal(filename):
                return filename, frame.f_lineno
            if filename != _ON_BEHALF.co_filename:
                _passed_over.add(filename)
            elif frame.f_code is _ON_BEHALF and _inherited.origin is not None:
                return _inherited.origin
        frame = frame.f_back
    return None


def show(origin: tuple[str, int]) -> str:
    """A line as a traceback shows it."""
    filename, line = origin
    source = linecache.getline(filename, line).strip()
    return f'  File "{filename}", line {line}' + (f"\n    {source}" if source else "")


def located(error: E, origin: Origin) -> E:
    """`error`, saying where its op was created. An error keeps the first place that it is given."""
    if origin is not None and isinstance(error, OpError) and _HEADING not in str(error):
        error._message = f"{error}{_HEADING}{show(origin)}"
    return error
