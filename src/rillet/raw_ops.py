"""Every op in the table under its TensorFlow name, called with keyword arguments."""

import typing  # Any is the name of an op here

from rillet._src.api import raw_ops as _raw_ops


def __getattr__(name: str) -> typing.Any:
    function = globals()[name] = _raw_ops.function_for(name)
    return function


def __dir__() -> list[str]:
    return _raw_ops.names()
