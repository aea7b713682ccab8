"""`vectorized_map`: its arguments, state, control flow, and nesting with every other transform."""

import numpy as np
import pytest

import rillet as tf
from op_table.cases import integers, normal

X = normal(5, 3, dtype=np.float64)


def strictly(fn, elems):
    return tf.vectorized_map(fn, elems, fallback_to_while_loop=False)


def quietly(fn, elems):
    return tf.vectorized_map(fn, elems, warn=False)


def in_turn(fn, elems):
    count = len(tf.nest.flatten(elems)[0])
    results = [fn(tf.nest.map_structure(lambda x, at=at: x[at], elems)) for at in range(count)]
    return tf.nest.map_structure(lambda *rows: tf.stack([*map(tf.convert_to_tensor, rows)]), *results)


def assert_close(results, expected):
    for result, wanted in zip(tf.nest.flatten(results), tf.nest.flatten(expected), strict=True):
        result, wanted = (np.asarray(tf.convert_to_tensor(x)) for x in (result, wanted))
        assert result.shape == wanted.shape
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-6)


def grad(f):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.gradient(y, x)

    return gradient


def jvp(f):
    def tangent(x):
        with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
            y = f(x)
        return accumulator.jvp(y)

    return tangent


def eagerly(f):
    return f


def compiled(f):
    return tf.function(f)


def with_unknown_batch(f):
    return tf.function(lambda x: f(x), input_signature=[tf.TensorSpec([None, 3], tf.float64)])


MODES = pytest.mark.parametrize("mode", [eagerly, compiled, with_unknown_batch])


def test_nests_none_and_shared_results_as_in_tensorflow(real_tf):
    def program(tf):
        def fn(example):
            a, (b, c) = example["a"], example["rest"]
            return {"sum": a + b * c, "none": None, "fixed": (2.0, tf.shape(a)), "same": a}

        return tf.vectorized_map(fn, {"a": X, "rest": (X[:1], tf.Variable(X[:, 0]))})

    ours, theirs = program(tf), program(real_tf)
    assert ours.pop("none") is None
    theirs.pop("none")
    assert_close(ours, real_tf.nest.map_structure(np.asarray, theirs))


@pytest.mark.parametrize("elems", [[], 1.0, (np.ones(2), np.ones(3))])
def test_bad_elems(elems):
    with pytest.raises(ValueError, match="vectorized_map needs `elems`"):
        tf.vectorized_map(lambda x: x, elems)


def test_lengths_that_only_a_run_can_tell():
    f = tf.function(lambda a, b: strictly(sum, (a, b)), input_signature=[tf.TensorSpec([None])] * 2)
    assert_close(f(tf.ones(3), tf.ones(1)), np.full(3, 2))
    assert f(tf.ones(1), tf.ones(0)).shape == (0,)
    with pytest.raises(tf.errors.InvalidArgumentError):
        f(tf.ones(3), tf.ones(2))


def test_unknown_rank():
    f = tf.function(
        lambda x: quietly(lambda row: tf.reduce_sum(row * row), x),
        input_signature=[tf.TensorSpec(None, tf.float64)],
    )
    assert_close(f(X), (X * X).sum(1))


def test_an_op_without_a_rule_runs_once_per_example():
    rows = tf.constant([[0, 1, 0], [1, 0, 0]])
    with pytest.warns(RuntimeWarning, match="Where makes the whole function run once per example"):
        assert_close(tf.vectorized_map(tf.where, rows), np.array([[[1]], [[0]]]))
    with pytest.raises(ValueError, match="Where cannot be vectorized"):
        strictly(tf.where, rows)
    with pytest.raises(tf.errors.InvalidArgumentError, match="shape"):
        quietly(tf.where, tf.constant([[0, 1], [1, 1]]))


@MODES
def test_intermediate_shapes_may_differ_between_examples(mode):
    f = mode(lambda x: quietly(lambda row: tf.reduce_sum(row[row > 0]) * row, x))
    assert_close(f(tf.constant(X)), np.maximum(X, 0).sum(1, keepdims=True) * X)
    assert f(tf.constant(X[:0])).shape == (0, 3)


@MODES
def test_each_example_updates_a_variable(mode):
    total, calls = tf.Variable(np.zeros(3)), tf.Variable(0)

    def fn(x):
        total.assign_add(x)
        calls.assign_add(1)
        return x

    mode(lambda x: quietly(fn, x))(tf.constant(X))
    assert_close([total, calls], [X.sum(0), 5])


