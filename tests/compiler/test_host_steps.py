"""Ops that run in Python between native stretches, and what `explain` says about them."""

import numpy as np
import pytest

import rillet as tf


def where(tf, v, x):
    v.assign_add(tf.reduce_sum(x))
    picked = tf.gather(x * v, tf.where(x > 0)[:, 0])
    return v.assign(tf.tanh(v + tf.reduce_sum(picked))) + picked


def masked_gradient(tf, v, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(tf.boolean_mask(x * v, x > 0)))
    return loss, v.assign_sub(0.01 * tape.gradient(loss, v)) + 0


def strings(tf, v, x):
    old = v.read_value()
    words = tf.gather(tf.constant(["no", "yes"]), tf.cast(x > v.assign_add(0.1), tf.int32))
    return words + "!", tf.cast(tf.equal(words, "yes"), tf.float32) * old, tf.shape(words)


def complex_numbers(tf, v, x):
    z = tf.cast(x * v, tf.complex64) * (1 + 2j)
    v.assign_add(tf.reduce_sum(tf.abs(z * z)) * 0.01)
    return z, x * v


def size_from_data(tf, v, x):
    count = tf.reduce_sum(tf.cast(x > 0, tf.int32))
    v.assign_add(1.0)
    return tf.fill([count, 2], v), x[:count] * v


def host_op_first_and_last(tf, v, x):
    return tf.where(tf.cast(tf.where(x), tf.float32) > v.assign_add(1.0))


BODIES = [where, masked_gradient, strings, complex_numbers, size_from_data, host_op_first_and_last]
INPUTS = [np.random.default_rng(n).normal(size=n).astype(np.float32) for n in (5, 5, 9, 1, 37, 0, 2, 70)]
INPUTS += [-np.ones(5, np.float32), np.ones(5, np.float32)]


@pytest.mark.parametrize("captured", [True, False])
@pytest.mark.parametrize("body", BODIES)
def test_agrees_with_tensorflow(real_tf, body, captured):
    v, theirs = tf.Variable(0.5), real_tf.Variable(0.5)
    if captured:
        function = tf.function(lambda x: body(tf, v, x), input_signature=[tf.TensorSpec([None])])
    else:
        function = tf.function(lambda v, x: body(tf, v, x))
    for x in INPUTS:
        arguments = (x,) if captured else (v, x)
        before = v.numpy()
        assert tf.explain(function, *arguments).host_steps or not x.size
        assert v.numpy() == before
        actual, expected = function(*arguments), body(real_tf, theirs, real_tf.constant(x))
        for a, b in zip(tf.nest.flatten([actual, v]), real_tf.nest.flatten([expected, theirs]), strict=True):
            if a.dtype == tf.string:
                np.testing.assert_array_equal(a.numpy(), b.numpy(), strict=True)
            else:
                np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-4, atol=1e-5, strict=True)


def test_explain_names_the_host_step_between_its_kernels():
    v = tf.Variable(0.5)
    plan = tf.explain(tf.function(lambda x: where(tf, v, x)), INPUTS[0])
    (step,) = plan.host_steps
    assert step.op == "Where"
    assert 0 < plan.steps.index(step) < len(plan.steps) - 1
    assert f"Where: {step.reason}" in str(plan)


@pytest.mark.parametrize("initial", [["a"], [1j], [1.0]])
def test_variables_that_only_the_host_can_update(initial):
    v = tf.Variable(initial, shape=[None])
    grow = tf.function(lambda: tf.size(v.assign(tf.concat([v, v + v], 0))) * 2)
    assert tf.explain(grow).host_steps
    assert [int(grow()) for _ in range(4)] == [4, 8, 16, 32]


def test_failure_after_a_host_step_keeps_the_function_working():
    v = tf.Variable(0)

    @tf.function
    def function(x):
        return v.assign_add(tf.reduce_sum(tf.gather([10, 20], tf.where(x)))) + 0

    assert int(function(tf.constant([True, True, False]))) == 30
    with pytest.raises(tf.errors.InvalidArgumentError, match="Gather"):
        function(tf.constant([True, False, True]))
    assert int(function(tf.constant([False, True, False]))) == 50


def test_explain_refuses_a_plain_function():
    with pytest.raises(TypeError, match=r"needs a tf\.function"):
        tf.explain(lambda: None)
