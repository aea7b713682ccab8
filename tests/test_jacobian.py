"""`GradientTape.jacobian` and `batch_jacobian`, against TensorFlow and closed forms."""

import numpy as np
import pytest

import rillet as tf
from op_table.cases import normal

X, W = normal(4, 3), normal(3, 2)
OPTIONS = pytest.mark.parametrize(
    "options", [{}, {"parallel_iterations": 3}, {"experimental_use_pfor": False}], ids=str
)


def jacobians(tf, x, w, **options):
    unused = tf.ones([2])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([x, unused])
        y = tf.nn.softmax(tf.matmul(x, w) * tf.reduce_sum(tf.gather(w, [2, 0, 2]), 0))
        rows = tf.gather(w, [1, 1])
    return [
        *tape.jacobian(y, [x, w, unused], tf.UnconnectedGradients.ZERO, **options),
        tape.jacobian(rows, {"w": w}, **options)["w"],
        tape.batch_jacobian(y, x, **options),
        tape.batch_jacobian(y, tf.zeros_like(x), **options),
    ]


@pytest.fixture(scope="module")
def expected(real_tf):
    return [np.asarray(j) for j in jacobians(real_tf, real_tf.constant(X), real_tf.Variable(W))]


@OPTIONS
@pytest.mark.parametrize("shape", ["eager", [4, 3], [None, 3], pytest.param(None, marks=pytest.mark.full)])
def test_as_in_tensorflow(expected, options, shape):
    w = tf.Variable(W)
    f = lambda x: jacobians(tf, x, w, **options)
    if shape != "eager":
        f = tf.function(f, input_signature=[tf.TensorSpec(shape)])
    for result, wanted in zip(f(tf.constant(X)), expected, strict=True):
        assert result.shape == wanted.shape
        np.testing.assert_allclose(result, wanted, atol=1e-5)
    if shape in ("eager", [None, 3]):
        empty = [(0, 2, 0, 3), (0, 2, 3, 2), (0, 2, 2), (2, 2, 3, 2), (0, 2, 3), (0, 2, 3)]
        assert [result.shape for result in f(tf.constant(X[:0]))] == empty


def test_traced_shapes_and_native_code():
    w = tf.Variable(W)
    f = tf.function(lambda x: jacobians(tf, x, w))
    shapes = [j.shape.as_list() for j in f.get_concrete_function(tf.TensorSpec([None, 3])).structured_outputs]
    assert shapes[:2] == [[None, 2, None, 3], [None, 2, 3, 2]]
    assert not tf.explain(f, tf.constant(X)).host_steps


def jacobian_of(f, **options):
    def jacobian(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = f(x)
        return tape.jacobian(y, x, **options)

    return jacobian


def cube_by_loop(x):
    return tf.reduce_sum(tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * x), (0, x))[1])


@OPTIONS
@pytest.mark.parametrize("mode", [lambda f: f, pytest.param(tf.function, marks=pytest.mark.full)])
@pytest.mark.parametrize("cube", [lambda x: tf.reduce_sum(x**3), tf.function(cube_by_loop)])
def test_higher_orders(options, mode, cube):
    x = tf.constant([1.0, 2.0, 3.0, 4.0])
    hessian = jacobian_of(jacobian_of(cube, **options), **options)
    np.testing.assert_allclose(mode(hessian)(x), np.diag(6 * x), rtol=1e-5)
    third = mode(jacobian_of(hessian))(x)
    np.testing.assert_allclose(third, 6 * np.eye(4)[:, :, None] * np.eye(4), atol=1e-5)


def test_under_an_accumulator_and_a_map():
    x = tf.constant(X)
    with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
        stacked = tf.vectorized_map(jacobian_of(tf.sin), x, fallback_to_while_loop=False)
    np.testing.assert_allclose(stacked, np.cos(X)[:, None] * np.eye(3), atol=1e-6)
    np.testing.assert_allclose(accumulator.jvp(stacked), -np.sin(X)[:, None] * np.eye(3), atol=1e-6)


@pytest.mark.parametrize("x", [[4, 0, 6, 2], [2, 0, 3, 0], [0, 0, 0, 5], [0, 3, 0, 0]])
def test_hessian_of_cumprod_with_zeros(x):
    def by_products(x):
        return sum([x[0], x[0] * x[1], x[0] * x[1] * x[2], x[0] * x[1] * x[2] * x[3]])

    x = tf.constant(x, tf.float32)
    hessian = jacobian_of(jacobian_of(lambda x: tf.reduce_sum(tf.math.cumprod(x))))(x)
    np.testing.assert_allclose(hessian, jacobian_of(jacobian_of(by_products))(x), atol=1e-5)


def test_unconnected_and_integer_targets_give_none():
    x = tf.constant(X)
    assert jacobian_of(lambda x: tf.ones(2))(x) is None
    assert jacobian_of(tf.argmax, experimental_use_pfor=False)(x) is None


def test_a_variable_as_the_target():
    w = tf.Variable([1.0, 2.0])
    with tf.GradientTape() as tape:
        tape.watch(w)
    np.testing.assert_array_equal(tape.jacobian(w, w), np.eye(2))


def test_refusals():
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = x * x
    with pytest.raises(RuntimeError, match="persistent=True"):
        tape.jacobian(y, x, experimental_use_pfor=False)
    with pytest.raises(ValueError, match="parallel_iterations"):
        tape.jacobian(y, x, parallel_iterations=0)
    with pytest.raises(TypeError, match="target"):
        tape.jacobian([y], x)
    for target in y[0], y[:2]:
        with pytest.raises(ValueError, match="equal first dimensions"):
            tape.batch_jacobian(target, x)
    tape.jacobian(y, x)
    with pytest.raises(RuntimeError, match="has been used"):
        tape.jacobian(y, x)


def test_batches_that_differ_at_run_time():
    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def f(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x[1:]
        return tape.batch_jacobian(y, x)

    with pytest.raises(tf.errors.InvalidArgumentError):
        f(X)
