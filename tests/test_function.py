import collections
import dataclasses
import gc
import inspect
import threading
import weakref

import numpy as np
import pytest

import rillet as tf

Pair = collections.namedtuple("Pair", "left right")


def values(result):
    return tf.nest.map_structure(lambda leaf: None if leaf is None else np.asarray(leaf).tolist(), result)


def test_has_tensorflows_parameters(real_tf):
    ours, theirs = (inspect.signature(t.function).parameters.values() for t in (tf, real_tf))
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


def test_traces_as_often_as_tensorflow(real_tf):
    def counts(tf):
        f = tf.function(lambda x, scale=2, **rest: 0, autograph=False)
        x, v = tf.ones([2]), tf.Variable(1.0)
        calls = [
            lambda: f(x),
            lambda: f(x * 2),
            lambda: f(x=x, scale=2),
            lambda: f(np.ones(2, np.float32)),
            lambda: f(tf.ones([3])),
            lambda: f(tf.ones([2], tf.int32)),
            lambda: f(x, 3),
            lambda: f(x, float("nan")),
            lambda: f(x, float("nan")),
            lambda: f([x, {"a": x}]),
            lambda: f([x, {"a": x + 1}]),
            lambda: f(Pair(x, None)),
            lambda: f(x, extra=x),
            lambda: f(v),
            lambda: f(tf.Variable(2.0)),
            lambda: f(v, v),
            lambda: f(v, tf.Variable(2.0)),
            lambda: f.get_concrete_function(tf.TensorSpec([None, None])),
            lambda: f(tf.ones([4, 5])),
        ]
        return [(call(), f.experimental_get_tracing_count())[1] for call in calls]

    assert counts(tf) == counts(real_tf)


def test_equal_python_values_of_different_kinds_get_their_own_traces():
    f = tf.function(lambda value: tf.constant(repr(value)))
    for value in [1, 1.0, True, 0.0, -0.0, "1", None] * 2:
        assert f(value).numpy().decode() == repr(value)


def test_outputs_keep_their_nest():
    v = tf.Variable([1.0])
    f = tf.function(lambda x: {"b": Pair(x, None), "a": [1, 2.5, v, np.ones(1), x, ()], "c": None})
    for _ in range(2):
        result = f(tf.constant(3))
        assert values(result) == {"b": (3, None), "a": [1, 2.5, [1], [1], 3, ()], "c": None}
        assert list(result) == ["b", "a", "c"]
        assert isinstance(result["a"][2], tf.Tensor)
    for nested in None, (1, 2), [1, 2], Pair(1, 2), {"b": 1, "a": 2}, (1, []), {}:
        returns = tf.function(lambda: nested)  # noqa: B023
        assert [repr(values(returns())) for _ in range(2)] == [repr(nested)] * 2
    with pytest.raises(TypeError, match="returned a object"):
        tf.function(object)()


def test_indexed_slices_go_in_and_out():
    double = tf.function(lambda s: tf.IndexedSlices(s.values * 2, s.indices, s.dense_shape))
    slices = tf.IndexedSlices(tf.constant([1.0]), tf.constant([1]), tf.constant([3]))
    assert values(tf.convert_to_tensor(double(slices))) == [0, 2, 0]


def test_keywords_reach_the_right_arguments_on_the_cached_call():
    f = tf.function(lambda a, b, sign=1: (a - b) * sign)
    one, five = tf.constant(1), tf.constant(5)
    for function in f, f.get_concrete_function(one, one):
        assert int(function(b=one, a=one)) == 0
        for _ in range(2):
            assert int(function(b=one, a=five)) == int(function(five, b=one)) == int(function(five, one)) == 4
    assert [int(f(five, one, sign=sign)) for sign in (-1, 2, -1, 2)] == [-4, 8, -4, 8]


def test_tensor_defaults():
    offset = tf.constant(10)
    f = tf.function(lambda x, y=offset: x + y)
    assert [int(f(tf.constant(n))) for n in (1, 2)] == [11, 12]
    assert int(f.get_concrete_function(offset)(tf.constant(3))) == 13


