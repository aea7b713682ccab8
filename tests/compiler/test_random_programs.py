"""Fused, tiled and symbolic code against TensorFlow's eager results."""

import numpy as np
import pytest

import rillet as tf
from compiler.random_programs import input_dims, program

QUICK, ALL = 12, 150
SEEDS = [pytest.param(seed, marks=[pytest.mark.full] * (seed >= QUICK)) for seed in range(ALL)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_training_step_agrees_with_tensorflow(real_tf, seed):
    dims = input_dims(seed)
    ours, our_variables = program(tf, seed)
    theirs, their_variables = program(real_tf, seed)
    compiled = tf.function(ours, input_signature=[tf.TensorSpec([None, *dims[1:]], tf.float64)])
    rng = np.random.default_rng(seed)
    for rows in 12, 1, 7, 19, 1, 2:  # the first two get code of their own, and the rest share symbolic code
        x = rng.standard_normal([rows, *dims[1:]])
        got = [*compiled(tf.constant(x)), *our_variables]
        wanted = [*theirs(real_tf.constant(x)), *their_variables]
        for a, b in zip(got, wanted, strict=True):
            assert a.shape.as_list() == b.shape.as_list()
            np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-8, atol=1e-9, err_msg=f"{rows} rows")


@pytest.mark.parametrize("seed", SEEDS[:60])
def test_float32_agrees_with_float64_at_sizes_that_split_and_pack(seed):
    dims = input_dims(seed)
    rows = min(300, 200_000 // int(np.prod(dims[1:])))
    x = np.random.default_rng(seed).standard_normal([rows, *dims[1:]]).astype(np.float32)
    single, double = (tf.function(program(tf, seed, 8)[0])(x.astype(dtype)) for dtype in ("f4", "f8"))
    # Rounding can flip a tie, and with it a few elements of the gradient.
    for a, b, share in zip(single, double, (1, 1, 0.99), strict=True):
        assert np.isclose(a, b, rtol=1e-3, atol=1e-3 * np.abs(b).max()).mean() >= share


@pytest.mark.parametrize("seed", SEEDS[:60])
def test_a_step_inside_a_loop_that_lengthens_its_input(seed):
    dims = input_dims(seed)

    def looped():
        step = program(tf, seed, 6)[0]

        def body(i, x, total):
            sums = [tf.reduce_sum(tf.sin(result)) for result in step(x)]
            return i + 1, tf.concat([x, tf.cos(x[::2]) * 1.7], 0), total + tf.add_n(sums)

        shapes = [tf.TensorShape(shape) for shape in ([], [None, *dims[1:]], [])]
        return lambda x: tf.while_loop(lambda i, *_: i < 4, body, (0, x, tf.zeros([], x.dtype)), shapes)[1:]

    x = tf.constant(np.random.default_rng(seed).standard_normal([2, *dims[1:]]))
    for got, wanted in zip(tf.function(looped())(x), looped()(x), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-7, atol=1e-9)
