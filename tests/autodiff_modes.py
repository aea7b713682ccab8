"""Derivatives of elementwise functions in each mode, and the ways to run them."""

import itertools

import numpy as np
import pytest

import rillet as tf


def reverse(f):
    def derivative(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.gradient(y, x)

    return derivative


def forward(f):
    def derivative(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            y = f(x)
        return accumulator.jvp(y)

    return derivative


def eager(f):
    return f


def compiled(f):
    return tf.function(f, autograph=False)


def nested(*transforms):
    """The transforms applied in turn, the last one first."""

    def apply(f):
        for transform in reversed(transforms):
            f = transform(f)
        return f

    return apply


def derivatives(order):
    """Parametrizes `derive` by each mix of modes: eager, around a tf.function, and inside one."""
    mixes = [
        stack
        for modes in itertools.product([reverse, forward], repeat=order)
        for stack in (modes, (*modes, compiled), (compiled, *modes), (compiled, *modes, compiled))
    ]
    names = ["-".join(transform.__name__ for transform in stack) for stack in mixes]
    return pytest.mark.parametrize("derive", [nested(*stack) for stack in mixes], ids=names)


both_ways = pytest.mark.parametrize("run", [eager, compiled])


def close(actual, expected, rtol=1e-5):
    assert actual is not None
    actual = tf.convert_to_tensor(actual).numpy()
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=1e-7, equal_nan=False)
