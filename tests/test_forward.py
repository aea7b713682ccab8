"""`tf.autodiff.ForwardAccumulator`."""

import gc
import weakref

import numpy as np
import pytest

import rillet as tf
from autodiff_modes import both_ways, close, compiled, derivatives, forward, reverse
from rillet._src.transforms.forward import push_forward

Accumulator = tf.autodiff.ForwardAccumulator


def test_primals_and_unconnected_tensors():
    x, other, unused = tf.constant([1.0, 2.0]), tf.constant(3.0), tf.Variable(np.ones((2, 3)))
    with Accumulator({"x": x}, {"x": [3.0, 4.0]}) as accumulator:
        y = other * 2
        whole = tf.cast(x, tf.int32)
    close(accumulator.jvp(x), [3, 4])
    assert accumulator.jvp([y, whole, unused]) == [None, None, None]
    assert accumulator.jvp(x * 2) is None
    close(accumulator.jvp(unused, tf.UnconnectedGradients.ZERO), np.zeros((2, 3)))


def test_bad_use_is_refused():
    x = tf.constant([1.0, 2.0])
    for primals, tangents, message in [
        ([x, x], [x, x], "twice"),
        (x, tf.ones([3]), "shape"),
        (x, tf.constant(1.0), "shape"),
        (x, tf.ones([2], tf.float64), "dtype"),
        ([x], [x, x], "nested"),
    ]:
        with pytest.raises(ValueError, match=message):
            Accumulator(primals, tangents)
    with pytest.raises(TypeError, match="primals"):
        Accumulator(1.0, 1.0)
    with Accumulator(x, x) as accumulator, pytest.raises(ValueError, match="already"):
        accumulator.__enter__()
    with pytest.raises(ValueError, match="pop"):
        accumulator.pop_state()


@both_ways
def test_outer_accumulators_see_inner_work_but_not_the_reverse(run):
    x, cube = tf.constant(2.0), run(lambda x: x**3)
    with Accumulator(x, 1.0) as outer, Accumulator(x, 1.0) as inner:
        y = cube(x)
    close(outer.jvp(inner.jvp(y)), 12)
    assert inner.jvp(outer.jvp(y)) is None


def test_they_may_exit_in_any_order():
    x = tf.constant(2.0)
    first, second = Accumulator(x, 1.0).__enter__(), Accumulator(x, 10.0).__enter__()
    first.__exit__()
    y = x * x
    second.__exit__()
    assert first.jvp(y) is None
    close(second.jvp(y), 40)


@derivatives(3)
def test_third_derivative_in_every_mix(derive):
    weight = tf.Variable(2.0)
    close(
        derive(lambda x: weight * tf.sin(x) * x)(tf.constant(0.5)), -2 * (3 * np.sin(0.5) + 0.5 * np.cos(0.5))
    )


@both_ways
@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["plain", "call"])
def test_hessian_vector_product_matches_two_tapes(run, wrap):
    rng = np.random.default_rng(0)
    w, x, v = (
        tf.Variable(rng.normal(size=(3, 4))),
        rng.normal(size=(5, 3)),
        tf.constant(rng.normal(size=(3, 4))),
    )
    loss = wrap(lambda: tf.reduce_sum(tf.nn.softmax(tf.tanh(x @ w)) ** 2))

    def gradient():
        with tf.GradientTape() as tape:
            value = loss()
        return tape.gradient(value, w)

    def product():
        with Accumulator(w, v) as accumulator:
            slope = gradient()
        return accumulator.jvp(slope)

    with tf.GradientTape() as tape:
        slope = gradient()
    close(run(product)(), tape.gradient(slope, w, v).numpy(), rtol=1e-10)


def test_a_tape_outside_differentiates_by_the_tangent():
    x, tangent = tf.constant(3.0), tf.constant(1.0)
    with tf.GradientTape() as tape:
        tape.watch(tangent)
        with Accumulator(x, tangent) as accumulator:
            y = compiled(tf.square)(x)
    close(tape.gradient(accumulator.jvp(y), tangent), 6)


def test_a_call_runs_once_and_compiled():
    calls, v = tf.Variable(0), tf.Variable([1.0, 2.0])

    @compiled
    def inner(x, scale):
        calls.assign_add(1)
        return x * scale, tf.shape(x), tf.ones([2])

    outer = compiled(lambda x: inner(x * x, v))
    for _ in range(2):
        x = tf.constant([3.0, 4.0])
        with Accumulator([x, v], [tf.ones([2]), [1.0, 0.0]]) as accumulator:
            y, *others = outer(x)
        close(accumulator.jvp(y), [15, 16])
        assert accumulator.jvp(others) == [None, None]
    assert int(calls) == 2
    assert (
        sum(key[0] == "jvp" for key in outer.get_concrete_function(x).graph.derived if type(key) is tuple)
        == 1
    )


