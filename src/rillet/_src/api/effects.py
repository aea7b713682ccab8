"""`tf.print`, and the order of side effects."""

from __future__ import annotations

import contextlib
import itertools
import pprint
import re
import sys
from collections.abc import Iterable
from typing import Any

from rillet._src.core import dtypes, nest
from rillet._src.core.composite import CompositeTensor
from rillet._src.core.convert import as_tensor
from rillet._src.core.scope import executing_eagerly
from rillet._src.core.tensor import Operand, Tensor
from rillet._src.graph.graph import Node
from rillet._src.ops import printing
from rillet._src.ops.indexed_slices import IndexedSlices

_HOLE = re.compile("\ufdd0([0-9]+)\ufdd1")  # Unicode keeps these two characters out of all text


class _Hole:
    """Where a tensor goes in the text of a nest."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __repr__(self) -> str:
        return f"\ufdd0{self._number}\ufdd1"


def _stream_name(stream: Any) -> str:
    if isinstance(stream, str) and stream.startswith("file://"):
        return printing.OwnFile(stream)
    if stream is sys.stdout or stream is sys.__stdout__:
        return "stdout"
    if stream is sys.stderr or stream is sys.__stderr__:
        return "stderr"
    raise ValueError(
        f'`output_stream` must be sys.stdout, sys.stderr or "file://" and a path, got {stream!r}.'
    )


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Operand | IndexedSlices)


def print(
    *inputs: Any,
    output_stream: Any = None,
    summarize: int | None = 3,
    sep: str = " ",
    end: str = "\n",
    name: str | None = None,
) -> None:
    """Write the inputs to standard error whenever the graph runs, with `summarize` entries at each edge."""
    stream = _stream_name(sys.stderr if output_stream is None else output_stream)
    if summarize is not None and summarize < -1:
        raise ValueError(f"`summarize` must be -1, to show everything, or a count, got {summarize}.")
    only = as_tensor(inputs[0]) if len(inputs) == 1 and isinstance(inputs[0], Operand) else None
    if only is not None and only.dtype is dtypes.string and only.shape.rank == 0:
        text = only
    else:
        template, placeholder, tensors = _template(inputs if only is None else [only], sep)
        edge = -1 if summarize is None else summarize
        text = printing.StringFormat(tensors, template=template, placeholder=placeholder, summarize=edge)
    printing.PrintV2(text, output_stream=stream, end=end)


def _template(inputs: Iterable[Any], sep: str) -> tuple[str, str, list[Tensor]]:
    """The text around the tensors, the mark that stands for each of them, and those in their order."""
    tensors: list[Tensor] = []

    def numbered(leaf: Any) -> Any:
        if not _is_tensor(leaf):
            return leaf
        tensors.append(as_tensor(leaf))
        return _Hole(len(tensors) - 1)

    def text_of(value: Any) -> str:
        if isinstance(value, str):
            return value
        try:
            holds_tensors = any(map(_is_tensor, nest.flatten(value)))
        except TypeError:  # a dict with keys that cannot be sorted
            holds_tensors = False
        return pprint.pformat(nest.map_structure(numbered, value) if holds_tensors else value)

    # A mapping may be shown in another order than that of its leaves, so the holes are numbered.
    pieces = _HOLE.split(sep.join(map(text_of, inputs)))
    plain = "".join(pieces[::2])
    placeholder = next(mark for n in itertools.count() if (mark := f"{{{n or ''}}}") not in plain)
    return placeholder.join(pieces[::2]), placeholder, [tensors[int(number)] for number in pieces[1::2]]


def control_dependencies(control_inputs: Iterable[Any] | None) -> contextlib.AbstractContextManager[None]:
    """A block whose ops run after `control_inputs`. Side effects keep program order, so they always do."""
    for item in control_inputs or ():
        if executing_eagerly() and callable(item):
            item()
        elif not (executing_eagerly() or item is None or isinstance(item, Operand | CompositeTensor | Node)):
            raise TypeError(f"A control input must be an operation or a tensor, got {item!r}.")
    return contextlib.nullcontext()
