"""The functions of `tf.raw_ops`, made on demand from the op table."""

from __future__ import annotations

import collections
import inspect
import keyword
from collections.abc import Callable
from typing import Any

from rillet._src.core import table
from rillet._src.core.op import Op
from rillet._src.core.signature import REQUIRED

_RENAMED = {
    **{name: {"reduction_indices": "axis"} for name in ("All", "Any", "Max", "Mean", "Min", "Prod", "Sum")},
    "EuclideanNorm": {"reduction_indices": "axis"},
    "ExpandDims": {"dim": "axis"},
    "Select": {"t": "x", "e": "y"},
    "Split": {"split_dim": "axis"},
    "SplitV": {"split_dim": "axis"},
    "Squeeze": {"squeeze_dims": "axis"},
    "Where": {"input": "condition"},
}
"""Where TensorFlow's Python names differ from those in its graphs."""


def names() -> list[str]:
    return sorted(name for name in table.all_ops() if not name.startswith("_"))


def _python_name(op: Op, name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else _RENAMED.get(op.name, {}).get(name, name)


def _packager(op: Op) -> Callable[[Any], Any]:
    """From what the op returns to what TensorFlow's function does: None, one result or a named tuple."""
    outputs = op.signature.outputs
    if not outputs:
        return lambda results: None
    if len(outputs) == 1:
        return lambda results: results
    fields = [f"{output.name}_" if keyword.iskeyword(output.name) else output.name for output in outputs]
    named: Any = collections.namedtuple(op.name, fields)  # type: ignore[misc]
    return lambda results: named(*results)


def function_for(name: str) -> Callable[..., Any]:
    """The keyword-only function that applies the op called `name`."""
    op = None if name.startswith("_") else table.find(name)
    if op is None:
        raise AttributeError(f"module 'rillet.raw_ops' has no attribute {name!r}: there is no such op.")
    signature = op.signature
    attributes = [a for a in signature.attrs.values() if a.name not in signature.implied]
    inputs = [_python_name(op, argument.name) for argument in signature.inputs]
    attr_names = {_python_name(op, a.name): a.name for a in attributes}
    defaults = {_python_name(op, a.name): a.default for a in attributes if a.default is not REQUIRED}
    defaults["name"] = None
    required = [key for key in (*inputs, *attr_names) if key not in defaults]
    needed, accepted = frozenset(required), frozenset((*required, *defaults))
    package = _packager(op)

    def function(*positional: Any, **given: Any) -> Any:
        if positional:
            raise TypeError(f"{name} takes only keyword arguments: {', '.join((*required, *defaults))}.")
        if not needed <= given.keys() <= accepted:
            if unknown := sorted(given.keys() - accepted):
                raise TypeError(f"{name} got unexpected arguments: {', '.join(unknown)}.")
            raise TypeError(f"{name} is missing arguments: {', '.join(sorted(needed - given.keys()))}.")
        # Only calls with hashable attributes reuse their plan.
        attrs = {
            attr_names[key]: tuple(value) if type(value) is list else value
            for key, value in given.items()
            if key in attr_names
        }
        return package(op(*[given[key] for key in inputs], **attrs))

    parameter = inspect.Parameter
    function.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            parameter(key, parameter.KEYWORD_ONLY, default=defaults.get(key, parameter.empty))
            for key in (*required, *defaults)
        ]
    )
    function.__name__ = function.__qualname__ = name
    function.__module__ = "rillet.raw_ops"
    function.__doc__ = f"Apply the op `{name}({op.notation})`."
    return function
