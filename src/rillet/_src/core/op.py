"""Op definitions and the table of them, keyed by TensorFlow's op names."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from rillet._src.core import errors
from rillet._src.core.convert import convert_arguments
from rillet._src.core.dispatch import dispatch
from rillet._src.core.signature import Attrs, Signature
from rillet._src.core.table import register
from rillet._src.core.tensor import EagerTensor, Tensor


class Call(NamedTuple):
    """One application of an op, as its derivative sees it."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    attrs: Attrs
    needs: Sequence[bool]
    """Per input: whether anybody wants its gradient."""


class Narrowed(NamedTuple):
    """A call of an op cut down to some of its outputs: the positions of what stays, and new attributes."""

    inputs: Sequence[int]
    attrs: Attrs
    outputs: Sequence[int]


def no_gradient(call: Call, *upstream: Any) -> list[None]:
    """The `vjp` of an op through which no gradient flows."""
    return [None] * len(call.inputs)


@dataclass(eq=False, repr=False)
class Op:
    """Everything about one op. Making one adds it to the table.

    `rule`, `kernel`, `formula` and `lower` take one positional item per input argument (a list for a list)
    and every stored attribute by keyword. They return one result, or a list unless the op has exactly one
    output. Each may raise `BadInput`.
    """

    name: str
    notation: str
    """The signature, as `core.signature` reads it."""
    _: KW_ONLY
    rule: Callable[..., Any] | None = None
    """From `Spec`s to the output's extents, or to a whole `Spec`. It checks all that shapes and static
    inputs can show. A composite may leave it out."""
    any_rank: bool = False
    """Whether `rule` copes with inputs of unknown rank. If not, the outputs' ranks are unknown too."""
    static: tuple[str, ...] = ()
    """The inputs whose values decide the output's shape or the lowering: shapes, axes, paddings."""
    kernel: Callable[..., Any] | None = None
    """On NumPy arrays that `rule` has accepted. It never writes to them, and may return views."""
    symbolic: Callable[..., Any] | Literal[True] | None = None
    """A kernel for small object arrays of extents (True: `kernel` itself), so that shape arithmetic folds."""
    formula: Callable[..., Any] | None = None
    """On tensors, in terms of other ops. It makes the op a composite."""
    lower: Callable[..., Any] | None = None
    """From a `Lowering` and `Grid`s to `Grid`s. It makes the op a primitive of the compiler."""
    when_dynamic: Callable[..., Any] | None = None
    """A formula for compiled code in which a static input is computed at run time, as a loop's index is.
    It gives `NotImplemented` if the output's shape depends on that value."""
    native: bool | Callable[..., bool] = False
    """Whether an eager call (with these `Spec`s) is compiled although there is a kernel or a formula."""
    stateful: bool = False
    """Runs in program order, and is never pruned, merged or folded."""
    calls_python: bool = False
    """Whether its kernel runs the user's code, which may run other ops."""
    access: Literal["read", "write"] | None = None
    """For the two ops through which the compiler sees a variable: (handle) -> value, and (handle, value)."""
    callee: str | None = None
    """For a call: the attribute that holds the graph which is applied to the inputs."""
    narrow: Callable[[Attrs, Sequence[int]], Narrowed] | None = None
    """For a loop or a branch: the least call that gives the outputs at these positions, and its effects."""
    prepare: Callable[[Op, Sequence[Tensor], Attrs], list[Tensor] | None] | None = None
    """When a recorder follows it: applies a call that also gives what its derivatives need, and returns the
    original outputs. None says that this call does already."""
    vjp: Callable[..., Sequence[Any]] | None = None
    """From a `Call` and one gradient per output (None for zero, never all None) to one per flat input."""
    jvp: Callable[..., Sequence[Any]] | None = None
    """From a `Call` and one tangent per flat input (None for zero) to one per output, if not derived."""
    batch: Callable[..., Any] | None = None
    """From an `ops.batch.Batch`, one example's inputs and the attributes, to every example's outputs along a
    new first axis. It runs if an input varies between examples or the op is stateful. Without it, a composite
    batches through its formula; `NotImplemented` leaves the call to a loop over the examples."""
    partials: Sequence[Callable[..., Tensor] | None] | None = None
    """For a pointwise op, per input: `(factor, *inputs, output, **attrs)` to factor times the partial."""
    linear: bool = False
    """Whether it is linear in its floating-point inputs together, and so is its own JVP."""
    multilinear: bool = False
    """Whether it is linear in each floating-point input while the others stay fixed, as a product is."""
    differentiated: range | None = None
    """Set by `with_gradient`: the flat inputs that gradients flow to. `vjp` only reads the others."""
    plans: dict[Any, Any] = field(default_factory=dict, init=False)
    """How to run it eagerly, by signature."""

    def __post_init__(self) -> None:
        if not register(self):
            raise errors.AlreadyExistsError(None, None, f"An op named {self.name} is already defined.")

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.notation)

    @cached_property
    def static_positions(self) -> tuple[int, ...]:
        """Where the static inputs are among the flat ones: from the end, if they follow a list."""
        arguments = self.signature.inputs
        return tuple(
            position - len(arguments) if any(a.is_list for a in arguments[:position]) else position
            for position, argument in enumerate(arguments)
            if argument.name in self.static
        )

    @cached_property
    def function_attrs(self) -> tuple[str, ...]:
        """The attributes that hold the graphs which it runs."""
        return tuple(attribute.name for attribute in self.signature.stored if attribute.kind == "func")

    def with_gradient(self, vjp: Callable[..., Sequence[Any]], differentiated: range) -> Op:
        """A twin outside the table, which runs and is saved as this op but is differentiated by `vjp`."""
        twin = copy.copy(self)
        twin.vjp, twin.jvp, twin.differentiated = vjp, None, differentiated
        twin.batch = None  # `vjp` is written for one example
        twin.plans = {}  # a plan would keep `vjp` alive, and all that it closes over
        return twin

    def is_inert(self, position: int) -> bool:
        """Whether no derivative ever flows through this flat input."""
        if self.differentiated is not None:
            return position not in self.differentiated
        return self.partials is not None and self.partials[position] is None

    def __call__(self, *arguments: Any, **attrs: Any) -> Any:
        """Apply the op to anything that converts to tensors. Gives a list unless it has just one output."""
        inputs: Sequence[Tensor] = arguments
        signature = self.signature
        for argument in arguments:
            if type(argument) is not EagerTensor or signature.has_lists:
                inputs = convert_arguments(self, arguments, attrs)
                break
        outputs = dispatch(self, inputs, attrs)
        return outputs[0] if signature.single_output else outputs

    def __repr__(self) -> str:
        return f"<Op {self.name}>"
