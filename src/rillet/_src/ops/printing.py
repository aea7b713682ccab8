"""Ops that turn tensors into text, and write it."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from rillet._src.core.dims import BadInput
from rillet._src.core.op import Op, no_gradient
from rillet._src.core.spec import Array, Spec

_ESCAPES = {code: f"\\{code:03o}" for code in (*range(32), 127)} | {
    ord(character): f"\\{letter}" for character, letter in zip("\n\r\t\"'\\", "nrt\"'\\", strict=True)
}


class OwnFile(str):
    """A `file://` stream that this program asked for. One that comes from a saved graph is refused."""


def _real_text(value: Any) -> str:
    """Few digits if they give the value back, and otherwise enough."""
    cls, short, exact = (np.float64, 15, 17) if type(value) is np.float64 else (np.float32, 6, 9)
    text = f"{float(value):.{short}g}"
    return text if cls(text) == cls(value) else f"{float(value):.{exact}g}"


def _element_text(element: Any) -> str:
    if isinstance(element, bytes):
        return f'"{element.decode(errors="backslashreplace").translate(_ESCAPES)}"'
    if isinstance(element, np.integer | np.bool_):
        return str(int(element))
    if isinstance(element, np.complexfloating):
        return f"({_real_text(element.real)},{_real_text(element.imag)})"
    return _real_text(element) if isinstance(element, np.generic) else repr(element)


def _block_text(block: Any, rank: int, depth: int, edge: int) -> str:
    """Along each axis, the first and last `edge` entries."""
    if depth == rank:
        return _element_text(block)
    is_cut = 0 <= 2 * edge < len(block)
    shown = [*range(edge), None, *range(len(block) - edge, len(block))] if is_cut else range(len(block))
    gap = " " if depth == rank - 1 else "\n" * (rank - depth - 1) + " " * (depth + 1)
    parts = ["..." if at is None else _block_text(block[at], rank, depth + 1, edge) for at in shown]
    return f"[{gap.join(parts)}]"


def _format_rule(inputs: list[Spec], template: str, placeholder: str, summarize: int) -> tuple[()]:
    if not placeholder or template.count(placeholder) != len(inputs):
        raise BadInput(f"needs one {placeholder!r} in the template {template!r} per input, got {len(inputs)}")
    return ()


def _format(inputs: list[Array], template: str, placeholder: str, summarize: int) -> Array:
    text, *pieces = template.split(placeholder)
    for array, piece in zip(inputs, pieces, strict=True):
        text += _block_text(array[()], array.ndim, 0, summarize) + piece
    return np.array(text.encode(errors="backslashreplace"), object)


StringFormat = Op(
    "StringFormat",
    "inputs: T -> output: string; T: list(type) >= 0; template: string = '%s'; placeholder: string = '%s';"
    "summarize: int = 3",
    rule=_format_rule,
    any_rank=True,
    kernel=_format,
    vjp=no_gradient,
)


def _print_rule(text: Spec, output_stream: str, end: str) -> None:
    text.with_rank(0, "input")
    streams = "stdout", "stderr", "log(info)", "log(warning)", "log(error)"
    if output_stream not in streams and not isinstance(output_stream, OwnFile):
        raise BadInput(f"needs output_stream to be one of {', '.join(streams)}, got {output_stream!r}")


def _print(text: Array, output_stream: str, end: str) -> None:
    line = text.item().decode(errors="backslashreplace") + end
    if isinstance(output_stream, OwnFile):
        with open(output_stream.removeprefix("file://"), "a", encoding="utf-8") as file:
            file.write(line)
    else:
        print(line, end="", file=sys.stdout if output_stream == "stdout" else sys.stderr, flush=True)


PrintV2 = Op(
    "PrintV2",
    r"input: string ->; output_stream: string = 'stderr'; end: string = '\n'",
    rule=_print_rule,
    any_rank=True,
    kernel=_print,
    calls_python=True,  # a stream may be any object
    stateful=True,
)
