"""Seeing how a call runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rillet._src.compiler.plan import Plan


def explain(function: Any, /, *args: Any, **kwargs: Any) -> Plan:
    """The plan of `function(*args, **kwargs)`: its `.kernels` and `.host_steps`. Printing it gives a table.

    If there are host steps, they and the ops before them do run, on copies of the function's variables.
    """
    if not hasattr(function, "_explain"):
        raise TypeError(f"explain needs a tf.function or a loaded function, got {function!r}.")
    plan: Plan = function._explain(*args, **kwargs)
    return plan
