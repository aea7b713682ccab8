"""py_function, numpy_function, tf.print, and the order of side effects."""

import collections
import gc
import sys
import threading
import weakref

import numpy as np
import pytest

import rillet as tf
from autodiff_modes import forward as jvp
from autodiff_modes import reverse as grad

MODES = pytest.mark.parametrize("mode", [lambda f: f, tf.function], ids=["eager", "traced"])


@MODES
def test_py_function_differentiates_to_any_order_and_runs_once(mode):
    calls = []

    @tf.py_function(Tout=tf.float32)
    def power(x):
        calls.append(float(x))
        return x**4 if x > 0 else x

    x = tf.constant(2.0)
    assert float(mode(grad(power))(x)) == 32
    assert float(grad(mode(power))(-x)) == 1
    assert float(mode(grad(grad(grad(power))))(x)) == 48
    assert float(mode(jvp(grad(power)))(x)) == 48
    assert calls == [2, -2, 2, 2]


def test_py_function_differentiates_inside_a_loop():
    @tf.function
    def f(x):
        for _ in tf.range(3):
            x = tf.ensure_shape(tf.py_function(lambda a: a * a, [x], tf.float32), [])
        return x

    assert float(grad(f)(tf.constant(2.0))) == 8 * 2**7


@MODES
def test_results_follow_tout(mode):
    x = tf.constant([1.0, 2.0])
    pair = mode(lambda: tf.py_function(lambda a, s: (a.numpy() * 2, s), [x, "é"], [tf.float32, tf.string]))()
    assert (pair[0].numpy().tolist(), pair[1].numpy()) == ([2, 4], "é".encode())
    assert mode(lambda: tf.py_function(lambda: None, [], []))() == []
    assert mode(lambda: tf.py_function(lambda: [1, 2], [], tf.int64))().numpy().tolist() == [1, 2]
    with pytest.raises(tf.errors.InvalidArgumentError, match="Tout declares"):
        mode(lambda: tf.py_function(lambda a: a, [x], tf.TensorSpec([3])))()


@pytest.mark.parametrize("name", ["py_function", "numpy_function"])
@pytest.mark.parametrize("raised", [ValueError, TypeError, KeyError, StopIteration, NotImplementedError])
def test_exceptions_get_tensorflows_codes(real_tf, name, raised):
    def fail():
        raise raised("the cause")

    def code(tf):
        with pytest.raises(tf.errors.OpError, match="the cause") as caught:
            tf.function(lambda: getattr(tf, name)(fail, [], tf.int32), autograph=False)()
        return caught.value.error_code

    assert code(tf) == code(real_tf)


@MODES
def test_numpy_function_gets_and_gives_copies(mode):
    kept = []

    def scribble(array):
        array += 1
        kept.append(array)
        return array

    x = tf.constant([1, 2])
    y = mode(lambda x: tf.numpy_function(scribble, [x], tf.int32))(x)
    kept[0][:] = 0
    assert (x.numpy().tolist(), y.numpy().tolist()) == ([1, 2], [2, 3])
    assert mode(grad(lambda x: tf.numpy_function(np.sin, [x], tf.float32)))(tf.constant(1.0)) is None


def test_side_effects_keep_program_order_and_hold_no_lock():
    v, seen = tf.Variable(0), []

    def look():
        other = threading.Thread(target=lambda: seen.append(int(v.assign_add(10))))
        other.start()
        other.join(10)

    @tf.function
    def f():
        with tf.control_dependencies([v.assign(1)]):
            tf.py_function(look, [], [])
        before = v.read_value()
        v.assign_add(1)
        tf.numpy_function(look, [], [])
        return before, v + 0

    assert [int(x) for x in f()] == [11, 22]
    assert seen == [11, 22]


def test_a_callback_dies_with_its_graph():
    def call():
        callback = lambda x: x
        tf.function(lambda x: tf.py_function(callback, [x], tf.int32))(tf.constant(1))
        tf.py_function(callback, [1], tf.int32)
        return weakref.ref(callback)

    reference = call()
    gc.collect()
    assert reference() is None


def test_a_saved_graph_runs_no_python_and_writes_no_file(tmp_path):
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not hold"):
        tf.raw_ops.PyFunc(input=[], token="pyfunc_0", Tout=[])
    with pytest.raises(tf.errors.InvalidArgumentError, match="output_stream"):
        tf.raw_ops.PrintV2(input="text", output_stream=f"file://{tmp_path}/log")


def test_print_writes_what_tensorflow_writes(real_tf, tmp_path):
    def written(tf, path):
        def show(*inputs, **options):
            tf.print(*inputs, output_stream=f"file://{path}", **options)

        c = tf.constant
        show(c([1, 2.5, 1e-7, 123456789, np.nan, -np.inf, 1 / 3]), summarize=-1)
        show(c([1 / 3, 1e20, 1234567], tf.float64), c(1 / 3, tf.float16), c([True, False]), c(1e6))
        show(tf.reshape(tf.range(64), [8, 8]), tf.Variable([1, 2]), tf.zeros([0, 2]))
        show(tf.reshape(tf.range(56), [7, 2, 4]), summarize=1)
        show(c("a\nb"), c(['a\n"é', "b"]), "{}", 1.5, None, b"x", np.arange(3), sep="|", end="$\n")
        show([1, "a", c(2)], {"b": c([1, 2]), "a": (c(3),)}, collections.OrderedDict(b=c(1), a=c(1)))
        show(c("alone"))
        show()
        return path.read_text()

    assert written(tf, tmp_path / "ours") == written(real_tf, tmp_path / "theirs")


def test_print_runs_on_each_call_and_in_order(capsys):
    @tf.function
    def f(n):
        print("tracing")
        for i in tf.range(n):
            tf.print("step", i, output_stream=sys.stdout)
        tf.print("done")

    f(tf.constant(2))
    f(tf.constant(1))
    assert capsys.readouterr() == ("tracing\nstep 0\nstep 1\nstep 0\n", "done\ndone\n")


def test_init_scope_runs_once_and_unseen_by_tapes():
    v, calls = tf.Variable(3.0), tf.Variable(0)

    @tf.function
    def f():
        with tf.GradientTape() as tape:
            with tf.init_scope():
                assert tf.executing_eagerly()
                calls.assign_add(1)
                square = v * v
            y = square * v
        return tape.gradient(y, v)

    assert [float(f()), float(f()), int(calls)] == [9, 9, 1]
