"""Ops that call back into Python: `tf.py_function` and `tf.numpy_function`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from rillet._src.core import dtypes, errors, nest
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import BadInput
from rillet._src.core.dtypes import DType
from rillet._src.core.op import Call, Op, no_gradient
from rillet._src.core.scope import executing_eagerly, init_scope, recording
from rillet._src.core.spec import Array
from rillet._src.core.tensor import EagerTensor, Tensor
from rillet._src.core.tensor_spec import TensorSpec, TypeSpec
from rillet._src.ops import shapes
from rillet._src.transforms import vspace
from rillet._src.transforms.backprop import Record

_ERROR_CLASSES = {
    ValueError: errors.InvalidArgumentError,
    TypeError: errors.InvalidArgumentError,
    StopIteration: errors.OutOfRangeError,
    MemoryError: errors.ResourceExhaustedError,
    NotImplementedError: errors.UnimplementedError,
}
_next_serial = itertools.count().__next__


class _Token(str):
    """An attribute that holds its function, so both die with their graph and no file can name one."""

    function: Callable[[list[Array]], list[Array]]

    def __new__(cls, function: Callable[[list[Array]], list[Array]]) -> Self:
        token = super().__new__(cls, f"pyfunc_{_next_serial()}")
        token.function = function
        return token


def _kernel(arrays: list[Array], token: str, **attrs: Any) -> list[Array]:
    if not isinstance(token, _Token):
        raise BadInput(f"needs the Python function {token!r}, which a saved graph does not hold")
    try:
        with init_scope():
            return token.function(arrays)
    except errors.OpError:
        raise
    except Exception as error:
        found = (ours for theirs, ours in _ERROR_CLASSES.items() if isinstance(error, theirs))
        raise next(found, errors.UnknownError)(None, None, f"{type(error).__name__}: {error}") from error


class _Recording(bytes):
    """The last output of a `py_function`: a string that holds the tape of that one run.

    So the backward pass never calls the function again, and it adds to the same tape for higher orders.
    """

    record: Record
    sources: list[Tensor]
    results: list[Tensor]


def _recorded(
    function: Callable[[list[Tensor], _Recording], list[Tensor]],
    inputs: Sequence[Tensor],
    types: Sequence[DType],
    previous: Tensor,
) -> list[Tensor]:
    """Apply `function`. If `previous` holds a recording, the first inputs are those of that run."""
    input_types = [tensor.dtype for tensor in inputs]

    def run(arrays: list[Array]) -> list[Array]:
        own, earlier = _Recording(b"tape"), arrays.pop().item()
        own.record, known = (earlier.record, earlier.sources) if earlier else (Record(), [])
        own.sources = [*known, *map(EagerTensor, arrays[len(known) :], input_types[len(known) :])]
        for source in own.sources:
            own.record.track(source)
        with recording((own.record,)):
            own.results = function(own.sources[len(known) :], earlier)
        box = np.empty((), object)
        box[()] = own
        return [*(tensor._materialized()._array for tensor in own.results), box]

    outputs: list[Tensor] = EagerPyFunc([*inputs, previous], token=_Token(run), Tout=[*types, dtypes.string])
    outputs[-1].set_shape(())
    return outputs[:-1]


def _vjp(call: Call, *upstream: Tensor | None) -> list[Tensor | None]:
    seeded = [at for at, gradient in enumerate(upstream) if gradient is not None]
    wanted = [at for at, x in enumerate(call.inputs) if call.needs[at] and x.dtype in vspace.INEXACT]

    def backward(seeds: list[Tensor], forward: _Recording) -> list[Tensor]:
        sources = [forward.sources[at] for at in wanted]
        pairs = [(forward.results[at], seed) for at, seed in zip(seeded, seeds, strict=True)]
        found = zip(sources, forward.record.backward(pairs, sources, consume=False), strict=True)
        return [
            vspace.zeros_for(source) if gradient is None else as_tensor(gradient)
            for source, gradient in found
        ]

    inputs = [*call.inputs[:-1], *(gradient for gradient in upstream if gradient is not None)]
    results = _recorded(backward, inputs, [call.inputs[at].dtype for at in wanted], call.outputs[-1])
    gradients: list[Tensor | None] = [None] * len(call.inputs)
    for at, gradient in zip(wanted, results, strict=True):
        gradients[at] = shapes.EnsureShape(gradient, shape=call.inputs[at].shape)
    return gradients


def _op(name: str, extra: str = "", stateful: bool = True, vjp: Any = no_gradient) -> Op:
    notation = (
        f"input: Tin -> output: Tout; token: string;{extra} Tin: list(type) >= 0; Tout: list(type) >= 0"
    )
    return Op(name, notation, kernel=_kernel, calls_python=True, stateful=stateful, vjp=vjp)


EagerPyFunc = _op("EagerPyFunc", " is_async: bool = False;", vjp=_vjp)
PyFunc = _op("PyFunc")
PyFuncStateless = _op("PyFuncStateless", stateful=False)


def _listed(returned: Any, count: int) -> list[Any]:
    results = list(returned) if isinstance(returned, list | tuple) else [] if returned is None else [returned]
    if count == 1 and len(results) > 1 and not any(isinstance(x, Tensor | np.ndarray) for x in results):
        return [results]  # the elements of one result
    if len(results) != count:
        raise ValueError(f"Tout declares {count} results, but the function returned {len(results)}.")
    return results


def _as_decorator(apply: Callable[..., Any], func: Any, inp: Any, Tout: Any, **options: Any) -> Any:
    """Serve the forms without `inp`, which wrap a function."""
    if Tout is None:
        raise TypeError(f"tf.{apply.__name__} needs `Tout`, the dtypes of the function's results.")
    if func is None:
        if inp is not None:
            raise TypeError(f"As a decorator, tf.{apply.__name__} takes no `inp`: pass it to the function.")
        return functools.partial(apply, Tout=Tout, **options)
    return functools.wraps(func)(lambda *args: apply(func, args, Tout, **options))


def _checked_inputs(func: Any, inp: Any) -> list[Any]:
    if not callable(func):
        raise ValueError(f"`func` must be callable, got {func!r}.")
    if not isinstance(inp, list | tuple | Tensor):
        raise TypeError(f"`inp` must be a list of tensors, got {inp!r}.")
    return list(inp)


def py_function(func: Any = None, inp: Any = None, Tout: Any = None, name: str | None = None) -> Any:
    """Call `func` on eager tensors whenever the graph runs. It is differentiable with respect to `inp`."""
    if func is None or inp is None or Tout is None:
        return _as_decorator(py_function, func, inp, Tout)
    arguments = [x if hasattr(x, "_type_spec") else as_tensor(x) for x in _checked_inputs(func, inp)]
    inputs, layout = nest.flatten_with_structure(arguments, expand_composites=True)
    is_list = isinstance(Tout, list | tuple)
    declared = [t if isinstance(t, TypeSpec) else TensorSpec(None, t) for t in (Tout if is_list else [Tout])]
    specs, result_layout = nest.flatten_with_structure(declared, expand_composites=True)

    def call(tensors: list[Tensor], recording: _Recording) -> list[Tensor]:
        returned = func(*layout.unflatten(tensors))
        results = [
            as_tensor(result, spec.dtype) if isinstance(spec, TensorSpec) else result
            for result, spec in zip(_listed(returned, len(declared)), declared, strict=True)
        ]
        for result, spec in zip(results, declared, strict=True):
            if not spec.is_compatible_with(result):
                raise ValueError(f"Tout declares {spec}, but the function returned {result!r}.")
        return nest.flatten(results, expand_composites=True)

    outputs = _recorded(call, inputs, [spec.dtype for spec in specs], as_tensor(b""))
    for output, spec in zip(outputs, specs, strict=True):
        output.set_shape(spec.shape)
    results = result_layout.unflatten(outputs)
    return results if is_list else results[0]


def numpy_function(
    func: Any = None, inp: Any = None, Tout: Any = None, stateful: bool = True, name: str | None = None
) -> Any:
    """Call `func` on NumPy arrays whenever the graph runs. No gradient flows through it."""
    if func is None or inp is None or Tout is None:
        return _as_decorator(numpy_function, func, inp, Tout, stateful=stateful)
    inputs = [as_tensor(value) for value in _checked_inputs(func, inp)]
    is_list = isinstance(Tout, list | tuple)
    types = [dtypes.as_dtype(dtype) for dtype in (Tout if is_list else [Tout])]

    def call(arrays: list[Array]) -> list[Array]:
        returned = func(*(array.copy() if array.ndim else array[()] for array in arrays))
        results = [
            as_tensor(value, hint=dtype)
            for value, dtype in zip(_listed(returned, len(types)), types, strict=True)
        ]
        for position, (result, dtype) in enumerate(zip(results, types, strict=True)):
            if result.dtype is not dtype:
                raise ValueError(
                    f"Tout declares {dtype.name} for result {position}, got {result.dtype.name}."
                )
        return [result._materialized()._array for result in results]

    if executing_eagerly():  # its exceptions pass through unchanged here
        with init_scope():
            outputs = list(map(EagerTensor, call([x._materialized()._array for x in inputs]), types))
    else:
        outputs = (PyFunc if stateful else PyFuncStateless)(inputs, token=_Token(call), Tout=types)
    return outputs if is_list else outputs[0]
