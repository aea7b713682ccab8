"""What the op table cannot say about products, convolution and pooling."""

import inspect
import operator

import numpy as np
import pytest

import rillet as tf
from op_table.cases import normal

LAYERS = {
    "dense": lambda tf, x, w: tf.matmul(x, w[0, 0]),
    "conv": lambda tf, x, w: tf.nn.conv2d(x, w, 1, "SAME"),
    "strided_conv": lambda tf, x, w: tf.nn.conv2d(x, w, 2, "SAME"),
    "valid_conv": lambda tf, x, w: tf.nn.conv2d(x, w, (3, 2), "VALID"),
    "depthwise": lambda tf, x, w: tf.nn.depthwise_conv2d(x, w, [1, 2, 2, 1], "SAME"),
    "max_pool": lambda tf, x, w: tf.nn.max_pool2d(x, 2, 2, "VALID") * w[0, 0, 0, 0],
    "padded_max_pool": lambda tf, x, w: tf.nn.max_pool2d(x, 3, 2, "SAME") * w[0, 0, 0, 0],
    "average_pool": lambda tf, x, w: tf.nn.avg_pool2d(x, 2, 3, "SAME") * w[0, 0, 0, 0],
}


def with_gradients(tf, layer):
    def function(x, w):
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            y = layer(tf, x, w)
            loss = tf.reduce_sum(y * y)
        return [y, *tape.gradient(loss, [x, w])]

    return function


@pytest.mark.parametrize("layer", LAYERS)
def test_one_trace_serves_images_of_any_size(real_tf, layer, monkeypatch):
    monkeypatch.setattr("rillet._src.compiler.executable.STATIC_SHAPES", 0)
    w = normal(3, 3, 3, 5)
    signature = [tf.TensorSpec([None, None, None, 3]), tf.TensorSpec(w.shape)]
    compiled = tf.function(with_gradients(tf, LAYERS[layer]), input_signature=signature)
    for shape in [(2, 7, 9), (3, 8, 6), (1, 3, 4), (2, 12, 12), (5, 4, 19), (2, 7, 9)]:
        x = normal(*shape, 3)
        expected = with_gradients(real_tf, LAYERS[layer])(real_tf.constant(x), real_tf.constant(w))
        for result, wanted in zip(compiled(x, w), expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-3, strict=True)


@pytest.mark.parametrize("layer", ["conv", "depthwise"])
@pytest.mark.parametrize("shape", [(0, 5, 5, 3), (2, 0, 5, 3)])
def test_no_pixels_give_a_filter_gradient_of_zero(layer, shape):
    w = normal(3, 3, 3, 2)
    gradient = with_gradients(tf, LAYERS[layer])(tf.zeros(shape), tf.constant(w))[2]
    np.testing.assert_array_equal(gradient, np.zeros_like(w), strict=True)


def test_a_matrix_shared_by_a_batch_gets_its_gradient_from_one_product():
    def gradient(x, w, upstream):
        with tf.GradientTape() as tape:
            tape.watch(w)
            y = x @ w
        return tape.gradient(y, w, upstream)

    specs = map(tf.TensorSpec, [[None, None, 4], [4, 5], [None, None, 5]])
    graph = tf.function(gradient).get_concrete_function(*specs).graph
    assert graph.outputs[0].shape == [4, 5]
    ops = [node.type for node in graph.get_operations()]
    assert (ops.count("MatMul"), ops.count("BatchMatMulV2"), ops.count("Sum")) == (1, 1, 0)


def test_average_pool_gradient_rejects_an_upstream_of_another_shape():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"AvgPoolGrad.*\[2,3,3,3\], got \[2,3,2,3\]"):
        tf.raw_ops.AvgPoolGrad(
            orig_input_shape=[2, 5, 6, 3],
            grad=normal(2, 3, 2, 3),
            ksize=[1, 3, 3, 1],
            strides=[1, 2, 2, 1],
            padding="SAME",
        )


def test_pooling_across_channels_is_refused():
    with pytest.raises(tf.errors.UnimplementedError, match=r"MaxPool.*ksize"):
        tf.nn.max_pool2d(normal(1, 2, 2, 4), [1, 1, 1, 2], [1, 1, 1, 2], "VALID")


@pytest.mark.parametrize(
    "name",
    [
        *("linalg.matmul", "linalg.matvec", "linalg.matrix_transpose", "nn.conv1d", "nn.conv2d"),
        *("nn.conv2d_transpose", "nn.depthwise_conv2d", "nn.max_pool2d", "nn.avg_pool2d"),
    ],
)
def test_signature(real_tf, name):
    ours, theirs = (inspect.signature(operator.attrgetter(name)(module)) for module in (tf, real_tf))
    assert [(p.name, p.default) for p in ours.parameters.values()] == [
        (p.name, p.default) for p in theirs.parameters.values()
    ]
