import weakref

import numpy as np
import pytest

import rillet as tf
from rillet._src.core.op import Op
from rillet._src.core.table import _OPS


def plain(tf, value):
    """A nest of gradients as lists, with the kind of each."""
    if isinstance(value, tf.IndexedSlices):
        return "slices", tf.convert_to_tensor(value).numpy().tolist()
    return None if value is None else value.numpy().tolist()


def diamond(tf, v, w, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        shared = v * x
        y = shared * shared + shared
    return tape.gradient(y, {"v": v, "rest": (w, x, shared)})


def several_targets(tf, v, w, x):
    with tf.GradientTape() as tape:
        y = v * v
    return tape.gradient([y, y, v], v, output_gradients=[x, x * 2, x])


def zeros_on_request(tf, v, w, x):
    with tf.GradientTape() as tape:
        y = v * 2
    return tape.gradient(y, [v, w, x], unconnected_gradients="zero")


def only_what_is_watched(tf, v, w, x):
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(w)
        y = v * w
    return tape.gradient(y, [v, w])


def paused(tf, v, w, x):
    with tf.GradientTape() as tape:
        with tape.stop_recording():
            constant = v * w
        y = constant * v + tf.stop_gradient(w)
    return tape.gradient(y, [v, w])


def reset(tf, v, w, x):
    with tf.GradientTape() as tape:
        y = v * w
        tape.reset()
        y = y * w
    return tape.gradient(y, [v, w])


def third_order(tf, v, w, x):
    with tf.GradientTape() as a:
        with tf.GradientTape() as b:
            with tf.GradientTape() as c:
                y = v * v * v * v * w
            first = c.gradient(y, v)
        second = b.gradient(first, v)
    return first, second, a.gradient(second, [v, w])


def persistent_sees_its_own_gradient(tf, v, w, x):
    with tf.GradientTape(persistent=True) as tape:
        first = tape.gradient(v * v * v, v)
    return tape.gradient(first, v), tape.gradient(first, v)


def through_integers(tf, v, w, x):
    with tf.GradientTape() as tape:
        y = tf.cast(tf.cast(v, tf.int32), tf.float32) + w
    return tape.gradient(y, [v, w])


def unused_output(tf, v, w, x):
    with tf.GradientTape() as tape:
        y = tf.unstack(v * v)[1]
    return tape.gradient(y, v)


def gathers(tf, v, w, x):
    with tf.GradientTape() as tape:
        y = tf.gather(v, [0, 0]) * tf.gather(v, [1, 0]) + tf.gather(w, [1, 1]) + w
    return tape.gradient(y, [v, w])


def slices_go_on_as_dense(tf, v, w, x):
    with tf.GradientTape() as tape:
        y = tf.gather(v * v, [1]) + w.sparse_read([0])
    return tape.gradient(y, [v, w])


def assigned_between_reads(tf, v, w, x):
    with tf.GradientTape() as tape:
        y = v * v
        v.assign(v * w)
        y = y * v
    return tape.gradient(y, [v, w])


PROGRAMS = [
    diamond,
    several_targets,
    zeros_on_request,
    only_what_is_watched,
    paused,
    reset,
    third_order,
    persistent_sees_its_own_gradient,
    through_integers,
    unused_output,
    gathers,
    slices_go_on_as_dense,
    assigned_between_reads,
]


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_matches_tensorflow(real_tf, program, traced):
    def run(tf, traced):
        v, w = tf.Variable([1.0, 2.0]), tf.Variable([3.0, -4.0])
        body = lambda x: program(tf, v, w, x)
        result = (tf.function(body) if traced else body)(tf.constant([0.5, 2.0]))
        return tf.nest.map_structure(lambda leaf: plain(tf, leaf), result)

    assert run(tf, traced) == run(real_tf, False)


def test_misuse():
    x = tf.constant([1.0, 2.0])
    with tf.GradientTape() as tape:
        with pytest.raises(ValueError, match="already recording"):
            tape.__enter__()
        with pytest.raises(ValueError, match="float"):
            tape.watch(3.0)
        tape.watch(x)
        y = x * x
    with pytest.raises(RuntimeError, match="not recording"), tape.stop_recording():
        pass
    with pytest.raises(TypeError, match="target"):
        tape.gradient(None, x)
    with pytest.raises(TypeError, match="sources"):
        tape.gradient(y, [x, 3.0])
    with pytest.raises(ValueError, match="broadcast"):
        tape.gradient(y, x, output_gradients=tf.ones([3]))
    with pytest.raises(ValueError, match="UnconnectedGradients"):
        tape.gradient(y, x, unconnected_gradients="nothing")
    assert tape.gradient(y, x, output_gradients=3.0).numpy().tolist() == [6, 12]
    with pytest.raises(RuntimeError, match="persistent"):
        tape.gradient(y, x)


def test_watched_variables_are_the_trainable_ones_in_order_of_creation():
    a, b, frozen = tf.Variable(1.0), tf.Variable(2.0), tf.Variable(3.0, trainable=False)
    with tf.GradientTape() as tape:
        y = b * frozen * a
    assert [v.ref() for v in tape.watched_variables()] == [a.ref(), b.ref()]
    assert tape.gradient(y, frozen) is None


@pytest.fixture
def new_op():
    yield lambda **parts: Op("Probe", "x: T, y: T -> z: T; T: type", rule=lambda x, y: x.dims, **parts)
    del _OPS["Probe"]


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: tf.function(f)], ids=["eager", "called"])
def test_a_missing_derivative_matters_only_when_reached(new_op, wrap):
    opaque, v = new_op(kernel=np.add), tf.Variable(2.0)
    with tf.GradientTape(persistent=True) as tape:
        fine, stuck = wrap(lambda: (v * v, opaque(v, v)))()
    assert float(tape.gradient(fine, v)) == 4
    with pytest.raises(LookupError, match="Probe"):
        tape.gradient(stuck, v)


def test_derivatives_are_asked_only_for_what_is_needed(new_op):
    asked = []
    probe = new_op(kernel=np.add, vjp=lambda call, g: asked.append(list(call.needs)) or [g, g])
    v, w = tf.Variable(1.0), tf.Variable(2.0)
    with tf.GradientTape() as tape:
        probe(v, v)
        y = probe(v, probe(w, w))
    assert float(tape.gradient(y, v)) == 1
    assert asked == [[True, False]]


def test_intermediates_are_freed_as_the_pass_goes(new_op):
    alive = []
    probe = new_op(kernel=np.add, vjp=lambda call, g: alive.append(late() is not None) or [g, g])
    v = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        y = tf.exp(probe(v, v) * 2.0)
        late = weakref.ref(y)
        y = y * y
    tape.gradient(y, v)
    assert alive == [False]


def test_a_long_chain_does_not_recurse():
    x = y = tf.constant(1.0, tf.float64)
    with tf.GradientTape() as tape:
        tape.watch(x)
        for _ in range(5000):
            y = y * 1.0001
    assert float(tape.gradient(y, x)) == pytest.approx(1.0001**5000)


def test_integer_sources_and_watching_twice():
    x, count = tf.constant(3.0), tf.constant(2)
    with tf.GradientTape() as tape:
        tape.watch([x, count])
        y = x * x
        tape.watch([x, y])
        z = y * tf.cast(count, tf.float32)
    of_x, of_count = tape.gradient(z, [x, count])
    assert (float(of_x), of_count) == (12, None)
