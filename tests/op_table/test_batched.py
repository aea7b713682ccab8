"""Every case under `vectorized_map`, against the same case run once per example."""

import dataclasses

import numpy as np
import pytest

import rillet
from op_table import catalogue
from op_table.cases import generator
from op_table.test_ops import (
    assert_same,
    backward,
    floating,
    forward,
    noise_like,
    tensors,
    unknown_dimensions,
)
from rillet._src.core.table import all_ops

SIZE = 3


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        cases = catalogue.all_cases()
        names = sorted(catalogue.quick_slice())
        if metafunc.config.getoption("--full") and metafunc.function in (test_values, test_gradients):
            names = cases
        wanted = catalogue.has_gradient if "gradient" in metafunc.function.__name__ else is_valid
        metafunc.parametrize("case", [pytest.param(cases[n], id=n) for n in names if wanted(cases[n])])


def is_valid(case):
    return not case.error and len(case.inputs) > 0


def run(function, arrays):
    return [None if y is None else np.asarray(y) for y in function(*tensors(rillet, arrays))]


def variants(array, key):
    """Examples that are as valid as `array`: its elements in other orders, if they are floats."""
    if not floating([array]):
        return np.stack([array] * SIZE)
    if array.size == 1:
        return np.stack([array, array / 2, array / 4]).astype(array.dtype)
    source = generator(key)
    return np.stack(
        [array, *(source.permutation(array.ravel()).reshape(array.shape) for _ in range(SIZE - 1))]
    )


class Batched:
    """A function, with a seeded choice of its inputs (or all of them) differing between examples."""

    def __init__(self, case, function, inputs, everything):
        self.case, self.function = case, function
        arrays = [np.asarray(tensor) for tensor in tensors(rillet, inputs)]
        order = generator(case.name, "varied").permutation(len(arrays))
        self.varied = sorted(order if everything else order[: (len(arrays) + 1) // 2])
        self.arrays = [
            variants(a, (case.name, at)) if at in self.varied else a for at, a in enumerate(arrays)
        ]

    def example(self, number):
        return [a[number, ...] if at in self.varied else a for at, a in enumerate(self.arrays)]

    def expected(self):
        try:
            results = [run(self.function, self.example(number)) for number in range(SIZE)]
        except rillet.errors.InvalidArgumentError:
            pytest.skip("the case is not valid for other values")
        if any(len({np.shape(y) for y in column}) > 1 for column in zip(*results, strict=True)):
            pytest.skip("the results' shapes depend on the values")
        return [None if column[0] is None else np.stack(column) for column in zip(*results, strict=True)]

    def __call__(self, *inputs):
        def one(rows):
            given = dict(zip(self.varied, rows, strict=True))
            return self.function(*(given.get(at, x) for at, x in enumerate(inputs)))

        return rillet.vectorized_map(one, [inputs[at] for at in self.varied], warn=False)

    def check(self, mapped=None):
        expected = self.expected()
        assert_same(self.case, run(mapped or self, self.arrays), expected)


def check_both_ways(case, function, inputs):
    for everything in (False, True)[: len(inputs)]:
        Batched(case, function, inputs, everything).check()


def gradient_arguments(case):
    outputs = floating(run(forward(rillet, case), case.inputs))
    return [*case.inputs, *noise_like(outputs, case.name)]


def test_values(case):
    check_both_ways(case, forward(rillet, case), case.inputs)


def test_gradients(case):
    check_both_ways(case, backward(rillet, case), gradient_arguments(case))


def test_gradients_from_outside(case):
    batched = Batched(case, backward(rillet, case), gradient_arguments(case), everything=True)
    values = Batched(case, forward(rillet, case), case.inputs, everything=True)
    mapped = dataclasses.replace(case, function=lambda tf, *inputs: values(*inputs))
    batched.check(backward(rillet, mapped))


@pytest.mark.full
def test_unknown_dimensions_and_an_empty_batch(case, monkeypatch):
    monkeypatch.setattr("rillet._src.compiler.executable.STATIC_SHAPES", 0)
    batched = Batched(case, forward(rillet, case), case.inputs, everything=True)
    inputs = tensors(rillet, batched.arrays)
    specs = [rillet.TensorSpec(unknown_dimensions(x.shape), x.dtype) for x in inputs]
    try:
        rillet.function(batched.function).get_concrete_function(
            *(rillet.TensorSpec(spec.shape[1:], spec.dtype) for spec in specs)
        )
    except (ValueError, TypeError):
        pytest.skip("the case needs static shapes")
    compiled = rillet.function(lambda *inputs: batched(*inputs)).get_concrete_function(*specs)
    batched.check(compiled)
    if any(output.shape.rank is None for output in compiled.graph.outputs):
        return  # only an example could tell the results' ranks
    for empty in (batched, compiled):
        assert {len(y) for y in empty(*(x[:0] for x in inputs))} <= {0}


def test_every_op_that_computes_on_numbers_has_a_rule():
    primitives = [op for op in all_ops().values() if op.lower and op.signature.outputs]
    bare = [op.name for op in primitives if not (op.batch or op.formula or op.name.startswith("TensorList"))]
    assert bare == ["Range"]  # all of its inputs decide its shape
