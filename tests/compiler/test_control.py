"""Loops, branches and lists run in native code, and agree with eager execution."""

import numpy as np
import pytest

import rillet as tf


def power_until(x):
    return tf.while_loop(lambda y: tf.reduce_sum(y) < 400.0, lambda y: [y * 1.01 + tf.sin(x) * 0.01], [x])[0]


def nested(x):
    def row(i, y):
        return i + 1, tf.while_loop(lambda j, _: j <= i, lambda j, z: (j + 1, tf.tanh(z) + x), (0, y))[1]

    return tf.while_loop(lambda i, _: i < 4, row, (0, x))[1]


def branching(x):
    def step(i, y):
        return i + 1, tf.cond(i % 3 == 0, lambda: y * x, lambda: tf.sin(y) + 1.0)

    return tf.while_loop(lambda i, _: i < 10, step, (0, x))[1]


def cases(x):
    branches = [lambda: x * x, lambda: tf.exp(x), lambda: -x]
    return tf.add_n(
        [tf.switch_case(tf.cast(x[0, 0], tf.int32) + shift, branches) for shift in (-9, -1, 0, 9)]
    )


def swapping(x):
    body = lambda i, a, b: (i + 1, tf.reverse(b, [1]), a * 0.5 + b)
    return tf.while_loop(lambda i, *_: i < 5, body, (0, x, x * x))[1]


def indexing(x):
    body = lambda i, y: (i + 1, tf.tanh(y + x[i] * x[-1 - i]))
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], body, (0, x[0]))[1]


def never(x):
    return tf.while_loop(lambda y: y[0, 0] < 0.0, lambda y: [y * y], [x])[0]


def appending(x):
    def step(i, y, items):
        return i + 1, y * 1.04, items.write(i, y)

    start = 0, x, tf.TensorArray(x.dtype, 0, dynamic_size=True)
    return tf.while_loop(lambda i, y, _: y[0, 0] < 50.0, step, start)[2].stack()


def skipping(x):
    start = 0, tf.TensorArray(x.dtype, 2, dynamic_size=True, element_shape=[5])
    body = lambda i, items: (i + 1, items.write(3 * i, x[i] * x[0]))
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], body, start)[1].stack()


PROGRAMS = {
    "skipping": skipping,
    "until": power_until,
    "nested": nested,
    "branching": branching,
    "cases": cases,
    "swapping": swapping,
    "indexing": indexing,
    "never": never,
    "appending": appending,
    "map_fn": lambda x: tf.map_fn(lambda row: tf.nn.softmax(row) * x[0], x),
    "scan": lambda x: tf.scan(lambda total, row: tf.sin(total) * row, x),
    "foldr": lambda x: tf.foldr(lambda total, row: tf.tanh(total * row), x),
}


def gradient_of(function):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(function(x) * 0.01))
        return tf.convert_to_tensor(tape.gradient(loss, x))

    return gradient


def sample(rows):
    return tf.constant(np.random.default_rng(rows).uniform(1, 2, (rows, 5)))


def traced(function):
    return tf.function(function, input_signature=[tf.TensorSpec([None, 5], tf.float64)])


