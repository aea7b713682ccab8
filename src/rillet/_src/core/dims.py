"""Extents as shape rules see them: an int, `UNKNOWN` while tracing, or a compiler symbol.

One rule serves all three. Arithmetic just works. An ordering comparison with `UNKNOWN` is false, so
write checks as `if size < 0: raise`. On a symbol it answers for the present call, and the compiled
program is then reused only while that answer holds; `int(symbol)` likewise pins its value.
`==` means "provably equal" and pins nothing: to reject a mismatch, use `differ` or `merge`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias


class BadInput(Exception):
    """Raised by rules and kernels with what they need and what they got. Dispatch adds the op's name."""


class BadType(BadInput):
    """A `BadInput` that is a `TypeError` while tracing."""


class Symbolic:
    """An integer that is not a plain int."""

    __slots__ = ()

    def equals(self, other: Dim) -> bool | None:
        """Whether the two are equal in the present call; None if that cannot be told."""
        raise NotImplementedError

    def least(self, other: Dim) -> Dim:
        """The smaller of the two, without deciding which it is."""
        raise NotImplementedError

    if TYPE_CHECKING:

        def __add__(self, other: Dim) -> Dim: ...
        def __radd__(self, other: int) -> Dim: ...
        def __sub__(self, other: Dim) -> Dim: ...
        def __rsub__(self, other: int) -> Dim: ...
        def __mul__(self, other: Dim) -> Dim: ...
        def __rmul__(self, other: int) -> Dim: ...
        def __floordiv__(self, other: Dim) -> Dim: ...
        def __rfloordiv__(self, other: int) -> Dim: ...
        def __mod__(self, other: Dim) -> Dim: ...
        def __rmod__(self, other: int) -> Dim: ...
        def __neg__(self) -> Dim: ...
        def __lt__(self, other: Dim) -> bool: ...
        def __le__(self, other: Dim) -> bool: ...
        def __gt__(self, other: Dim) -> bool: ...
        def __ge__(self, other: Dim) -> bool: ...
        def __index__(self) -> int: ...


Dim: TypeAlias = int | Symbolic
Dims: TypeAlias = tuple[Dim, ...]


class _Unknown(Symbolic):
    __slots__ = ()

    def _absorb(self, *others: Any) -> Any:
        return self

    def _undecided(self, other: Any) -> bool:
        return False

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _absorb
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _absorb
    __lt__ = __le__ = __gt__ = __ge__ = _undecided

    def least(self, other: Dim) -> Dim:
        return self

    def equals(self, other: Dim) -> None:
        return None

    def __repr__(self) -> str:
        return "?"

    def __reduce__(self) -> str:
        return "UNKNOWN"


UNKNOWN: Symbolic = _Unknown()
MAX_RANK = 64


def equal(a: Dim, b: Dim) -> bool | None:
    """Whether two extents are equal in the present call; None if either is `UNKNOWN`."""
    if a is UNKNOWN or b is UNKNOWN:
        return None
    if isinstance(a, Symbolic):
        return a.equals(b)
    return b.equals(a) if isinstance(b, Symbolic) else a == b


def differ(a: Dim, b: Dim) -> bool:
    return equal(a, b) is False


def merge(a: Dim, b: Dim, what: str) -> Dim:
    """The better known of two extents that must be equal. `what` names them in the error."""
    if differ(a, b):
        raise BadInput(f"{what} must be equal, got {a} and {b}")
    return b if a is UNKNOWN or isinstance(b, int) else a


def least(a: Dim, b: Dim) -> Dim:
    if a is UNKNOWN or b is UNKNOWN:
        return UNKNOWN
    if isinstance(a, Symbolic):
        return a.least(b)
    return b.least(a) if isinstance(b, Symbolic) else min(a, b)


def greatest(a: Dim, b: Dim) -> Dim:
    return -least(-a, -b)


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def product(dims: Iterable[Dim]) -> Dim:
    factors: list[Any] = list(dims)
    return 0 if 0 in factors else math.prod(factors)


def is_static(dims: Sequence[Dim] | None) -> bool:
    return dims is not None and not any(isinstance(size, Symbolic) for size in dims)


def show(dims: Sequence[Dim] | None) -> str:
    return "<unknown>" if dims is None else f"[{','.join(map(str, dims))}]"


def broadcast(*shapes: Dims) -> Dims:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            seen = result[axis]
            if size == 1 or size == seen:
                continue
            if seen == 1 or seen is UNKNOWN:
                result[axis] = size
            elif not differ(seen, size):
                result[axis] = size if isinstance(size, int) else seen
            elif equal(seen, 1):
                result[axis] = size
            elif not equal(size, 1):
                raise BadInput(f"needs shapes that broadcast, got {' and '.join(map(show, shapes))}")
    return tuple(result)


def canonical_axis(axis: Dim, rank: int) -> int:
    """`axis` counted from the front."""
    position = int(axis)
    if not -rank <= position < rank:
        raise BadInput(f"needs an axis in [{-rank}, {rank}), got {position}")
    return position % rank
