"""Element expressions: what one element of a tensor is, in terms of loop indices and buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from rillet._src.compiler.poly import Atom, Poly, Position, typical, variables_of
from rillet._src.core.dims import Dim, Dims, product
from rillet._src.core.dtypes import DType
from rillet._src.core.scalar import Number, Scalar
from rillet._src.core.spec import Array

if TYPE_CHECKING:
    from rillet._src.compiler.stage import Stage

CALL_WORK = 20
"""Roughly the instructions in an elementary function."""


@dataclass(eq=False, repr=False)
class Buffer:
    """Row-major memory."""

    dtype: DType
    dims: Dims
    role: Literal["input", "constant", "variable", "temporary", "output"] = "temporary"
    array: Array | None = None
    writers: list[Stage] = field(default_factory=list)
    invariant: bool = False
    """Whether it stays the same from call to call, until a variable that is only read is assigned."""
    home: Buffer | None = None
    """For a loop's or a branch's view of memory that belongs to the code around it."""
    row_size: Dim | None = None
    """If set, it is used only inside one kernel, and each task keeps just its present block of rows."""

    @property
    def owner(self) -> Buffer:
        return self if self.home is None else self.home.owner

    @property
    def size(self) -> Dim:
        return product(self.dims)

    @property
    def typical_bytes(self) -> int:
        return typical(self.size) * self.dtype.size


class Expr(Scalar):
    """A node of a DAG in which equal expressions are the same object. By `kind`, `data` is:

    const: the value. load: (buffer, offset). number: an index. call: the function.
    within: (index, start, stop) triples, with operands (inside, outside). reduce: (combiner, variables).
    Every other kind is a primitive of `Scalar`.
    """

    __slots__ = ("data", "dtype", "kind", "operands", "pool", "variables")

    def __init__(
        self, pool: ExprPool, kind: str, dtype: DType, operands: tuple[Expr, ...], data: Any
    ) -> None:
        self.pool, self.kind, self.dtype, self.operands, self.data = pool, kind, dtype, operands, data
        self.variables: frozenset[Atom] = frozenset().union(
            *[operand.variables for operand in operands], *map(variables_of, self.indices())
        )
        if kind == "reduce":
            self.variables -= set(data[1])

    def indices(self) -> Iterable[Dim]:
        if self.kind in ("reduce", "contract"):
            return [variable.extent for variable in self.data[1] if variables_of(variable.extent)]
        if self.kind == "within":
            return [end for limits in self.data for end in limits]
        return [self.data[1]] if self.kind == "load" else [self.data] if self.kind == "number" else ()

    @property
    def known(self) -> Number | None:
        return self.data if self.kind == "const" else None

    def constant(self, value: Number, dtype: DType) -> Expr:
        return self.pool.constant(value, dtype)

    def primitive(self, kind: str, dtype: DType, *operands: Any) -> Expr:
        result: Expr
        if kind == "select" and operands[0].known is not None:
            result = operands[1] if operands[0].known else operands[2]
        elif kind in ("mul", "div") and operands[1].known == 1:
            result = operands[0]
        elif kind == "mul" and operands[0].known == 1:
            result = operands[1]
        else:
            result = self.pool.make(kind, dtype, operands)
        return result

    def call(self, function: Callable[..., Scalar], *operands: Any) -> Expr:
        return self.pool.make("call", self.dtype, operands, function)


class ExprPool:
    def __init__(self) -> None:
        self._nodes: dict[Any, Expr] = {}

    def make(self, kind: str, dtype: DType, operands: tuple[Any, ...] = (), data: Any = None) -> Expr:
        key = kind, dtype, operands, repr(data) if kind == "const" else data  # -0.0 is not 0.0
        node = self._nodes.get(key)
        if node is None:
            node = self._nodes[key] = Expr(self, kind, dtype, operands, data)
        return node

    def constant(self, value: Number, dtype: DType) -> Expr:
        convert = bool if dtype.is_bool else int if dtype.is_integer else float
        return self.make("const", dtype, (), convert(value))

    def load(self, buffer: Buffer, offset: Dim) -> Expr:
        return self.make("load", buffer.dtype, (), (buffer, offset))


def _positions(indices: Iterable[Dim]) -> list[Expr]:
    polys = [index for index in indices if isinstance(index, Poly)]
    return [atom.element for poly in polys for atom in poly.atoms() if isinstance(atom, Position)]


def walk(roots: Iterable[Any], indices: Iterable[Dim] = ()) -> Iterator[Expr]:
    """Each node once, those behind indices that come from data too."""
    pending, seen = [*roots, *_positions(indices)], set()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending += node.operands
            pending += _positions(node.indices())


def work_of(nodes: Iterable[Expr]) -> int:
    """Roughly the arithmetic instructions in these nodes."""
    free = ("const", "load", "operand", "number", "within")
    return sum(CALL_WORK if node.kind == "call" else node.kind not in free for node in nodes)