def test_unknown_shapes_broadcast_their_tangents():
    add = tf.function(lambda x, y: x + y, input_signature=[tf.TensorSpec(None)] * 2)
    close(forward(lambda x: add(x, tf.zeros([2, 3])))(tf.ones([1, 3])), np.ones((2, 3)))


def test_sparse_gradients_have_sparse_tangents():
    v = tf.Variable([1.0, 2.0, 3.0])
    with Accumulator(v, [1.0, 10.0, 100.0]) as accumulator:
        with tf.GradientTape() as tape:
            y = tf.gather(v, [2, 2, 0]) ** 2
        gradient = tape.gradient(y, v)
    close(accumulator.jvp(gradient), [2, 0, 400])


def test_a_tangent_dies_with_its_tensor():
    x = tf.constant(2.0)
    gc.disable()
    try:
        with Accumulator(x, 1.0) as accumulator:
            y = tf.sin(x)
            tangent = weakref.ref(accumulator.jvp(y))
            assert tangent() is not None
            del y
            assert tangent() is None
    finally:
        gc.enable()


@both_ways
def test_a_missing_derivative_matters_only_where_it_is_asked_for(run):
    x, f = tf.constant(5.0), run(lambda x: (x * x, tf.truncatemod(x, 2.0) + 1))
    with Accumulator(x, 1.0) as accumulator:
        good, bad = f(x)
        stopped = compiled(lambda a, b: a + tf.stop_gradient(b))(good, bad)
    close(accumulator.jvp(stopped), 10)
    with pytest.raises(LookupError, match="TruncateMod"):
        accumulator.jvp(bad)


def test_ops_in_a_forward_rule_are_seen_only_between_push_and_pop():
    x, made = tf.constant(3.0), {}
    accumulator = Accumulator(x, 1.0)

    @tf.custom_gradient
    def f(x):
        def grad(upstream):
            made["before"] = x * x
            with pytest.raises(ZeroDivisionError), accumulator.pushed_state():
                made["during"] = x * x
                raise ZeroDivisionError
            made["after"] = x * x
            with pytest.raises(ValueError, match="pop"):
                accumulator.pop_state()
            return upstream

        return x, grad

    with accumulator:
        y = f(x) * 2
    tangents = accumulator.jvp(made)
    close(tangents.pop("during"), 6)
    assert tangents == {"before": None, "after": None}
    close(accumulator.jvp(y), 2)


def test_an_error_in_a_rule_leaves_the_accumulator_working():
    x = tf.constant(3.0)
    broken = tf.custom_gradient(lambda x: (x, lambda upstream: {}["absent"]))
    with Accumulator(x, 1.0) as accumulator:
        with pytest.raises(KeyError):
            broken(x)
        y = x * x
    close(accumulator.jvp(y), 6)


def test_push_forward_tells_apart_a_tensor_passed_twice():
    x = tf.constant(3.0)
    outputs, tangents = push_forward(lambda xs: [xs[0] * xs[1] * x, xs[1]], [x, x], [tf.constant(1.0), None])
    close(outputs[0], 27)
    close(tangents[0], 9)
    assert tangents[1] is None


COMPLEX = {
    "product": lambda z: z * z * (1 + 2j) / (z + 3),
    "holomorphic": lambda z: tf.tanh(z) + tf.sqrt(z) * tf.exp(z) + tf.sigmoid(z) + tf.math.rsqrt(z) + z**z,
    "conjugate": lambda z: tf.raw_ops.Conj(input=z) * z,
    "modulus": lambda z: tf.abs(z),
    "distance": lambda z: tf.math.squared_difference(z, z * z) * (1 + 2j),
    "real": lambda z: tf.cast(tf.cast(z, tf.float64) ** 2, tf.complex128) * z,
    "matrices": lambda z: tf.matmul(z, z, adjoint_a=True) @ tf.matmul(z, z, transpose_b=True),
    "reduced": lambda z: tf.reduce_prod(z, 0) * tf.reduce_mean(z),
    "gradient": lambda z: reverse(lambda z: tf.sqrt(z) * tf.tanh(z) * tf.math.reciprocal(z + 1))(z),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_derivatives_match_differences(name):
    f, rng = COMPLEX[name], np.random.default_rng(1)
    z, direction = (rng.uniform(0.3, 1, (2, 2)) + 1j * rng.uniform(-1, 1, (2, 2)) for _ in range(2))
    x = tf.constant(z)
    with Accumulator(x, direction) as accumulator:
        y = f(x)
    after, before = (f(tf.constant(z + step * direction)).numpy() for step in (1e-6, -1e-6))
    close(accumulator.jvp(y), (after - before) / 2e-6, rtol=1e-6)
    (analytic,), (numeric,) = tf.test.compute_gradient(f, [z], delta=1e-6)
    np.testing.assert_allclose(analytic, numeric, rtol=1e-6, atol=1e-7)
