"""The seam that the compiler fills. It is imported when the first graph runs, not before."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, cast

from rillet._src.core import dtypes
from rillet._src.core.signature import Attrs
from rillet._src.core.spec import Array
from rillet._src.core.tensor import EagerTensor

if TYPE_CHECKING:
    from rillet._src.core.op import Op

Runner: TypeAlias = Callable[..., Sequence[Array]]
"""From one array per input to one per output."""

HOST_ONLY = frozenset(
    dtype.name for dtype in (dtypes.string, dtypes.variant, dtypes.complex64, dtypes.complex128)
)
"""The dtypes that generated code does not compute on."""


class Executable(Protocol):
    """A graph, compiled as its calls require."""

    def runner(self, inputs: Sequence[EagerTensor]) -> Runner:
        """What runs the graph on these inputs, and on any others of the same dtypes and shapes."""

    def explain(self, inputs: Sequence[EagerTensor]) -> Any:
        """The plan that a call with these inputs follows."""


class Backend(Protocol):
    def compile_graph(self, graph: Any, bound: Sequence[EagerTensor] = ()) -> Executable:
        """`bound` fixes the graph's last inputs for good; calls then pass only those before them."""

    def compile_op(self, op: Op, inputs: Sequence[EagerTensor], attrs: Attrs) -> Runner:
        """What runs one op on inputs of these dtypes, shapes and static values."""


@functools.cache
def backend() -> Backend:
    return cast(Backend, importlib.import_module("rillet._src.compiler.executable"))