def test_input_signature():
    f = tf.function(
        lambda x, anything, k=2: tf.reduce_sum(x) * k + tf.reduce_sum(anything["a"]),
        input_signature=[tf.TensorSpec([None, 2]), {"a": tf.TensorSpec(None)}],
    )
    assert float(f(tf.ones([3, 2]), {"a": 1})) == 13
    assert float(f([[1, 2]], anything={"a": np.ones((2, 2))})) == 10
    assert float(f(tf.Variable([[1.0, 1.0]]), {"a": tf.ones([3])})) == 7
    assert f.get_concrete_function() is f.get_concrete_function(tf.TensorSpec([1, 2]), {"a": 1.0})
    assert f.experimental_get_tracing_count() == 1
    for args, cause in [
        ((tf.ones([3]), {"a": 1}), r"x must have dtype float32 and shape \(None, 2\)"),
        ((tf.ones([1, 2], tf.int32), {"a": 1}), "got dtype int32"),
        ((tf.ones([1, 2]), {"b": 1}), "anything must be nested"),
        ((tf.ones([1, 2]), {"a": "text"}), r"anything\['a'\]"),
        ((tf.ones([1, 2]), {"a": 1}, 3), "k was traced as the Python value 2"),
        ((tf.ones([1, 2]),), "anything is missing"),
    ]:
        with pytest.raises(TypeError, match=cause):
            f(*args)
    with pytest.raises(TypeError, match="input_signature"):
        tf.function(abs, input_signature=[3])


def test_reduce_retracing():
    f = tf.function(lambda x: tf.reduce_sum(x), reduce_retracing=True)
    assert [float(f(tf.ones([n, 2]))) for n in range(1, 20)] == [2 * n for n in range(1, 20)]
    assert f.experimental_get_tracing_count() == 2
    assert f.get_concrete_function(tf.ones([7, 2])).inputs[0].shape.as_list() == [None, 2]


def test_concrete_function_describes_itself_as_in_tensorflow(real_tf):
    def described(tf):
        v, frozen = tf.Variable(1.0, name="v"), tf.Variable(1.0, trainable=False, name="frozen")
        f = tf.function(lambda a, b, c=2, **more: {"y": a * v * frozen, "n": None}, autograph=False)
        spec = tf.TensorSpec([None])
        concrete = f.get_concrete_function(spec, [spec, spec], z=tf.TensorSpec([], name="q"))
        return (
            repr(concrete.structured_input_signature),
            repr(concrete.structured_outputs),
            [(tensor.dtype.name, tensor.shape.as_list()) for tensor in concrete.inputs + concrete.outputs],
            sorted(variable.name for variable in concrete.variables),
            [variable.name for variable in concrete.trainable_variables],
        )

    assert described(tf) == described(real_tf)


def test_concrete_function_checks_its_arguments():
    x = tf.constant([1.0])
    concrete = tf.function(lambda pair, k: pair[0] - pair[1] * k).get_concrete_function([x, x], 3)
    for result in concrete([x, x]), concrete([x, x], k=3), concrete(x, x), concrete(pair_1=x, pair_0=x):
        assert values(result) == [-2]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"pair\[1\].*\(1,\).*\(2,\)"):
        concrete([x, tf.ones([2])])
    with pytest.raises(TypeError, match="Python value 3"):
        concrete([x, x], 4)
    with pytest.raises(TypeError, match="other"):
        concrete([x, x], other=x)


def test_variable_arguments():
    @tf.function
    def bump(written, read):
        written.assign_add(1.0)
        return read + 0.0

    a, b = tf.Variable(10.0), tf.Variable(20.0)
    assert [float(bump(*pair)) for pair in [(a, a), (a, b), (b, b), (b, a)]] == [11, 20, 21, 12]
    with tf.GradientTape() as tape:
        y = tf.function(lambda v: v * v)(a)
    assert float(tape.gradient(y, a)) == 24


