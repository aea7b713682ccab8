"""Checks that run with the program."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from rillet._src.core.convert import as_tensor
from rillet._src.core.tensor import Tensor
from rillet._src.ops import checks


def Assert(
    condition: Any, data: Iterable[Any], summarize: int | None = None, name: str | None = None
) -> None:
    """Raise InvalidArgumentError unless `condition` holds, showing `summarize` elements of each of `data`."""
    checks.Assert(condition, list(data) or [condition], summarize=summarize)


def check_numerics(tensor: Any, message: str, name: str | None = None) -> Tensor:
    """`tensor` itself, or an InvalidArgumentError with `message` if it holds a NaN or an infinity."""
    return as_tensor(checks.CheckNumerics(tensor, message=message))


def no_op(name: str | None = None) -> None:
    """Do nothing."""
    checks.NoOp()
