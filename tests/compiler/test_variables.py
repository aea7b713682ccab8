"""Variables, arguments and results of compiled functions: what changes, when, and what never does."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rillet as tf


def values(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_close(actual, expected):
    for a, b in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=1e-4, atol=1e-4, strict=True)


def swap(a, b, x):
    old = a.read_value()
    a.assign(b)
    b.assign(old)
    return old


def read_between_writes(a, b, x):
    seen = [a.read_value()]
    for change in a.assign_add, a.assign_sub, a.assign, a.assign_add:
        change(x * len(seen))
        seen.append(a.read_value())
    return seen


def descend(a, b, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(tf.tanh(x @ a * 0.1) @ b))
    for variable, gradient in zip((a, b), tape.gradient(loss, [a, b]), strict=True):
        variable.assign_sub(0.1 * gradient)
    return loss


def exchange_products(a, b, x):
    first, second = b @ x, a @ x
    a.assign(tf.tanh(first * 0.1))
    b.assign(tf.tanh(second * 0.1))
    return first


UPDATES = {
    "swap": swap,
    "read_between_writes": read_between_writes,
    "descend": descend,
    "exchange_products": exchange_products,
    "transposed": lambda a, b, x: a.assign(tf.transpose(a)) + 0,
    "plus_transposed": lambda a, b, x: a.assign_add(tf.transpose(a)) + 0,
    "reversed": lambda a, b, x: a.assign(a[::-1, ::-1]) + 0,
    "rolled": lambda a, b, x: a.assign(tf.concat([a[1:], a[:1]], 0)) + 0,
    "shifted": lambda a, b, x: a.assign(tf.pad(a[:, :-1], [[0, 0], [1, 0]])) + 0,
    "first_row": lambda a, b, x: a.assign_sub(tf.broadcast_to(a[0], a.shape)) + 0,
    "gathered": lambda a, b, x: a.assign(tf.gather(a, tf.argmax(x))) + 0,
    "squared": lambda a, b, x: a.assign(a @ a / a.shape[0]) + 0,
    "left_product": lambda a, b, x: a.assign_sub(a @ x * 0.01) + 0,
    "right_product": lambda a, b, x: a.assign_sub(x @ a * 0.01) + 0,
    "centred_rows": lambda a, b, x: a.assign(a - tf.reduce_mean(a, 1, keepdims=True)) + 0,
    "centred_columns": lambda a, b, x: a.assign(a - tf.reduce_mean(a, 0)) + 0,
    "softmax": lambda a, b, x: a.assign(tf.nn.softmax(a)) + 0,
    "old_view_returned": lambda a, b, x: (tf.reshape(a, [-1]), tf.transpose(a), a.assign(x) + 0),
    "old_value_used_late": lambda a, b, x: a.read_value() @ (a.assign_add(x) + b),
    "one_value_to_both": lambda a, b, x: [a.assign(y := a + b) + 0, b.assign(y) + 0, y],
    "chained": lambda a, b, x: b.assign(a.assign_add(x)) + 0,
    "constant": lambda a, b, x: [a + 0, a.assign(tf.ones(a.shape)) + 0, b.assign_add(a) + 0],
    "from_unchanged": lambda a, b, x: a.assign(b * 2) + 0,
    "to_itself": lambda a, b, x: a.assign(a) + 0,
}


@pytest.mark.parametrize("size", [5, pytest.param(150, marks=pytest.mark.full)])
@pytest.mark.parametrize("passing", ["captured", "arguments", "twice"])
@pytest.mark.parametrize("name", UPDATES)
def test_updates_agree_with_eager(name, passing, size):
    body, x = UPDATES[name], tf.constant(values(size, size, seed=2))

    def run(wrap):
        a, b = tf.Variable(values(size, size)), tf.Variable(values(size, size, seed=1))
        function = wrap((lambda x: body(a, b, x)) if passing == "captured" else body)
        calls = {"captured": [()] * 3, "arguments": [(a, b), (b, a), (a, b)]}.get(passing)
        # Nothing is looked at until the end, so a result that a later call overwrites would show.
        return [function(*pair, x) for pair in calls or [(a, b), (a, a), (a, b)]], a.numpy(), b.numpy()

    assert_close(run(tf.function), run(lambda function: function))
    np.testing.assert_array_equal(x, values(size, size, seed=2))


def test_earlier_values_never_change():
    source = np.zeros(100, np.float32)
    start = tf.constant(source)
    v, w = tf.Variable(source), tf.Variable(start)
    step, read = tf.function(lambda: [v.assign_add(tf.ones(100)), w.assign_add(v)]), tf.function(v.read_value)
    views = [read, v.read_value, v.numpy, lambda: np.asarray(v), lambda: v[:], lambda: tf.Variable(v)]
    seen = []
    for count, view in enumerate(views * 2):
        seen.append((count, view()))
        step()
    for count, value in [*seen, (0, source), (0, start)]:
        np.testing.assert_array_equal(value, np.full(100, count))


@pytest.mark.parametrize("change", ["assign", "assign_add", "compiled"])
def test_prepared_weights_follow_their_variables(change):
    weights = [tf.Variable(values(*shape)) for shape in [(3, 3, 3, 20), (20,), (20,), (20, 70)]]
    kernel, mean, scale, dense = weights
    x = tf.constant(values(2, 9, 9, 3))

    def model(x):
        y = tf.nn.batch_normalization(tf.nn.conv2d(x, kernel, 1, "SAME"), mean, scale**2, None, scale, 0.1)
        return tf.reshape(y, [-1, 20]) @ tf.tanh(dense), mean * 2

    compiled, outputs = tf.function(model), []
    for weight in weights:
        outputs.append((compiled(x), model(x)))
        update = tf.function(weight.assign_add) if change == "compiled" else getattr(weight, change)
        update(values(*weight.shape, seed=3))
    for actual, expected in [*outputs, (compiled(x), model(x))]:
        assert_close(actual, expected)


@pytest.mark.parametrize("shape", [None, [None, None]])
def test_assigns_that_change_the_shape(shape):
    v = tf.Variable(values(1, 2), shape=tf.TensorShape(shape))
    total = tf.function(lambda: (tf.reduce_sum(v * 2, 0), tf.shape(v)))
    double = tf.function(lambda: v.assign(v * 2))
    grow = tf.function(lambda: tf.reduce_sum(v.assign(tf.concat([v, v + 1], 0))))
    for extents in (3, 2), (0, 2), (2, 3), (3, 2):
        v.assign(expected := values(*extents))
        double()
        expected = np.concatenate([expected * 2, expected * 2 + 1])
        assert_close(grow(), expected.sum())
        assert_close(total(), (expected.sum(0) * 2, np.int32(expected.shape)))


@pytest.mark.parametrize("size", [1, 50_000])
def test_threads_lose_no_update(size):
    a, b, one = tf.Variable(tf.zeros(size)), tf.Variable(tf.zeros(size)), tf.ones(size)
    steps = [
        tf.function(lambda: (a.assign_add(one), b.assign_add(one))[0] + 0),
        tf.function(lambda: (b.assign_add(one), a.assign_add(one))[0] + 0),
        lambda: (a.assign_add(one), b.assign_add(one))[0] + 0,
    ]
    read = tf.function(lambda: tf.reduce_max(a) - tf.reduce_min(a))

    def work(number):
        return [(np.ptp(steps[number % 3]()), float(read())) for _ in range(60)]

    with ThreadPoolExecutor(8) as pool:
        assert not np.any(list(pool.map(work, range(8))))
    np.testing.assert_array_equal([a.numpy(), b.numpy()], np.full((2, size), 480))


def asserted(table, ids):
    tf.Assert(tf.reduce_max(ids) < 4, [ids])
    return table[:2]


CHECKS = {
    "label": lambda table, ids: tf.nn.sparse_softmax_cross_entropy_with_logits(ids, table[:2]),
    "gather": lambda table, ids: tf.gather(table, ids),
    "division": lambda table, ids: tf.cast(7 // (ids - 9), tf.float32),
    "numerics": lambda table, ids: tf.debugging.check_numerics(1 / tf.cast(ids - 9, tf.float32), "bad"),
    "assert": asserted,
}


@pytest.mark.parametrize("name", CHECKS)
def test_failed_call_changes_nothing_after_the_fault(name):
    def run(wrap):
        table, count = tf.Variable(values(4, 4)), tf.Variable(0)

        @wrap
        def step(ids):
            table.assign_sub(table * 0.1 * tf.reduce_mean(CHECKS[name](table, ids)))
            count.assign_add(1)

        for _ in range(2):
            step(tf.constant([1, 3]))
            with pytest.raises(tf.errors.InvalidArgumentError) as caught:
                step(tf.constant([1, 9]))
        return (table.numpy(), count.numpy()), str(caught.value)

    (actual, message), (expected, eager_message) = run(tf.function), run(lambda function: function)
    assert_close(actual, expected)
    assert message.partition("\nThe op was created at:")[0] == eager_message


def test_update_before_a_failed_assert_stands():
    attempts, successes = tf.Variable(0), tf.Variable(0)

    @tf.function
    def step(good):
        tf.Assert(good & (attempts.assign_add(1) > 0), ["refused"])
        successes.assign_add(1)

    step(tf.constant(True))
    with pytest.raises(tf.errors.InvalidArgumentError, match="refused"):
        step(tf.constant(False))
    assert (int(attempts), int(successes)) == (2, 1)


OUTPUTS = {
    "inputs": lambda x, y: (y, x, x),
    "views": lambda x, y: (tf.reshape(x, [-1]), tf.identity(y), x[1:], tf.transpose(y)),
    "constants": lambda x, y: (tf.constant([1, 2]), tf.zeros([300]), tf.shape(x), tf.ones_like(y)),
    "duplicates": lambda x, y: (z := x + y, z, x + y, tf.reshape(z, [-1]), z * 2),
    "empty": lambda x, y: (x[:0], tf.zeros([0, 3]), tf.reduce_sum(x[:0], 0), x[:, :0] @ y[:0]),
    "unused": lambda x, y: y * 2,
    "product": lambda x, y: x @ y + tf.reduce_sum(x, 0),
}


def read_only(array):
    array.flags.writeable = False
    return array


LAYOUTS = {
    "numpy": lambda a: a,
    "fortran": np.asfortranarray,
    "stepped": lambda a: np.repeat(a, 2, 1)[:, ::2],
    "backwards": lambda a: a[::-1].copy()[::-1],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "read_only": read_only,
    "big_endian": lambda a: a.astype(">f4"),
    "unaligned": lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    "transposed_tensor": lambda a: tf.transpose(tf.constant(a)),
    "sliced_tensor": lambda a: tf.constant(np.tile(a, 2))[::-1, ::2],
    "broadcast_tensor": lambda a: tf.broadcast_to(a[0], a.shape),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_results_of_any_origin_from_inputs_of_any_layout(name):
    function = tf.function(OUTPUTS[name])
    for layout in LAYOUTS.values():
        inputs = [layout(values(19, 19, seed=seed)) for seed in (0, 1)]
        expected = OUTPUTS[name](*[tf.constant(np.array(x, np.float32, order="C")) for x in inputs])
        actual = function(*inputs)
        for x in inputs:
            if isinstance(x, np.ndarray) and x.flags.writeable:
                x[...] = 0
        assert_close(actual, expected)


def test_writing_to_a_result_changes_no_later_one():
    v = tf.Variable([1.0, 2.0])
    function = tf.function(lambda: (tf.constant([1.0, 2.0]), v * 1, v.read_value()))
    for _ in range(2):
        for result in function():
            np.testing.assert_array_equal(result, [1, 2])
            result.numpy()[...] = 0