def test_an_argument_may_be_a_captured_variable():
    a, b = tf.Variable(1.0), tf.Variable(1.0)
    f = tf.function(lambda v: (v.assign_add(1.0), a + 0.0)[1])
    assert [float(f(v)) for v in (b, a, b)] == [1, 2, 2]


def test_variables_are_made_on_the_first_trace():
    state, base = {}, tf.Variable([1.0, 2.0])

    @tf.function
    def accumulate(x):
        if not state:
            state["total"] = tf.Variable(tf.zeros(tf.shape(x)) + base * tf.constant(2.0))
        return state["total"].assign_add(x)

    assert values([accumulate(tf.ones([2])) for _ in range(2)]) == [[3, 5], [4, 6]]
    with pytest.raises(ValueError, match="each time"):
        tf.function(lambda: tf.Variable(1.0))()
    with pytest.raises(ValueError, match="depends on the argument x"):
        tf.function(lambda x: tf.Variable(x * 2))(tf.constant(1.0))


def test_later_traces_make_no_variables():
    made = {}
    f = tf.function(lambda name: made[name] if name in made else made.setdefault(name, tf.Variable(1.0)))
    f("first")
    with pytest.raises(ValueError, match="first call"):
        f("second")


class Counter:
    def __init__(self):
        self.total = None

    @tf.function
    def add(self, x):
        if self.total is None:
            self.total = tf.Variable(0)
        return self.total.assign_add(x)


def test_methods_trace_per_instance_and_free_it():
    a, b, two = Counter(), Counter(), tf.constant(2)
    assert [int(c.add(two)) for c in (a, a, b)] == [2, 4, 2]
    assert int(Counter().add(two)) == 2
    assert a.add == a.add != b.add
    assert list(inspect.signature(a.add).parameters) == ["x"]
    references = [weakref.ref(a), weakref.ref(a.total), weakref.ref(a.total.handle._array.item())]
    del a
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_object_arguments():
    @dataclasses.dataclass(frozen=True)
    class Settings:
        total: int

    read = tf.function(lambda holder: holder.total + 0)
    assert [int(read(Settings(n))) for n in (1, 1, 2)] == [1, 1, 2]
    assert read.experimental_get_tracing_count() == 2
    holder = Counter()
    holder.total = tf.Variable(5)
    assert int(read(holder)) == 5
    variable = weakref.ref(holder.total)
    del holder
    gc.collect()
    assert variable() is None
    with pytest.raises(TypeError, match="hashable"):
        read({1, 2})


def test_nested_functions_capture_and_keep_program_order():
    v = tf.Variable(1.0)
    double = tf.function(lambda: v.assign(v * 2, read_value=False))

    @tf.function
    def outer(x):
        before = v + 0.0
        double()
        return before, tf.function(lambda: x * v)()

    assert values([outer(tf.constant(3.0)) for _ in range(2)]) == [(1, 6), (2, 12)]


def test_a_leaked_tensor_is_refused():
    leaked = []
    tf.function(leaked.append)(tf.constant(1.0))
    for use in (lambda: leaked[0] + 1), tf.function(lambda: leaked[0] + 1):
        with pytest.raises(TypeError, match="out of scope"):
            use()


def test_run_functions_eagerly():
    seen = []
    f = tf.function(lambda x: seen.append(tf.executing_eagerly()))
    x = tf.constant(1)
    f(x)
    tf.config.run_functions_eagerly(True)
    try:
        f(x)
    finally:
        tf.config.run_functions_eagerly(False)
    f(x)
    assert seen == [False, True]


def test_threads_share_one_trace():
    f, results = tf.function(lambda x: x * 2), {}
    start = threading.Barrier(8)

    def work(n):
        start.wait()
        results[n] = {int(f(tf.constant(n))) for _ in range(50)}

    threads = [threading.Thread(target=work, args=(n,)) for n in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: {2 * n} for n in range(8)}
    assert f.experimental_get_tracing_count() == 1