@pytest.mark.parametrize("order", [0, 1, pytest.param(2, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_agrees_with_eager(name, order):
    function = PROGRAMS[name]
    for _ in range(order):
        function = gradient_of(function)
    compiled = traced(function)
    for rows in 3, 1, 70, 4:
        np.testing.assert_allclose(compiled(sample(rows)), function(sample(rows)), rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_tape_outside_agrees_with_eager(name):
    outside, eager = gradient_of(traced(PROGRAMS[name])), gradient_of(PROGRAMS[name])
    for rows in 3, 1, 70, 4:
        np.testing.assert_allclose(outside(sample(rows)), eager(sample(rows)), rtol=1e-9, atol=1e-14)


def host_ops(function):
    return [step.op for step in tf.explain(traced(function), sample(3)).host_steps]


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_python_runs(name):
    assert host_ops(PROGRAMS[name]) == []


@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - {"appending", "skipping"}))
def test_no_python_runs_for_gradients(name):
    assert host_ops(gradient_of(PROGRAMS[name])) == []
    assert host_ops(gradient_of(gradient_of(PROGRAMS[name]))) == []


@pytest.mark.parametrize("function", [appending, skipping])
def test_the_gradient_of_a_growing_array_has_no_loop_in_python(function):
    plan = tf.explain(traced(gradient_of(function)), sample(3))
    assert all("While" not in step.op for step in plan.host_steps), plan.host_steps


def test_variables_change_in_loops_and_branches():
    total, odd = tf.Variable([0.0, 1.0]), tf.Variable(0)

    @tf.function
    def run(count):
        before = total + 0.0

        def step(i):
            total.assign(tf.reverse(total, [0]) + 1.0)
            tf.cond(i % 2 == 1, lambda: odd.assign_add(i) + 0, lambda: odd + 0)
            return [i + 1]

        tf.while_loop(lambda i: i < count, step, [0])
        return before, total + 0.0

    assert [value.numpy().tolist() for value in run(tf.constant(5))] == [[0, 1], [6, 5]]
    assert int(odd) == 4
    assert not tf.explain(run, tf.constant(5)).host_steps


def test_outgrowing_a_stack_updates_variables_once():
    calls = tf.Variable(0)

    @tf.function
    def run(x):
        calls.assign_add(1)
        return gradient_of(power_until)(x)

    run(sample(1))
    assert int(calls) == 1


def test_a_bad_index_in_a_loop_is_an_error():
    @tf.function
    def run(x, count):
        return tf.while_loop(lambda i, _: i < count, lambda i, y: (i + 1, y + x[i]), (0, x[0]))[1]

    with pytest.raises(tf.errors.InvalidArgumentError, match="3"):
        run(sample(3), tf.constant(9))
    np.testing.assert_allclose(run(sample(3), tf.constant(1)), 2 * sample(3)[0])


def reshaping(step, *starts, rounds=100):
    """A loop in which the first axis of each variable may change."""
    shapes = [tf.TensorShape([]), *[tf.TensorShape([None, 5])] * len(starts)]
    body = lambda i, *values: (i + 1, *step(*values))
    return tf.while_loop(lambda i, *_: i < rounds, body, (0, *starts), shapes)[1:]


def decoding(x):
    def step(keys, values):
        query = tf.tanh(tf.reduce_sum(keys, 0, True) * 0.1 + x[:1])
        mixed = tf.nn.softmax(tf.matmul(query, keys, transpose_b=True)) @ values
        return tf.concat([keys, query], 0), tf.concat([values, tf.sin(mixed + query)], 0)

    return tf.concat(reshaping(step, x[:0], x[:0]), 0)


def growing(x, rounds=100):
    return reshaping(lambda y: [tf.concat([tf.cos(y[-1:] + x[:1]), y * 0.9], 0)], x, rounds=rounds)[0]


def regrowing(x):
    return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y + tf.reduce_mean(growing(y), 0)), (0, x))[
        1
    ]


CHANGING = {
    "growing": growing,
    "not_once": lambda x: growing(x, rounds=tf.cast(x[0, 0] > 5, tf.int32)),
    "decoding": decoding,
    "doubling": lambda x: reshaping(lambda y: [tf.concat([y, y[::-1] + 1], 0)], x, rounds=7)[0],
    "shrinking": lambda x: reshaping(lambda y: [y[1:] + tf.reduce_sum(y)], x, rounds=3)[0],
    "halving": lambda x: reshaping(lambda y: [tf.sin(y[::2])], x, rounds=2)[0],
    "used_after": lambda x: tf.transpose(y := growing(x)) @ y / tf.cast(tf.shape(y)[0], x.dtype),
    "only_its_size": lambda x: tf.size(growing(x)),
    "inside_another": regrowing,
}


@pytest.mark.parametrize("name", CHANGING)
def test_shapes_change_in_native_code(name):
    compiled = traced(CHANGING[name])
    for rows in 3, 1, 70, 4:
        got, wanted = compiled(sample(rows)), CHANGING[name](sample(rows))
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-14)
    assert host_ops(CHANGING[name]) == []


def test_what_needs_a_changed_extent_to_match_waits_for_it():
    function = lambda x: growing(x, rounds=2) + tf.ones([5, 5], x.dtype)
    np.testing.assert_allclose(traced(function)(sample(3)), function(sample(3)))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[6,5\] and \[5,5\]"):
        traced(function)(sample(4))


def test_the_gradient_of_a_loop_whose_shapes_change():
    slope = gradient_of(lambda x: growing(x, rounds=5))
    np.testing.assert_allclose(traced(slope)(sample(3)), slope(sample(3)), rtol=1e-9)


@pytest.mark.parametrize("count", [1, 2])
def test_a_branch_gives_what_a_loop_inside_it_has_lengthened(count):
    def function(x):
        branches = [lambda n=n: growing(x, rounds=n + 2) for n in range(count)]
        return tf.sin(tf.switch_case(tf.cast(x[0, 0], tf.int32), branches))

    np.testing.assert_allclose(traced(function)(sample(3)), function(sample(3)), rtol=1e-9)


def test_a_loop_lengthens_what_a_loop_inside_it_has_lengthened():
    function = lambda x: reshaping(lambda y: [growing(y, rounds=30) * 0.5], x, rounds=4)[0]
    np.testing.assert_allclose(traced(function)(sample(3)), function(sample(3)), rtol=1e-9)
