"""Branches and loops, and the functions that map and fold over a tensor's rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rillet._src.api.tensor_array import TensorArray
from rillet._src.core import dtypes, nest
from rillet._src.core.composite import CompositeTensor
from rillet._src.core.convert import as_tensor
from rillet._src.core.scope import executing_eagerly
from rillet._src.core.tensor import Operand, Tensor
from rillet._src.core.tensor_spec import TensorSpec, TypeSpec
from rillet._src.ops import arithmetic, checks, logic, shapes, views
from rillet._src.transforms import branches, loops, subgraphs
from rillet._src.transforms.autograph.conversion import converted

Function = Callable[..., Any]


def _check_callable(**functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"`{name}` must be callable, got {function!r}.")


def cond(pred: Any, true_fn: Any = None, false_fn: Any = None, name: str | None = None) -> Any:
    """`true_fn()` if `pred` holds, and otherwise `false_fn()`."""
    _check_callable(true_fn=true_fn, false_fn=false_fn)
    return branches.cond(pred, true_fn, false_fn)


def case(
    pred_fn_pairs: Any, default: Any = None, exclusive: bool = False, strict: bool = False, name: str = "case"
) -> Any:
    """What the first function with a true predicate returns, or else `default()`."""
    if not isinstance(pred_fn_pairs, list | tuple) or not all(
        isinstance(pair, tuple) and len(pair) == 2 for pair in pred_fn_pairs
    ):
        raise TypeError(f"`pred_fn_pairs` must be a list of (predicate, function), got {pred_fn_pairs!r}.")
    if not pred_fn_pairs:
        raise ValueError("`pred_fn_pairs` must not be empty.")
    for pred, function in pred_fn_pairs:
        if not isinstance(pred, Operand) or as_tensor(pred).dtype is not dtypes.bool_:
            raise TypeError(f"Each predicate must be a boolean tensor, got {pred!r}.")
        _check_callable(function=function, default=function if default is None else default)
    predicates = [subgraphs.as_predicate(pred) for pred, _ in pred_fn_pairs]
    functions = [function for _, function in pred_fn_pairs]
    count = arithmetic.AddN([arithmetic.Cast(pred, DstT=dtypes.int32) for pred in predicates])
    if exclusive:
        checks.Assert(count <= 1, ["tf.case is exclusive, but this many predicates are true:", count])
    if default is None:
        checks.Assert(count >= 1, ["tf.case has no default, and no predicate is true."])
    else:
        functions.append(default)
    index = as_tensor(len(predicates))
    for position, pred in reversed([*enumerate(predicates)]):
        index = logic.SelectV2(pred, position, index)
    result = branches.switch(index, functions)
    is_single = type(result) in (list, tuple) and len(result) == 1
    return result[0] if is_single and executing_eagerly() and not strict else result  # TensorFlow's rule


def switch_case(branch_index: Any, branch_fns: Any, default: Any = None, name: str = "switch_case") -> Any:
    """What function number `branch_index` returns. Out of range, that is `default` or the last one."""
    if not isinstance(branch_index, Operand) or not as_tensor(branch_index).dtype.is_integer:
        raise TypeError(f"`branch_index` must be an integer tensor, got {branch_index!r}.")
    if not isinstance(branch_fns, list | tuple | Mapping):
        raise TypeError(f"`branch_fns` must be a list, a tuple or a dict, got {branch_fns!r}.")
    pairs = list(branch_fns.items() if isinstance(branch_fns, Mapping) else branch_fns)
    pairs = [*enumerate(pairs)] if all(map(callable, pairs)) else pairs
    if not all(isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], int) for pair in pairs):
        raise TypeError(f"`branch_fns` must hold functions or (int, function) pairs, got {branch_fns!r}.")
    keys = sorted(key for key, _ in pairs)
    if not keys or keys != list(range(len(keys))):
        raise ValueError(f"`branch_fns` must number one or more functions from 0 without gaps, got {keys}.")
    functions = [*map(dict(pairs).get, keys), *([] if default is None else [default])]
    for function in functions:
        _check_callable(branch_fns=function)
    index = as_tensor(branch_index)
    if index.dtype is not dtypes.int32:
        wide = arithmetic.Cast(index, DstT=dtypes.int64)
        index = arithmetic.Cast(
            arithmetic.Maximum(arithmetic.Minimum(wide, len(keys)), -1), DstT=dtypes.int32
        )
    return branches.switch(index, functions)  # type: ignore[arg-type]


def _without_gradient(result: Any) -> Any:
    stop = lambda part: part if part is None else views.StopGradient(part)
    return nest.map_structure(stop, result, expand_composites=True)


def while_loop(
    cond: Any,
    body: Any,
    loop_vars: Any,
    shape_invariants: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    maximum_iterations: Any = None,
    name: str | None = None,
) -> Any:
    """Replaces `loop_vars` by `body(*loop_vars)` while `cond(*loop_vars)` holds, and returns them."""
    _check_callable(cond=cond, body=body)
    if parallel_iterations < 1:
        raise TypeError(f"`parallel_iterations` must be a positive integer, got {parallel_iterations}.")
    if not isinstance(loop_vars, list | tuple):
        raise TypeError(f"`loop_vars` must be a list or a tuple, got {loop_vars!r}.")
    if not loop_vars:
        raise ValueError("`loop_vars` must not be empty.")
    result = loops.while_loop(cond, body, loop_vars, shape_invariants, maximum_iterations)
    return result if back_prop else _without_gradient(result)


class _Rows:
    """A nest of tensors that share their first axis."""

    def __init__(self, elems: Any) -> None:
        leaves, self.structure = nest.flatten_with_structure(elems)
        if not leaves or any(isinstance(leaf, CompositeTensor) for leaf in leaves):
            raise ValueError(f"`elems` must hold one or more dense tensors, got {elems!r}.")
        self.tensors = [*map(as_tensor, leaves)]
        sizes = {tensor.shape[0] for tensor in self.tensors if tensor.ndim} - {None}
        if len(sizes) > 1 or any(tensor.ndim == 0 for tensor in self.tensors):
            got = ", ".join(str(tensor.shape) for tensor in self.tensors)
            raise ValueError(f"The tensors in `elems` must share a first axis, got shapes {got}.")
        lengths = [shapes.extent(tensor, 0) for tensor in self.tensors]
        self.count: Any = sizes.pop() if sizes else lengths[0]
        for length in lengths:
            if isinstance(length, Tensor) and length is not self.count:
                data = ["The tensors in `elems` must share a first axis, got", length, self.count]
                checks.Assert(logic.Equal(length, self.count), data)

    def __getitem__(self, index: Any) -> Any:
        return self.structure.unflatten([tensor[index] for tensor in self.tensors])

    def fold(self, step: Function, state: Any, start: int, reverse: bool) -> Any:
        """Replace `state` by `step(state, position)` for the rows from the `start`th on."""
        position: Function = lambda done: self.count - 1 - done if reverse else done
        if executing_eagerly():
            for done in range(start, self.count):
                state = step(state, position(done))
            return state
        body = lambda done, state: (done + 1, step(state, position(done)))
        return loops.while_loop(lambda done, _: done < self.count, body, (start, state))[1]


def _written(arrays: Sequence[TensorArray], position: Any, like: Any, result: Any, what: str) -> list[Any]:
    try:
        nest.assert_same_structure(like, result, check_types=False)
    except ValueError as error:
        raise ValueError(f"`fn` must return the structure of {what}. {error}") from None
    return [array.write(position, leaf) for array, leaf in zip(arrays, nest.flatten(result), strict=True)]


def map_fn(
    fn: Any,
    elems: Any,
    dtype: Any = None,
    parallel_iterations: int | None = None,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    name: str | None = None,
    fn_output_signature: Any = None,
) -> Any:
    """Stacks what `fn` returns for each row of `elems`."""
    _check_callable(fn=fn)
    rows = _Rows(elems)
    signature = dtype if fn_output_signature is None else fn_output_signature
    if signature is None:
        signature = rows.structure.unflatten([tensor.dtype for tensor in rows.tensors])
    arrays = []
    for spec in nest.flatten(signature):
        if isinstance(spec, TypeSpec) and not isinstance(spec, TensorSpec):
            raise NotImplementedError(f"`fn_output_signature` must hold dtypes or TensorSpecs, got {spec!r}.")
        spec = spec if isinstance(spec, TensorSpec) else TensorSpec(None, spec)
        arrays.append(TensorArray(spec.dtype, rows.count, infer_shape=infer_shape, element_shape=spec.shape))
    what = "`fn_output_signature`, or of `elems` if there is none"
    fn = converted(fn)
    arrays = rows.fold(lambda done, at: _written(done, at, signature, fn(rows[at]), what), arrays, 0, False)
    result = nest.pack_sequence_as(signature, [array.stack() for array in arrays])
    return result if back_prop else _without_gradient(result)


def _first(rows: _Rows, initializer: Any, reverse: bool) -> tuple[Any, int]:
    """The first accumulator, and how many rows it stands for."""
    if initializer is None:
        return rows[-1 if reverse else 0], 1
    convert = lambda leaf: leaf if isinstance(leaf, CompositeTensor) else as_tensor(leaf)
    return nest.map_structure(convert, initializer), 0


def scan(
    fn: Any,
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    reverse: bool = False,
    name: str | None = None,
) -> Any:
    """Stacks the successive values of `accumulator = fn(accumulator, row)`."""
    _check_callable(fn=fn)
    rows = _Rows(elems)
    first, start = _first(rows, initializer, reverse)
    arrays = [
        TensorArray(
            x.dtype, rows.count, infer_shape=infer_shape, element_shape=x.shape if infer_shape else None
        )
        for x in nest.flatten(first)
    ]
    what = "`initializer`, or of `elems` if there is none"
    if start:
        arrays = _written(arrays, rows.count - 1 if reverse else 0, first, first, what)

    def step(state: Any, at: Any) -> Any:
        value = converted(fn)(state[0], rows[at])
        written = _written(state[1], at, first, value, what)
        return nest.pack_sequence_as(first, nest.flatten(value)), written

    arrays = rows.fold(step, (first, arrays), start, reverse)[1]
    result = nest.pack_sequence_as(first, [array.stack() for array in arrays])
    return result if back_prop else _without_gradient(result)


def _fold(fn: Any, elems: Any, initializer: Any, back_prop: bool, reverse: bool) -> Any:
    _check_callable(fn=fn)
    rows = _Rows(elems)
    first, start = _first(rows, initializer, reverse)
    result = rows.fold(lambda value, at: converted(fn)(value, rows[at]), first, start, reverse)
    return result if back_prop else _without_gradient(result)


def foldl(
    fn: Any,
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
) -> Any:
    """The last value of `accumulator = fn(accumulator, row)`, from the first row on."""
    return _fold(fn, elems, initializer, back_prop, reverse=False)


def foldr(
    fn: Any,
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
) -> Any:
    """The last value of `accumulator = fn(accumulator, row)`, from the last row back."""
    return _fold(fn, elems, initializer, back_prop, reverse=True)