def test_checks_hold_for_each_example():
    def checked(x):
        tf.Assert(x > 0, [x])
        return x

    strictly(checked, tf.constant([1, 2]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="assertion failed"):
        strictly(checked, tf.constant([1, -2]))
    # An id past the end must not land in the next example's segments.
    with pytest.raises(tf.errors.InvalidArgumentError, match="segment_ids"):
        strictly(lambda ids: tf.math.unsorted_segment_sum([1.0], ids, 2), tf.constant([[2], [0]]))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: tf.gather(x, i, axis=1),
        lambda x, i: tf.gather(normal(2, 4), i, axis=-1),
        lambda x, i: tf.gather(x, i, batch_dims=1),
        lambda x, i: tf.math.unsorted_segment_sum(x[:, :3], i - 1, 3),
        lambda x, i: tf.one_hot(i, 4, x[0, 0], x[0, 1], axis=1),
        lambda x, i: tf.nn.sparse_softmax_cross_entropy_with_logits(i[:, 0], x),
        lambda x, i: x[:, i[0, 0]],
        lambda x, i: x[i[0, 1] % 2, None, i[0, 0] - 4],
        lambda x, i: grad(lambda x: tf.sin(x[i[0, 1] % 2 - 1, ..., i[0, 0]] * x[::-1, i[1, 1]]))(x),
        lambda x, i: tf.slice(x, [0, i[0, 0] // 2], [2, 2]),
    ],
)
def test_indices_that_differ_between_examples(fn):
    elems = tf.constant(normal(5, 2, 4)), tf.constant(integers(5, 2, 3, low=0, high=4))
    assert_close(strictly(lambda pair: fn(*pair), elems), in_turn(lambda pair: fn(*pair), elems))


@pytest.mark.parametrize("batch", [3, None])
def test_per_example_gradients_of_a_convnet_stay_native(batch):
    weights = [tf.Variable(normal(*shape) / 3) for shape in [(3, 3, 2, 4), (2, 2, 4, 2), (32, 5), (7, 5)]]

    def gradients(example):
        image, label = example[0][None], example[1][None]
        with tf.GradientTape() as tape:
            x = tf.nn.max_pool2d(tf.nn.relu(tf.nn.conv2d(image, weights[0], 1, "SAME")), 2, 2, "VALID")
            x = tf.nn.depthwise_conv2d(x, weights[1], [1, 1, 1, 1], "VALID")
            logits = tf.reshape(x, [1, -1]) @ weights[2] + tf.gather(weights[3], label)
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(label, logits)
        return tape.gradient(loss, weights)

    elems = tf.constant(normal(3, 6, 6, 2)), tf.constant([4, 0, 2])
    specs = [tf.TensorSpec([batch, 6, 6, 2]), tf.TensorSpec([batch], tf.int32)]
    f = tf.function(lambda *elems: strictly(gradients, elems), input_signature=specs)
    assert_close(f(*elems), in_turn(gradients, elems))
    assert not tf.explain(f, *elems).host_steps
    if batch is None:
        assert [g.shape for g in f(*(x[:0] for x in elems))] == [(0, *w.shape) for w in weights]


@MODES
def test_nested_maps_close_over_each_other(mode):
    f = mode(lambda x: strictly(lambda a: strictly(lambda b: tf.norm(a - b), x), x))
    assert_close(f(tf.constant(X)), np.linalg.norm(X[:, None] - X, axis=-1))


def test_a_tape_outside_sees_variables_and_captures():
    w, scale = tf.Variable(X[0]), tf.constant(X[1])
    with tf.GradientTape() as tape:
        tape.watch(scale)
        y = strictly(tf.function(lambda x: x * w * scale), X)
    assert_close(tape.gradient(y, [w, scale]), [X.sum(0) * X[1], X.sum(0) * X[0]])


@tf.custom_gradient
def with_tanh_of_gradient(x):
    return x * x, lambda upstream: tf.tanh(upstream * tf.reduce_sum(x))


def branch_on_a_variable(x):
    return tf.cond(LIMIT > 1, lambda: tf.sin(x), lambda: tf.ones(3, tf.float64)) * x


def guarded_branch(x):
    return tf.cond(x[0] > 0, lambda: tf.math.log(x[0]) * x, lambda: tf.sqrt(-x[0]) + tf.sin(x))


def switch(x):
    index = tf.cast(tf.argmax(x), tf.int32)
    return tf.switch_case(index, [lambda: x * x, lambda: tf.exp(x), lambda: tf.sin(x) * x[1]])


def fixed_loop(x):
    body = lambda t, a, b: (t + 1, tf.sin(b) + a * x[t], a)
    return tf.while_loop(lambda t, a, b: t < 3, body, (0, tf.ones_like(x), tf.ones_like(x)))[2]


def own_trip_count(x):
    return tf.while_loop(lambda y: tf.reduce_sum(y * y) < 9, lambda y: (1.5 * y + 0.1 * tf.sin(x),), (x,))[0]


def scanned(x):
    return tf.scan(lambda total, item: tf.sin(total) * item + item, x)


def loop_in_a_loop(x):
    return tf.map_fn(lambda item: tf.foldl(lambda a, b: tf.cos(a * b), x, item), x)


def branch_in_a_loop(x):
    return tf.map_fn(lambda item: tf.cond(item > 0, lambda: item * x[0], lambda: tf.cos(item)), x)


def array_at_own_index(x):
    index = tf.cast(tf.argmax(x), tf.int32)
    return tf.TensorArray(x.dtype, 3, element_shape=[]).write(index, tf.sin(x[0] * x[1])).stack()


def array_begun_by_all(x):
    array = tf.TensorArray(x.dtype, 0, dynamic_size=True).write(0, tf.ones(1, x.dtype))
    return array.write(1, x[:1] * x[1:2]).write(2, tf.sin(x[2:])).stack()


LIMIT = tf.Variable(2)
VECTORIZED = [
    with_tanh_of_gradient,
    branch_on_a_variable,
    guarded_branch,
    switch,
    fixed_loop,
    own_trip_count,
    scanned,
    loop_in_a_loop,
    branch_in_a_loop,
    array_begun_by_all,
]
PROGRAMS = pytest.mark.parametrize("fn", [*VECTORIZED, array_at_own_index])


@MODES
@pytest.mark.parametrize("fn", VECTORIZED)
def test_control_flow_needs_no_fallback(fn, mode):
    f = mode(lambda x: strictly(fn, x))
    assert_close(f(tf.constant(X)), in_turn(fn, tf.constant(X)))
    if mode is not compiled:
        assert len(f(tf.constant(X[:0]))) == 0


@PROGRAMS
@pytest.mark.parametrize("derivative", [grad, pytest.param(jvp, marks=pytest.mark.full)])
@pytest.mark.parametrize("mode", [eagerly, pytest.param(with_unknown_batch, marks=pytest.mark.full)])
def test_derivatives_inside_and_outside(fn, derivative, mode):
    x = tf.constant(X)
    expected = in_turn(derivative(fn), x)
    assert_close(mode(lambda x: quietly(derivative(fn), x))(x), expected)
    assert_close(mode(derivative(lambda x: quietly(fn, x)))(x), expected)


@pytest.mark.full
@PROGRAMS
def test_second_derivatives_and_two_batch_axes(fn):
    x = tf.constant(X)
    assert_close(grad(lambda x: quietly(grad(fn), x))(x), in_turn(grad(grad(fn)), x))
    both = tf.stack([x, -x])
    assert_close(quietly(lambda x: quietly(fn, x), both), in_turn(lambda x: in_turn(fn, x), both))


@pytest.mark.parametrize("fn", [guarded_branch, own_trip_count])
def test_control_flow_on_examples_of_unknown_shape(fn):
    spec = tf.TensorSpec([None, None], tf.float64)
    f = tf.function(lambda x: strictly(lambda row: fn(row) + row, x), input_signature=[spec])
    for x in X, abs(X), -abs(X[:2, :2]):
        assert_close(f(x), in_turn(fn, tf.constant(x)) + x)
    assert f(X[:0]).shape == (0, 3)


@pytest.mark.parametrize("fn", [guarded_branch, fixed_loop, scanned, loop_in_a_loop, branch_in_a_loop])
def test_per_example_gradients_through_control_flow_need_no_fallback(fn):
    f = tf.function(lambda x: strictly(grad(fn), x))
    assert_close(f(X), in_turn(grad(fn), tf.constant(X)))


def test_a_branch_never_sees_the_examples_of_the_other():
    table = tf.constant([10, 20])
    fn = lambda i: tf.cond(i < 2, lambda: tf.gather(table, i), lambda: 100 // (i - 1))
    for indices, expected in ([1, 5, 0], [20, 25, 10]), ([1, 1], [20, 20]), ([3], [50]):
        assert_close(strictly(fn, tf.constant(indices)), np.array(expected))


def test_effects_happen_only_in_the_branch_taken():
    count = tf.Variable(0)
    quietly(lambda x: tf.cond(x > 0, lambda: count.assign_add(1) * 0, lambda: 0), X[:, 0])
    assert count.numpy() == (X[:, 0] > 0).sum()


def test_effects_happen_once_when_the_whole_function_falls_back():
    count = tf.Variable(0)

    def fn(x):
        count.assign_add(1)
        return array_at_own_index(x)

    quietly(fn, X)
    assert count.numpy() == len(X)


def test_python_control_flow_is_converted():
    def collatz_steps(n):
        steps = 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        return steps

    f = tf.function(lambda n: strictly(collatz_steps, n))
    starts = tf.constant([1, 6, 7, 27])
    assert_close([strictly(collatz_steps, starts), f(starts)], [np.array([0, 8, 16, 111])] * 2)
    assert not tf.explain(f, starts).host_steps
