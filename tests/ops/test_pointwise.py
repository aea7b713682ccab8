"""What the op table cannot ask TensorFlow: deliberate differences, and how the operators treat Python."""

import subprocess
import sys

import numpy as np
import pytest

import rillet as tf


def slope(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


@pytest.mark.parametrize("mode", [lambda function: function, tf.function], ids=["eager", "compiled"])
def test_a_polynomial_has_its_derivatives_at_zero(mode):
    def polynomial(x):
        return tf.reduce_sum([7.0, 3.0, 5.0] * tf.pow(x, [0.0, 1.0, 2.0]))

    zero = tf.constant(0.0)
    assert mode(lambda x: slope(polynomial, x))(zero).numpy() == 3
    assert mode(lambda x: slope(lambda x: slope(polynomial, x), x))(zero).numpy() == 10


def test_the_lowest_integer_divided_by_minus_one_wraps():
    def divisions(x, y):
        return [x // y, x % y, tf.truncatediv(x, y), tf.truncatemod(x, y)]

    operands = tf.constant(-(2**31)), tf.constant(-1)
    for function in (divisions, tf.function(divisions)):
        assert [int(result) for result in function(*operands)] == [-(2**31), 0, -(2**31), 0]


def test_raw_clipping_has_the_gradient_of_the_public_one():
    operands = [
        tf.constant(values) for values in ([-2.0, 0, 2, 1, 0], [-1.0, -1, -1, 1, 1], [1.0, 1, 1, 1, -1])
    ]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(operands)
        raw = tf.raw_ops.ClipByValue(t=operands[0], clip_value_min=operands[1], clip_value_max=operands[2])
        public = tf.clip_by_value(*operands)
    np.testing.assert_array_equal(tape.gradient(raw, operands), tape.gradient(public, operands))


def test_equal_python_numbers_are_not_confused():
    integers = tf.constant([1, 2])
    assert (integers * 1).numpy().tolist() == [1, 2]
    with pytest.raises(TypeError, match="int32"):
        integers * 1.0
    one = tf.constant(1.0)
    assert [np.signbit((one * zero).numpy()) for zero in (0.0, -0.0, 0)] == [False, True, False]


def test_none_is_unequal_and_tensors_stay_unhashable():
    for operand in (tf.constant([1.0]), tf.Variable([1.0])):
        assert (operand == None, operand != None) == (False, True)  # noqa: E711
        with pytest.raises(TypeError, match="ref"):
            hash(operand)


def test_variables_have_the_operators():
    v = tf.Variable([[1.0, 2.0]])
    assert (1 - v * v / 2).numpy().tolist() == [[0.5, -1.0]]
    assert ([[2.0]] @ -v)[0, 1].numpy() == -4


def test_a_foreign_type_gets_to_answer():
    class Unit:
        def __rmul__(self, other):
            return other, self

    x, metres = tf.constant(2.0), Unit()
    magnitude, unit = x * metres
    assert magnitude is x and unit is metres
    with pytest.raises(ValueError, match="unsupported type"):
        x - metres


def test_an_addition_loads_no_more_than_it_needs():
    program = "import sys, rillet as tf; tf.constant(1.0) + 1; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert "rillet._src.ops.arithmetic" in loaded
    assert [
        name for name in ("llvmlite", "ml_dtypes", "ops.matmul", "ops.activations") if name in loaded
    ] == []
