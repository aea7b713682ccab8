"""Integer polynomials over extents and loop variables: the compiler's shapes and addresses.

A remainder is written `x - n * (x // n)`, so splitting an index and joining it again cancels by itself.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from rillet._src.core.dims import UNKNOWN, Dim, Dims, Symbolic, least, product

TYPICAL_EXTENT = 128
"""What heuristics take a symbol to be. The real value would make the code depend on the first call."""

_next_order = itertools.count().__next__


class Atom:
    """A factor that is not a sum or a product. `low` and `high` are inclusive, and None if unknown."""

    __slots__ = ("__weakref__", "high", "low", "operands", "order", "variables")

    def __init__(self, operands: Dims, low: Dim | None, high: Dim | None) -> None:
        self.order = _next_order()
        self.operands = operands
        self.variables: frozenset[Atom] = frozenset().union(*map(variables_of, operands))
        self.low, self.high = low, high

    @property
    def poly(self) -> Poly:
        return Poly({(self,): 1})

    def evaluate(self, leaf: Callable[[Symbol], int]) -> int:
        raise TypeError("A loop index has no value at compile time, so it cannot be compared.")


class Symbol(Atom):
    """An extent that varies between calls. It is at least 1."""

    __slots__ = ("guards", "hint", "number")

    def __init__(self, guards: Guards, number: int, hint: int) -> None:
        super().__init__((), 1, None)
        self.guards, self.number, self.hint = guards, number, hint

    def evaluate(self, leaf: Callable[[Symbol], int]) -> int:
        return leaf(self)


class Varying(Symbol):
    """An extent known only as the program runs. Kernels read it from `cell`; memory allows for `limit`."""

    __slots__ = ("cell", "limit")

    def __init__(self, guards: Guards, cell: Any, low: int, limit: Dim) -> None:
        super().__init__(guards, -1, hint(limit))
        self.cell, self.low, self.limit = cell, low, limit

    def evaluate(self, leaf: Callable[[Symbol], int]) -> int:
        return evaluate(self.limit, leaf)


class Undecidable(Exception):
    """A comparison depends on a `Varying` extent, so no guard can settle it before the call."""


class Variable(Atom):
    """A loop index in [0, extent)."""

    __slots__ = ("extent",)

    def __init__(self, extent: Dim) -> None:
        super().__init__((), 0, bounds(extent - 1)[1])
        self.extent = extent
        self.variables = frozenset([self])


class Position(Atom):
    """An index that comes from data, forced into [0, extent)."""

    __slots__ = ("element",)

    def __init__(self, element: Any, extent: Dim) -> None:
        super().__init__((extent,), 0, extent - 1)
        self.element = element
        self.variables = element.variables | {self}


class Quotient(Atom):
    """Floor division by something positive."""

    __slots__ = ()

    def evaluate(self, leaf: Callable[[Symbol], int]) -> int:
        # A divisor is zero only in a call that fails an earlier guard.
        return evaluate(self.operands[0], leaf) // (evaluate(self.operands[1], leaf) or 1)


class Least(Atom):
    __slots__ = ()

    def evaluate(self, leaf: Callable[[Symbol], int]) -> int:
        return min(evaluate(operand, leaf) for operand in self.operands)


class Guards:
    """The facts about its symbols that a program relies on: each is a polynomial and its sign."""

    def __init__(self) -> None:
        self.facts: dict[tuple[Dim, str], bool] = {}

    def hold(self, values: Sequence[int]) -> bool:
        leaf: Callable[[Symbol], int] = lambda symbol: values[symbol.number]
        return all(_test(evaluate(p, leaf), test) == truth for (p, test), truth in self.facts.items())


def _test(value: int, test: str) -> bool:
    return value == 0 if test == "zero" else value >= 0


Monomial: TypeAlias = tuple[Atom, ...]


def _terms(value: Any) -> dict[Monomial, int]:
    return value.terms if type(value) is Poly else {(): int(value)}


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        if summed := total.get(monomial, 0) + coefficient:
            total[monomial] = summed
        else:
            total.pop(monomial, None)
    return Poly(total) if any(total) else total.get((), 0)


def _by_order(atom: Atom) -> int:
    return atom.order


class Poly(Symbolic):
    """Never a plain constant: arithmetic gives an int for those. `==` compares structure."""

    __slots__ = ("_hash", "terms", "variables")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        self.variables: frozenset[Atom] = frozenset().union(*[a.variables for m in terms for a in m])

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Poly and self._hash == other._hash and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        if other is UNKNOWN or other == 0:
            return other if other is UNKNOWN else self
        return _collect([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        if other is UNKNOWN or other == 1:
            return other if other is UNKNOWN else self
        pairs = itertools.product(self.terms.items(), _terms(other).items())
        return _collect((tuple(sorted(m + n, key=_by_order)) if n else m, a * b) for (m, a), (n, b) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return UNKNOWN if other is UNKNOWN else _divide(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return _divide(int(other), self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self

    def least(self, other: Dim) -> Dim:
        if is_nonnegative(other - self):
            return self
        if is_nonnegative(self - other):
            return other
        if not (self.variables or variables_of(other)):
            floor = 0 if is_nonnegative(self) and is_nonnegative(other) else None
            return _interned(Least, (self, other), floor, None)
        lows, highs = (
            [end for end in ends if end is not None] for ends in zip(bounds(self), bounds(other), strict=True)
        )
        ceiling = functools.reduce(least, highs) if highs else None
        return _interned(Least, (self, other), least(*lows) if len(lows) == 2 else None, ceiling)

    def equals(self, other: Dim) -> bool:
        return _decide(self - other, "zero")

    def __ge__(self, other: Dim) -> bool:
        return other is not UNKNOWN and _decide(self - other, "nonnegative")

    def __gt__(self, other: Dim) -> bool:
        return self >= other + 1

    def __le__(self, other: Dim) -> bool:
        return other is not UNKNOWN and not self > other

    def __lt__(self, other: Dim) -> bool:
        return other is not UNKNOWN and not self >= other

    def __bool__(self) -> bool:
        return not self.equals(0)

    def __index__(self) -> int:
        value = hint(self)
        self.equals(value)
        return value

    def __repr__(self) -> str:
        return "<index>" if self.variables else str(hint(self))

    def atoms(self) -> Iterator[Atom]:
        """All of them, nested ones too."""
        for monomial in self.terms:
            for atom in monomial:
                yield atom
                for operand in atom.operands:
                    if isinstance(operand, Poly):
                        yield from operand.atoms()

    def ordered_terms(self) -> list[tuple[Monomial, int]]:
        """Older atoms first, which puts outer loops before inner ones."""
        return sorted(self.terms.items(), key=lambda term: [atom.order for atom in term[0][::-1]])


def _decide(value: Dim, test: str) -> bool:
    if not isinstance(value, Poly):
        return _test(int(value), test)
    truth = _test(hint(value), test)
    if not (is_nonnegative(value - (test == "zero")) or is_nonnegative(-value - 1)):
        if varying_in(value):
            raise Undecidable
        _guards_of(value).facts[value, test] = truth
    return truth


def is_pinned_to_one(extent: Dim) -> bool:
    """Whether the program already relies on it being 1, as it does once a rule has broadcast it."""
    return extent == 1 or (
        isinstance(extent, Poly) and _guards_of(extent).facts.get((extent - 1, "zero"), False)
    )


def _guards_of(value: Poly) -> Guards:
    return next(atom for atom in value.atoms() if isinstance(atom, Symbol)).guards


_atoms: weakref.WeakValueDictionary[tuple[type, Dims], Atom] = weakref.WeakValueDictionary()


def _interned(kind: type[Atom], operands: Dims, low: Dim | None, high: Dim | None) -> Poly:
    atom = _atoms.get((kind, operands))
    if atom is None:
        atom = _atoms[kind, operands] = kind(operands, low, high)
    return atom.poly


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _split_multiples(value: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Some `(q, r)` with value = q * divisor + r, taking into q the terms that divide exactly."""
    factors, scale = max(_terms(divisor).items(), key=lambda t: (len(t[0]), [a.order for a in t[0]]))
    quotient = _collect(
        (rest, coefficient // scale)
        for monomial, coefficient in _terms(value).items()
        if (rest := _without(monomial, factors)) is not None and (coefficient % scale == 0 or not monomial)
    )
    remainder = value - quotient * divisor
    return (quotient, remainder) if len(_terms(remainder)) <= len(_terms(value)) else (0, value)


def _divide(value: Dim, divisor: Dim) -> Dim:
    if not varying_in(divisor) and not divisor:
        raise ZeroDivisionError("an extent was divided by zero")
    if divisor < 0:
        return -value // -divisor
    whole, rest = _split_multiples(value, divisor)
    low, high = bounds(rest)
    if isinstance(low, int) and isinstance(high, int) and isinstance(divisor, int):
        if low // divisor == high // divisor:
            return whole + low // divisor
    elif is_nonnegative(rest) and is_nonnegative(divisor - 1 - rest):
        return whole
    if isinstance(rest, Poly) and isinstance(divisor, int):
        # (c * a + b) // (c * d) is a // d when b stays below c.
        for common in sorted(
            {math.gcd(c, divisor) for c in rest.terms.values()} - {1, divisor}, reverse=True
        ):
            coarse, fine = _split_multiples(rest, common)
            if is_nonnegative(fine) and is_nonnegative(common - 1 - fine):
                return whole + coarse // (divisor // common)
    if not variables_of(rest):
        return whole + _interned(Quotient, (rest, divisor), 0 if is_nonnegative(rest) else None, None)
    floor = 0 if low is not None and is_nonnegative(low) else None
    return whole + _interned(Quotient, (rest, divisor), floor, None if high is None else high // divisor)


def variables_of(value: Dim) -> frozenset[Atom]:
    return value.variables if isinstance(value, Poly) else frozenset()


def varying_in(*values: Dim) -> list[Varying]:
    return [
        atom for value in values if isinstance(value, Poly) for atom in value.atoms() if type(atom) is Varying
    ]


def bounds(value: Dim) -> tuple[Dim | None, Dim | None]:
    """The least and greatest value over all loop indices, in terms of symbols."""
    if not isinstance(value, Poly) or not value.variables:
        return value, value
    groups: dict[Monomial, list[tuple[Monomial, int]]] = {}
    for monomial, coefficient in value.terms.items():
        fixed = tuple(atom for atom in monomial if not atom.variables)
        groups.setdefault(tuple(atom for atom in monomial if atom.variables), []).append((fixed, coefficient))
    ends: list[Dim | None] = [_collect(groups.pop((), []))] * 2
    for moving, terms in groups.items():
        scale = _collect(terms)
        rising = is_nonnegative(scale)
        if len(moving) > 1 or not (rising or is_nonnegative(-scale)):
            return None, None
        own = (moving[0].low, moving[0].high) if rising else (moving[0].high, moving[0].low)
        ends = [None if a is None or b is None else a + scale * b for a, b in zip(ends, own, strict=True)]
    return ends[0], ends[1]


def is_nonnegative(value: Dim) -> bool:
    """Whether that can be proved for all symbols and loop indices."""
    low = bounds(value)[0]
    if not isinstance(low, Poly):
        return low is not None and low >= 0
    total = 0
    for monomial, coefficient in low.terms.items():
        floors = [atom.low for atom in monomial if isinstance(atom.low, int) and atom.low >= 0]
        if monomial and (coefficient < 0 or len(floors) < len(monomial)):
            return False
        total += coefficient * math.prod(floors)
    return total >= 0


def evaluate(value: Dim, leaf: Callable[[Symbol], int]) -> int:
    if not isinstance(value, Poly):
        return int(value)
    return sum(c * math.prod([atom.evaluate(leaf) for atom in m]) for m, c in value.terms.items())


def most(value: Dim, leaf: Callable[[Symbol], int]) -> int:
    """Its value, or with `Varying` extents one that it never exceeds."""
    return _interval(value, leaf)[1] if varying_in(value) else evaluate(value, leaf)


def _interval(value: Dim, leaf: Callable[[Symbol], int]) -> tuple[int, int]:
    low = high = 0
    for monomial, coefficient in _terms(value).items():
        ends = [
            math.prod(choice, start=coefficient)
            for choice in itertools.product(*(_ends(a, leaf) for a in monomial))
        ]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _ends(atom: Atom, leaf: Callable[[Symbol], int]) -> list[int]:
    """Values among which are its least and its greatest."""
    if not atom.operands:
        return [atom.evaluate(leaf), *[0] * isinstance(atom, Varying)]
    pairs = itertools.product(*(_interval(operand, leaf) for operand in atom.operands))
    return [min(a, b) if isinstance(atom, Least) else a // max(b, 1) for a, b in pairs]


def hint(value: Dim) -> int:
    """Its value in the call that is being compiled."""
    return evaluate(value, lambda symbol: symbol.hint)


def typical(value: Dim) -> int:
    """A size for heuristics to go by."""
    return value if isinstance(value, int) else max(1, evaluate(value, lambda symbol: TYPICAL_EXTENT))


def stride(value: Dim, variable: Atom) -> Dim | None:
    """How much `value` moves when `variable` does by one; None if that is not constant."""
    if not isinstance(value, Poly) or variable not in value.variables:
        return 0
    terms = []
    for monomial, coefficient in value.terms.items():
        if any(variable in atom.variables for atom in monomial):
            rest = _without(monomial, (variable,))
            if rest is None or any(atom.variables for atom in rest):
                return None
            terms.append((rest, coefficient))
    return _collect(terms)


def fresh_index(dims: Dims) -> tuple[Dims, list[Variable]]:
    """An index that runs over `dims`, and its variables. An axis of extent 1 has none."""
    axes = [None if size == 1 else Variable(size) for size in dims]
    return tuple(axis.poly if axis else 0 for axis in axes), [axis for axis in axes if axis]


def flatten(index: Sequence[Dim], dims: Dims) -> Dim:
    offset: Dim = 0
    for position, size in zip(index, dims, strict=True):
        offset = offset * size + (0 if size == 1 else position)
    return offset


def reindex(index: Sequence[Dim], dims: Dims, new_dims: Dims) -> Dims:
    """The index of the same element after a reshape from `dims` to `new_dims`."""
    old = [(position, size) for position, size in zip(index, dims, strict=True) if size != 1]
    new = [size for size in new_dims if size != 1]
    head: list[Dim] = []
    tail: list[Dim] = []
    while old and new and old[0][1] == new[0]:
        head.append(old.pop(0)[0])
        del new[0]
    while old and new and old[-1][1] == new[-1]:
        tail.insert(0, old.pop()[0])
        del new[-1]
    offset = flatten([position for position, _ in old], tuple(size for _, size in old))
    above: Dim = 0
    for axis, size in enumerate(new):
        quotient = offset // product(new[axis + 1 :])
        head.append(quotient - above * size)
        above = quotient
    positions = iter(head + tail)
    return tuple(0 if size == 1 else next(positions) for size in new_dims)
