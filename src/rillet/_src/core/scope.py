"""What is listening to this thread's ops."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rillet._src.core.dims import BadInput
from rillet._src.core.signature import Attrs
from rillet._src.core.tensor import EagerTensor, Tensor

if TYPE_CHECKING:
    from rillet._src.core.op import Op


class Trace:
    """Answers ops in place of running them."""

    def process(self, op: Op, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        """`attrs` are normalised. The inputs may be eager, or belong to an enclosing trace."""
        raise NotImplementedError

    def constant(self, value: EagerTensor) -> Tensor:
        """The tensor that stands for a literal written inside this trace."""
        return value

    def failure(self, op: Op, fault: BadInput) -> Exception:
        """What to raise when an op rejects its inputs in this trace."""
        return fault

    def unique_name(self, name: str) -> str:
        """Claim a name that nothing else in this trace has."""
        return name

    def variable_accessed(self, variable: Any) -> None:
        """Told before a variable is read or written."""

    def initial_value(self, tensor: Tensor) -> EagerTensor:
        """The value, now, for a variable that is created in this trace."""
        return tensor._materialized()


class Recorder:
    """Follows ops after they have been answered: a tape or a forward accumulator."""

    def follows(self, inputs: Sequence[Tensor]) -> bool:
        """Whether an op on these inputs concerns it."""
        raise NotImplementedError

    def record(self, op: Op, inputs: Sequence[Tensor], attrs: Attrs, outputs: Sequence[Tensor]) -> None:
        raise NotImplementedError

    def variable_accessed(self, variable: Any) -> None:
        """Told before a variable is read."""


class Scope:
    """A trace (None runs ops at once) and its own recorders, in the order that they were entered."""

    __slots__ = ("outer", "recorders", "trace")

    def __init__(self, trace: Trace | None, outer: Scope | None) -> None:
        self.trace = trace
        self.outer = outer
        self.recorders: tuple[Recorder, ...] = ()

    def add(self, recorder: Recorder) -> None:
        self.recorders = (*self.recorders, recorder)

    def remove(self, recorder: Recorder) -> None:
        self.recorders = tuple(other for other in self.recorders if other is not recorder)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.scope = Scope(None, None)
        # NumPy warns where TensorFlow is silent. Entering a prepared context is the cheap way to hush it.
        context = contextvars.Context()
        context.run(np.seterr, all="ignore")
        self.quietly = context.run


thread = _ThreadState()


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[None]:
    previous, thread.scope = thread.scope, scope
    try:
        yield
    finally:
        thread.scope = previous


def tracing(trace: Trace | None) -> contextlib.AbstractContextManager[None]:
    """Send ops to `trace` (None runs them), unseen by the recorders that are active now."""
    return entered(Scope(trace, thread.scope))


def recording(recorders: tuple[Recorder, ...]) -> contextlib.AbstractContextManager[None]:
    """Stay in the present trace, with these recorders in place of the active ones."""
    scope = Scope(thread.scope.trace, thread.scope.outer)
    scope.recorders = recorders
    return entered(scope)


def init_scope() -> contextlib.AbstractContextManager[None]:
    """Leave any function being traced and pause recording, so that ops run at once."""
    return tracing(None)


def executing_eagerly() -> bool:
    """Whether ops run at once here, as they do outside `tf.function`."""
    return thread.scope.trace is None
