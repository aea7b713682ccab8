"""Ops that compute nothing, but may stop the program."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from rillet._src.core.dims import BadInput
from rillet._src.core.lowering import Grid, Lowering
from rillet._src.core.op import Call, Op
from rillet._src.core.spec import Array, Spec
from rillet._src.core.table import lookup
from rillet._src.core.tensor import Tensor

if TYPE_CHECKING:
    from rillet._src.ops.batch import Batch


def _element_text(element: Any) -> str:
    if isinstance(element, bytes):
        return element.decode(errors="backslashreplace")
    return str(int(element) if isinstance(element, np.bool_) else element).removesuffix(".0")


def _block_text(block: Array, limit: int) -> str:
    """The first `limit` elements, with brackets around each row."""
    if block.ndim == 1:
        return " ".join(map(_element_text, block[:limit]))
    parts = []
    for start, row in zip(range(0, limit, block[0].size), block, strict=False):
        cut_short = row.ndim == 1 and row.size > limit - start
        parts.append(f"[{_block_text(row, limit - start)}{'...' * cut_short}]")
    return "".join(parts)


def _summary(array: Array, summarize: int) -> str:
    limit = array.size if summarize < 0 else min(summarize, array.size)
    text = _block_text(np.atleast_1d(array), limit) if limit else ""
    return f"[{text}{'...' * (limit < array.size)}]"


def _assert_rule(condition: Spec, data: list[Spec], summarize: int) -> None:
    condition.with_rank(0, "condition")


def _assert(condition: Array, data: list[Array], summarize: int) -> None:
    if not condition:
        shown = " ".join(_summary(array, summarize) for array in data)
        raise BadInput(f"assertion failed: {shown}")


def _lower_assert(L: Lowering, condition: Grid, data: list[Grid], summarize: int) -> None:
    report = lambda holds, *arrays: _assert(holds, list(arrays), summarize)
    L.check((), lambda index: ~condition[index], [condition, *data], report)


def _assert_batch(B: Batch, condition: Tensor, data: list[Tensor], summarize: int) -> Any:
    holds = lookup("All")(B.stacked(condition), 0)
    return B.again(holds, [B.stacked(x) if B.varies(x) else x for x in data])


Assert = Op(
    "Assert",
    "condition: bool, data: T -> ; T: list(type) >= 1; summarize: int = 3",
    rule=_assert_rule,
    any_rank=True,
    kernel=_assert,
    lower=_lower_assert,
    batch=_assert_batch,
    stateful=True,
)
NoOp = Op("NoOp", "->", kernel=lambda: None, lower=lambda L: None)


def _check_numerics(tensor: Array, message: str) -> Array:
    if not np.isfinite(tensor).all():
        found = [name for name, test in (("Inf", np.isinf), ("NaN", np.isnan)) if test(tensor).any()]
        raise BadInput(f"{message} : Tensor had {' and '.join(found)} values")
    return tensor


def _lower_check_numerics(L: Lowering, tensor: Grid, message: str) -> Grid:
    not_finite = lambda index: ~(abs(tensor[index].widened()) < math.inf)
    L.check(tensor.dims, not_finite, [tensor], lambda array: _check_numerics(array, message))
    return tensor


def _check_numerics_vjp(call: Call, upstream: Tensor) -> list[Tensor]:
    return [CheckNumerics(upstream, message=f"The gradient is not finite. {call.attrs['message']}")]


CheckNumerics = Op(
    "CheckNumerics",
    "tensor: T -> output: T; T: {floating}; message: string",
    rule=lambda tensor, message: tensor.extents,
    kernel=_check_numerics,
    lower=_lower_check_numerics,
    stateful=True,
    vjp=_check_numerics_vjp,
    batch=lambda B, x, message: B.leading(x) if B.varies(x) else B.shared(B.again(x)),
)
