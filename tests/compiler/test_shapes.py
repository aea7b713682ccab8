"""One trace with unknown dimensions serves every shape, with eager's results and little new code."""

import itertools
import re

import numpy as np
import pytest

import rillet as tf
from rillet._src.compiler import jit


def values(*shape, seed=0):
    return tf.constant(np.random.default_rng(seed).normal(size=shape).astype(np.float32))


def assert_close(actual, expected, note=""):
    for a, b in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-3, atol=1e-3, strict=True, err_msg=str(note))


def traced(body, *ranks, dtype=tf.float32):
    return tf.function(body, input_signature=[tf.TensorSpec([None] * rank, dtype) for rank in ranks])


def with_gradients(body):
    def both(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = body(*inputs)
            loss = tf.reduce_sum(tf.sin(y))
        return y, [tf.convert_to_tensor(gradient) for gradient in tape.gradient(loss, inputs)]

    return both


@pytest.fixture
def loads(monkeypatch):
    """Grows by one for each program that is generated."""
    calls, load = [], jit.load
    monkeypatch.setattr(jit, "load", lambda *arguments: calls.append(1) or load(*arguments))
    return calls


def attention(tf, x, masked):
    weights = np.random.default_rng(0).normal(size=(3, 16, 16)).astype(np.float32) / 4
    length = tf.shape(x)[1]
    q, k, v = (tf.transpose(tf.reshape(x @ w, [2, length, 2, 8]), [0, 2, 1, 3]) for w in weights)
    scores = tf.matmul(q, k, transpose_b=True) / 8**0.5
    if masked:
        scores = tf.where(tf.range(length)[:, None] >= tf.range(length), scores, -1e9)
    return tf.reshape(tf.transpose(tf.nn.softmax(scores) @ v, [0, 2, 1, 3]), tf.shape(x))


ORDERS = {
    "increasing": range(1, 201),
    "decreasing": range(200, 0, -1),
    "shuffled": np.random.default_rng(0).permutation(200) + 1,
}


@pytest.mark.parametrize(
    "order", [pytest.param(o, marks=[pytest.mark.full] * (o != "shuffled")) for o in ORDERS]
)
@pytest.mark.parametrize(("masked", "gradient"), [(False, False), (True, False), (True, True)])
def test_attention_on_200_lengths(real_tf, loads, order, masked, gradient):
    def body(tf, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = attention(tf, x, masked)
        return tape.gradient(y, x, x) if gradient else y

    ours, theirs = (
        t.function(lambda x, t=t: body(t, x), input_signature=[t.TensorSpec([2, None, 16])])
        for t in (tf, real_tf)
    )
    compiled_at = []
    for length in ORDERS[order]:
        x, before = values(2, length, 16), len(loads)
        assert_close(ours(x), theirs(x.numpy()), length)
        compiled_at += [int(length)] * (len(loads) > before)
    assert compiled_at == list(ORDERS[order][:3])


TWO_MATRICES = {
    "product": lambda x, y: tf.matmul(x, y, transpose_b=True),
    "joined": lambda x, y: tf.nn.softmax(tf.concat([x, y], 0), 0),
    "outer": lambda x, y: tf.reduce_sum(tf.square(x[:, None] - y), -1),
    "flat": lambda x, y: tf.concat([tf.reshape(tf.transpose(x), [-1]), tf.reshape(y[::2, 1:], [-1])], 0),
    "tiled": lambda x, y: tf.tile(x, [tf.shape(y)[0], 2])[1:-1] + tf.reduce_sum(y),
    "cropped": lambda x, y: tf.pad(x[: tf.shape(y)[0]], [[tf.shape(y)[0], 1], [0, 2]]) + tf.reduce_sum(y),
}
EXTENTS = [
    (2, 2, 2),
    (3, 3, 3),
    (4, 4, 4),
    (5, 5, 7),
    (5, 7, 5),
    (7, 5, 5),
    (37, 18, 65),
    (1, 9, 3),
    (9, 1, 1),
]
EXTENTS += [(1, 1, 1), (0, 3, 4), (3, 0, 4), (3, 4, 0), (6, 6, 6), (130, 70, 33)]


@pytest.mark.parametrize("gradient", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", TWO_MATRICES)
def test_extents_that_are_sometimes_equal_one_or_zero(name, gradient):
    body = with_gradients(TWO_MATRICES[name]) if gradient else TWO_MATRICES[name]
    function = traced(body, 2, 2)
    for m, n, k in EXTENTS:
        x, y = values(m, k), values(n, k, seed=1)
        assert_close(function(x, y), body(x, y), (m, n, k))


BY_LENGTH = {
    "halves": lambda x, n: x[: n // 2] + x[n - n // 2 :],
    "window": lambda x, n: x[-5:][::-3],
    "padded_to_blocks": lambda x, n: tf.reshape(tf.pad(x, [[0, -n % 8], [0, 0]]), [-1, 8, 6]),
    "padded_to_at_least": lambda x, n: tf.pad(x, [[0, tf.maximum(20 - n, 0)], [0, 0]]),
    "tiled": lambda x, n: tf.tile(x, [n % 3, 1]),
    "counted_down": lambda x, n: tf.cast(tf.range(n + 3, 3, -2), tf.float32)[:, None] * x[0],
    "wrapped_int32": lambda x, n: x * tf.cast(n * 100_000_000 // 7 % 5, tf.float32),
    "wrapped_int8": lambda x, n: x * tf.cast(tf.cast(n * 9, tf.int8), tf.float32),
}


@pytest.mark.parametrize("name", BY_LENGTH)
def test_arithmetic_on_an_unknown_length(name):
    body = with_gradients(lambda x: BY_LENGTH[name](x, tf.shape(x)[0]))
    function = traced(body, 2)
    for length in np.random.default_rng(0).permutation(40) + 1:
        assert_close(function(x := values(length, 6)), body(x), length)


def test_unknown_extents_broadcast_when_they_are_one():
    body = with_gradients(lambda x, y: x * y)
    function = traced(body, 2, 2)
    for m, n in (3, 4), (5, 6), (7, 2):
        for left, right in itertools.product([(m, n), (1, n), (m, 1)], [(m, n), (1, 1), (m, 1)]):
            x, y = values(*left), values(*right, seed=1)
            assert_close(function(x, y), body(x, y), (left, right))


@pytest.mark.parametrize("gradient", [False, pytest.param(True, marks=pytest.mark.full)])
def test_convnet_with_unknown_batch_and_image_size(real_tf, loads, gradient):
    first, second, third = (values(*s).numpy() / 4 for s in [(3, 3, 3, 8), (3, 3, 8, 1), (2, 2, 8, 20)])

    def body(tf, x):
        with tf.GradientTape() as tape:
            tape.watch(watched := [x, tf.constant(first)])
            y = tf.nn.max_pool2d(tf.tanh(tf.nn.conv2d(*watched, 2, "SAME")), 2, 2, "SAME")
            y = tf.nn.depthwise_conv2d(y, second, [1, 1, 1, 1], "SAME")
            y = tf.reduce_mean(tf.nn.avg_pool2d(tf.nn.conv2d(y, third, 1, "VALID"), 2, 1, "SAME"), [1, 2])
        return tape.gradient(y, watched) if gradient else y

    function = tf.function(lambda x: body(tf, x), input_signature=[tf.TensorSpec([None, None, None, 3])])
    sizes = [(2, 16, 16), (3, 17, 17), (4, 20, 20), (1, 9, 30), (5, 5, 5), (1, 8, 7), (2, 33, 6)]
    for size in sizes + [(n % 3 + 1, n, 50 - n) for n in range(10, 40)]:
        x = values(*size, 3)
        assert_close(function(x), body(real_tf, real_tf.constant(x.numpy())), size)
    assert len(loads) <= 10


ARGUMENTS = {
    "axis": (lambda x, a: tf.reduce_sum(x, a), [0, 1, -1, 2, 0]),
    "axes": (lambda x, a: tf.reduce_max(x, a), [[0, 1], [1, 2], [2], [-1, 0], [0, 2], [1, 0]]),
    "argmax": (lambda x, a: tf.argmax(x, a), [0, 1, 2, -1]),
    "concat": (lambda x, a: tf.concat([x, -x], a), [0, 1, 2, -2]),
    "gather": (lambda x, a: tf.gather(x, [1, 0], axis=a), [0, 1, 2, -1]),
    "permutation": (lambda x, a: tf.transpose(x, a), [[*p] for p in itertools.permutations(range(3))]),
    "shape": (lambda x, a: tf.reshape(x, a) + 1, [[6, 4], [4, 6], [2, 12], [-1, 3], [24, 1], [8, -1], [24]]),
    "index": (lambda x, a: x[:, :, a] + 1, [0, 1, 2, 3, -1, -4]),
    "stop": (lambda x, a: x[..., :a] + 1, [1, 2, 3, 4, 9, 0, -1, -9]),
    "step": (lambda x, a: x[..., ::a] + 1, [1, 2, 3, 5, -1, -2]),
    "size": (
        lambda x, a: tf.slice(x, [0, 1, 1], a),
        [[1, 1, 1], [2, 2, 2], [1, 2, 3], [-1, 1, -1], [0, 1, 2]],
    ),
    "range": (lambda x, a: tf.range(2, a * 2), [2, 3, 4, 1, 50]),
    "fill": (lambda x, a: tf.fill(a, x[0, 0, 0]), [[2, 2], [3, 3], [4, 4], [4, 5], [0, 1], [1, 1]]),
    "depth": (lambda x, a: tf.one_hot([0, 3], a), [2, 3, 4, 1, 0, 40]),
    "paddings": (lambda x, a: tf.pad(x[0, 0], a), [[[1, 1]], [[2, 2]], [[3, 3]], [[0, 5]], [[20, 0]]]),
    "sizes": (lambda x, a: tf.split(x, a, 2), [[1, 3], [2, 2], [3, 1], [-1, 1], [0, 4]]),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_shapes_and_axes_as_tensors(name):
    (body, arguments), x = ARGUMENTS[name], values(2, 3, 4)
    function = tf.function(body)
    for argument in map(tf.constant, arguments * 2):
        assert_close(function(x, argument), body(x, argument), argument)


def test_same_bits_on_the_first_and_the_thousandth_call():
    w = tf.Variable(values(64, 50))
    function = traced(with_gradients(lambda x: tf.reduce_sum(tf.nn.softmax(x @ w) ** 2, 0)), 2)
    inputs = [values(rows, 64) for rows in (300, 7, 129, 1, 64)]
    bits = lambda x: [y.numpy().tobytes() for y in tf.nest.flatten(function(x))]
    first = [bits(x) for x in inputs]
    for rows in range(1, 200):
        function(values(rows, 64))
        assert [bits(x) for x in inputs] == first


# The body, the op that refuses, and the shapes that it refuses.
BAD_SHAPES = {
    "add": (lambda tf, x, y: x + y, "AddV2", [(3, 7), (3, 5)]),
    "matmul": (lambda tf, x, y: tf.matmul(x, y), "MatMul", [(3, 7), (5, 3)]),
    "concat": (lambda tf, x, y: tf.concat([x, y], 0), "ConcatV2", [(3, 7), (3, 5)]),
    "stack": (lambda tf, x, y: tf.stack([x, y]), "Pack", [(3, 7), (3, 5)]),
    "add_n": (lambda tf, x, y: tf.add_n([x, y]), "AddN", [(3, 7), (3, 5)]),
    "reshape": (lambda tf, x, y: tf.reshape(x, tf.shape(y)), "Reshape", [(1, 7), (1, 5)]),
    "broadcast": (lambda tf, x, y: tf.broadcast_to(x, tf.shape(y)), "BroadcastTo", [(3, 7), (3, 5)]),
    "bias": (lambda tf, x, y: tf.nn.bias_add(x, y[0]), "BiasAdd", [(3, 7), (3, 5)]),
    "slice": (lambda tf, x, y: tf.slice(y, [0, 0], [3, 7]), "Slice", [(3, 7), (3, 5)]),
    "index": (lambda tf, x, y: y[:, 7], "StridedSlice", [(3, 7), (3, 5)]),
    "split": (lambda tf, x, y: tf.split(x, 5, 1), "Split", [(3, 7), (3, 5)]),
    "unstack": (lambda tf, x, y: tf.unstack(x[:, :10], 10, 1), "Unpack", [(3, 7), (3, 5)]),
    "where": (lambda tf, x, y: tf.where(x > 0, x, y), "SelectV2", [(3, 7), (3, 5)]),
    "ensure": (lambda tf, x, y: tf.ensure_shape(x[:, :10], [None, 10]), "EnsureShape", [(3, 7), (3, 5)]),
    "convolution": (
        lambda tf, x, y: tf.nn.conv2d(x[None, None], y[None, None], 1, "SAME"),
        "Conv2D",
        [(3, 7), (5, 3)],
    ),
}


@pytest.mark.parametrize("mode", ["eager", "traced", "unknown"])
@pytest.mark.parametrize("name", BAD_SHAPES)
def test_bad_shapes_get_tensorflows_error(real_tf, name, mode):
    body, op, shapes = BAD_SHAPES[name]

    def refusal(tf):
        function = lambda x, y: body(tf, x, y)
        if mode != "eager":
            signature = [tf.TensorSpec([None, None])] * 2 if mode == "unknown" else None
            function = tf.function(function, input_signature=signature, autograph=False)
        for n in (10, 20, 30) * (mode == "unknown"):
            function(tf.ones([n, n]), tf.ones([n, n]))
        with pytest.raises((ValueError, tf.errors.OpError)) as caught:
            function(*map(tf.ones, shapes))
        return caught.value

    error = refusal(tf)
    # TensorFlow checks a slice's bounds only when it runs. We refuse as soon as the trace shows the fault.
    expected = ValueError if (name, mode) == ("slice", "traced") else type(refusal(real_tf))
    assert type(error).__name__ == expected.__name__
    assert re.search(rf"{op}.*(needs|must).*got", str(error), re.DOTALL), error
    assert "7" in str(error), error
