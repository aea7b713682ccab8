"""What the op table cannot show: accuracy beyond TensorFlow's, second derivatives and messages."""

import numpy as np
import pytest

import rillet as tf


@pytest.fixture(params=["eager", "compiled"])
def mode(request):
    return tf.function if request.param == "compiled" else lambda function: function


def hessian(function, x):
    x = tf.constant(x, tf.float64)
    with tf.GradientTape(persistent=True) as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = function(x)
        slopes = tf.unstack(inner.gradient(y, x))
    return np.array([outer.gradient(slope, x).numpy() for slope in slopes])


@pytest.mark.parametrize("rows", [40_000, 4_000_000])
def test_the_mean_of_many_equal_rows_is_that_row(mode, rows):
    row = np.array([0.1, 255.3, -7.7], np.float32)
    mean = mode(lambda x: tf.reduce_mean(x, 0))(tf.constant(np.tile(row, (rows, 1))))
    np.testing.assert_allclose(mean, row, rtol=1e-4)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_half_precision_is_summed_in_float32(mode, dtype):
    x = tf.ones([4096, 2], dtype)
    assert mode(lambda x: tf.reduce_sum(x, 0))(x).numpy().tolist() == [4096, 4096]


def test_a_half_precision_mean_may_count_past_the_largest_half(mode):
    def mean_and_gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            mean = tf.reduce_mean(x)
        return mean, tape.gradient(mean, x, output_gradients=tf.constant(1024, tf.float16))

    mean, gradient = mode(mean_and_gradient)(tf.ones([1 << 16], tf.float16))
    assert mean.numpy() == 1
    assert (gradient.numpy() == 1 / 64).all()


@pytest.mark.parametrize("x", [[2, 3, 5, 7], [2, 0, 5, 7], [0, 3, 0, 7], [0, 0, 0, 7]])
def test_the_hessian_of_a_product_holds_with_zeros(x):
    expected = [[0 if i == j else np.prod(np.delete(x, [i, j])) for j in range(4)] for i in range(4)]
    np.testing.assert_allclose(hessian(tf.reduce_prod, x), expected, atol=1e-12)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: tf.nn.softmax_cross_entropy_with_logits([0.25, 0.75, 0], x),
        lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(1, x),
    ],
)
def test_the_hessian_of_cross_entropy(loss):
    x = np.array([0.5, -1, 2])
    p = np.exp(x) / np.exp(x).sum()
    np.testing.assert_allclose(hessian(loss, x), np.diag(p) - np.outer(p, p), atol=1e-12)


def test_a_masked_class_that_is_not_wanted_costs_nothing(mode):
    loss = mode(tf.nn.softmax_cross_entropy_with_logits)
    labels, logits = tf.constant([[1.0, 0, 0], [0, 1, 0]]), tf.constant([[0, -np.inf, 0]] * 2)
    np.testing.assert_allclose(loss(labels, logits), [np.log(2), np.inf], rtol=1e-6)


@pytest.mark.parametrize("function", [tf.nn.softmax, tf.nn.log_softmax])
def test_a_softmax_over_nan_or_infinity_is_nan(mode, function):
    assert np.isnan(mode(function)(tf.constant([[np.nan, 1], [1, np.nan], [np.inf, 1]]))).all()


def test_a_bad_label_is_named(mode):
    loss = mode(tf.nn.sparse_softmax_cross_entropy_with_logits)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"SparseSoftmax.*\[0, 3\), got 7 in row 1"):
        loss(tf.constant([0, 7]), tf.zeros([2, 3]))


@pytest.mark.parametrize("summarize", [-1, 1, 3, 5])
def test_an_assertion_shows_its_data_as_tensorflow_does(real_tf, mode, summarize):
    data = ["text", np.float32([1.5, 2, 3, 4]), np.arange(12).reshape(2, 3, 2), np.eye(3) > 0, np.zeros(0)]
    with pytest.raises(real_tf.errors.InvalidArgumentError) as theirs:
        real_tf.raw_ops.Assert(condition=False, data=data, summarize=summarize)
    with pytest.raises(tf.errors.InvalidArgumentError) as ours:
        mode(lambda condition: tf.Assert(condition, data, summarize))(tf.constant(False))
    assert f"{ours.value.message.splitlines()[0].removeprefix('Assert: ')} [Op:" in theirs.value.message


def test_known_shapes_keep_shape_ops_out_of_gradients():
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.reduce_mean(tf.reduce_max(tf.reduce_sum(tf.reduce_prod(x, 1), -1), 0))
        return tape.gradient(y, x)

    graph = tf.function(gradient).get_concrete_function(tf.TensorSpec([2, 3, 4, 5])).graph
    assert not {node.op.name for node in graph.nodes} & {"Shape", "Size", "Rank", "Range"}