@pytest.mark.parametrize("shape", [[3], [None], None])
def test_an_outer_tape_differentiates_to_third_order(shape):
    v, captured = tf.Variable(0.7), tf.constant(1.5)
    inner = tf.function(tf.tanh)

    def body(x):
        return tf.reduce_sum(inner(x * v) * tf.exp(x * captured) * x)

    def derivatives(f):
        x = tf.constant([0.1, -0.4, 0.9])
        with tf.GradientTape() as a:
            a.watch([x, captured])
            with tf.GradientTape() as b:
                b.watch(x)
                with tf.GradientTape() as c:
                    y = f(x)
                first = c.gradient(y, v) * y
            second = b.gradient(first, x)
        return [y, first, second, *a.gradient(second, [x, v, captured])]

    compiled = derivatives(tf.function(body, input_signature=[tf.TensorSpec(shape)]))
    inner = tf.tanh
    for got, expected in zip(compiled, derivatives(body), strict=True):
        np.testing.assert_allclose(got.numpy(), expected.numpy(), rtol=1e-4)


def test_an_outer_tape_uses_the_values_of_the_forward_pass():
    v = tf.Variable(3.0)

    @tf.function
    def square_and_bump():
        y = v * v
        v.assign_add(1.0)
        return y

    with tf.GradientTape() as tape:
        y = square_and_bump() + square_and_bump()
    assert (float(tape.gradient(y, v)), float(v)) == (14, 5)


def test_an_outer_tape_keeps_none_and_slices():
    table, other = tf.Variable([[1.0], [2.0]]), tf.Variable(0.0)
    with tf.GradientTape() as tape:
        rows, _ = tf.function(lambda: (tf.gather(table, [1]), tf.sqrt(other)))()
    sparse, unconnected = tape.gradient(rows, [table, other])
    assert isinstance(sparse, tf.IndexedSlices)
    assert (values(tf.convert_to_tensor(sparse)), unconnected) == ([[0], [1]], None)


def test_explaining_a_call_does_not_run_it():
    v, x = tf.Variable([1.0]), tf.constant([2.0])
    f = tf.function(lambda x: v.assign_add(x * 2))
    for function in f, f.get_concrete_function(x):
        assert not function._explain(x=x).host_steps
    assert values(v) == [1]


def test_partitioned_call_as_a_raw_op():
    square = tf.function(lambda x: x * x).get_concrete_function(tf.TensorSpec([]))
    x = tf.constant(3.0)
    assert values(tf.raw_ops.PartitionedCall(args=[x], Tout=[tf.float32], f=square)) == [9]
    with tf.GradientTape() as tape:
        tape.watch(x)
        (y,) = tf.raw_ops.StatefulPartitionedCall(args=[x], Tout=[tf.float32], f=square)
    assert float(tape.gradient(y, x)) == 6
    for args in [x, x], [tf.constant(3)], [tf.ones([2])]:
        with pytest.raises(tf.errors.InvalidArgumentError):
            tf.raw_ops.PartitionedCall(args=args, Tout=[tf.float32], f=square)


def test_repeated_calls_with_nests_and_arrays_keep_their_meaning():
    f = tf.function(lambda parts, scale: {"y": (parts["b"] - parts["a"][0]) * scale, "same": parts["b"]})
    for _ in range(3):
        source = np.array([[5.0, 7.0], [0.0, 1.0]], np.float32).T
        result = f({"b": source, "a": Pair(tf.ones([2]), np.float32(0))}, 2.0)
        source[:] = 0
        assert values(result) == {"y": [[8, -2], [12, 0]], "same": [[5, 0], [7, 1]]}
        assert np.signbit(f({"b": tf.ones([]), "a": [np.float32(0)]}, -0.0)["y"].numpy())
        assert not np.signbit(f({"b": tf.ones([]), "a": [np.float32(0)]}, 0.0)["y"].numpy())
    declared = tf.function(lambda x: x + 1, input_signature=[tf.TensorSpec([None])])
    for given in (np.ones(2), np.ones(2, np.float32), [1.0, 1.0]) * 3:
        assert (declared(given).dtype, values(declared(given))) == (tf.float32, [2, 2])
