"""Branches, loops and TensorArray: what the op table cannot show."""

import functools
import random

import numpy as np
import pytest

import rillet as tf
from autodiff_modes import forward as jvp
from autodiff_modes import reverse as grad
from rillet._src.core.spec import Spec
from rillet._src.core.tensor_list import TensorList

function = functools.partial(tf.function, autograph=False)
both_modes = pytest.mark.parametrize("wrap", [lambda f: f, function], ids=["eager", "compiled"])


def close(actual, expected):
    np.testing.assert_allclose(tf.convert_to_tensor(actual).numpy(), expected, rtol=1e-5, atol=1e-6)


def repeat(count, step, x, tf=tf):
    return tf.while_loop(lambda i, y: i < count, lambda i, y: (i + 1, step(i, y)), (0, x))[1]


def powers_in_an_array(x):
    array = tf.TensorArray(x.dtype, 4, clear_after_read=False, element_shape=[]).write(0, x)
    return repeat(3, lambda i, a: a.write(i + 1, a.read(i) * x), array).read(3)


FOURTH_POWERS = {
    "loop": lambda x: repeat(3, lambda i, y: y * x, x),
    "branch": lambda x: tf.cond(x > 0, lambda: x * x * x * x, lambda: -x),
    "nested": lambda x: repeat(2, lambda i, y: repeat(i + 1, lambda j, z: z * x, y), x),
    "branch in loop": lambda x: repeat(4, lambda i, y: tf.cond(i > 0, lambda: y * x, lambda: y), x),
    "array": powers_in_an_array,
    "scan": lambda x: tf.scan(lambda a, b: a * b, tf.stack([x] * 4))[-1],
}


@pytest.mark.parametrize("name", FOURTH_POWERS)
def test_derivatives_of_any_order_in_both_modes(name):
    f, x = FOURTH_POWERS[name], tf.constant(1.5)
    for derivative, expected in (jvp(grad(f)), 27), (grad(jvp(f)), 27), (grad(grad(grad(f))), 36):
        close(function(derivative)(x), expected)
    close(grad(grad(function(f)))(x), 27)
    close(function(lambda x: tf.gradients(tf.gradients(f(x), x), x)[0])(x), 27)


@pytest.mark.parametrize("derive", [grad, jvp, lambda f: grad(grad(f))])
def test_effects_happen_once_under_differentiation(derive):
    count = tf.Variable(0.0)

    def step(i, y):
        return tf.cond(i > 0, lambda: y * y * count.assign_add(1.0), lambda: y)

    f = lambda x: repeat(3, step, x)
    expected = derive(f)(tf.constant(1.5))
    for compiled in function(derive(f)), derive(function(f)):
        count.assign(0.0)
        close(compiled(tf.constant(1.5)), expected.numpy())
        close(count, 2)


@pytest.mark.parametrize(
    "run",
    [lambda f, x: repeat(1, lambda i, y: f(y), x), lambda f, x: tf.cond(x > 0, lambda: f(x), lambda: x)],
)
def test_a_gradient_uses_the_value_that_the_forward_pass_read(run):
    w = tf.Variable(3.0)

    @function
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = run(lambda y: y * w * w, x)
        w.assign(100.0)
        return tape.gradient(y, [x, w])

    close(step(tf.constant(2.0)), [9, 12])


def test_a_variable_that_is_both_an_argument_and_a_capture():
    w = tf.Variable(1.0)

    @function
    def step(alias, x):
        def body(i, y):
            alias.assign_add(1.0)
            return y * w

        return grad(lambda x: repeat(3, body, x))(x)

    close(step(w, tf.constant(1.0)), 24)


def test_changing_shapes():
    def doubled(x):
        body = lambda i, y: (i + 1, tf.concat([y, y * y], 0))
        invariants = (tf.TensorShape([]), tf.TensorShape([None]))
        return tf.while_loop(lambda i, y: i < 3, body, (0, x), invariants)[1]

    x = tf.constant([0.5, 1.1])
    assert function(doubled).get_concrete_function(x).structured_outputs.shape.as_list() == [None]
    for f in doubled, grad(doubled), grad(grad(doubled)), jvp(doubled):
        close(function(f)(x), f(x).numpy())


def test_unknown_dimensions_and_nests():
    def f(x):
        body = lambda state: [{"n": state["n"] + 1, "pair": (state["pair"][1], tf.sin(state["pair"][0]) * x)}]
        (state,) = tf.while_loop(lambda state: True, body, [{"n": 0, "pair": (x, x)}], maximum_iterations=3)
        return tf.map_fn(lambda row: row * row, state["pair"][1])

    compiled = function(grad(f), input_signature=[tf.TensorSpec([None, None])])
    for shape in (2, 3), (4, 1), (5, 2):
        x = tf.constant(np.random.default_rng(0).normal(size=shape), tf.float32)
        close(compiled(x), grad(f)(x).numpy())


def test_an_invariant_that_says_more_than_the_initial_shape_is_checked():
    invariants = (tf.TensorShape([]), tf.TensorShape([2]))
    loop = lambda x: tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * 2), (0, x), invariants)[1]
    f = function(loop, input_signature=[tf.TensorSpec([None])])
    close(f(tf.ones([2])), [4, 4])
    with pytest.raises(tf.errors.InvalidArgumentError):
        f(tf.ones([3]))


def test_a_body_may_call_a_function_that_makes_its_variable_on_first_use():
    made = []

    @function
    def layer(y):
        if not made:
            made.append(tf.Variable(tf.ones([200]) * 2))
        return y * made[0]

    @function
    def step(x):
        with tf.GradientTape() as tape:
            y = repeat(3, lambda i, y: tf.cond(i > 0, lambda: layer(y), lambda: y), x)
        return tape.gradient(y, made[0])

    close(step(tf.ones([200])), np.full(200, 4))


@both_modes
def test_strings_slices_and_stopped_gradients_go_through(wrap):
    def f(x):
        slices = tf.IndexedSlices(x, tf.constant([1]), tf.constant([2]))
        body = lambda i, s, text: (i + 1, -s, tf.cond(i > 0, lambda: text + "b", lambda: text))
        return tf.while_loop(lambda i, *_: i < 3, body, (0, slices, tf.constant("a")), back_prop=False)

    _, slices, text = wrap(f)(tf.constant([3.0]))
    close(slices, [0, -3])
    assert text.numpy() == b"abb"
    assert wrap(grad(lambda x: f(x)[1].values))(tf.constant([3.0])) is None


def test_a_custom_gradient_in_a_loop():
    @tf.custom_gradient
    def square(x):
        return x * x, lambda g: g * x * 10

    close(function(grad(lambda x: repeat(2, lambda i, y: square(y), x)))(tf.constant(2.0)), 800)


def test_a_recurrent_gradient_is_native_and_saves_little():
    w = tf.Variable(np.eye(4, dtype=np.float32))

    @function
    def step(xs):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            h = repeat(7, lambda t, h: tf.tanh(xs[t] + h @ w), tf.zeros([2, 4]))
        return tape.gradient(h, [xs, w])

    xs = tf.ones([7, 2, 4])
    assert not tf.explain(step, xs).host_steps
    _, backward = [node for node in step.get_concrete_function(xs).graph.nodes if "While" in node.type]
    types = [node.type for node in backward.attrs["body"].live_nodes()]
    assert types.count("TensorListPopBack") == 3  # t, h and the tanh
    assert "StridedSliceGrad" not in types


TRUE = functools.partial(tf.constant, True)


@pytest.mark.parametrize(
    ("program", "error", "message"),
    [
        (lambda: tf.cond(TRUE(), lambda: 1, lambda: 2.0), TypeError, "dtype"),
        (lambda: tf.cond(TRUE(), lambda: (1,), lambda: [2]), TypeError, "structure"),
        (lambda: tf.cond(TRUE(), lambda: None, lambda: 2), ValueError, "same kind"),
        (lambda: tf.cond(TRUE(), lambda: 1), TypeError, "false_fn"),
        (lambda: repeat(2, lambda i, y: tf.constant(1.0), 1), TypeError, r"loop_vars\[1\]"),
        (lambda: repeat(2, lambda i, y: tf.stack([y, y]), 1), ValueError, "shape_invariants"),
        (lambda: repeat(2, lambda i, y: (y, y), 1), ValueError, "structure"),
        (lambda: tf.switch_case(tf.constant(0), {0: TRUE, 2: TRUE}), ValueError, "gaps"),
        (lambda: tf.case([(TRUE(), TRUE)] * 2, exclusive=True), tf.errors.InvalidArgumentError, "exclusive"),
        (lambda: tf.case([(~TRUE(), TRUE)] * 2), tf.errors.InvalidArgumentError, "no default"),
        (lambda: tf.map_fn(tf.sin, tf.constant(1.0)), ValueError, "first axis"),
        (lambda: tf.TensorArray(tf.float32, 2).write(0, [1.0]).write(1, 1.0), ValueError, "shape"),
    ],
)
def test_errors(program, error, message):
    with pytest.raises(error, match=message):
        function(program)()


@both_modes
def test_case_takes_the_first_true_predicate(wrap):
    f = wrap(lambda x: tf.case([(x > 2, lambda: x * 2), (x > 0, lambda: x * 3)], lambda: -x))
    assert [int(f(tf.constant(x))) for x in (3, 1, -4)] == [6, 3, 4]


@both_modes
def test_a_growing_array(wrap):
    def f(x):
        array = tf.TensorArray(tf.float32, 0, dynamic_size=True)
        array = repeat(
            40, lambda i, a: tf.cond(i % 2 == 0, lambda: a.write(a.size(), x * x), lambda: a), array
        )
        return array.stack()

    close(wrap(f)(tf.constant([1.0, 2.0])), [[1, 4]] * 20)
    close(wrap(grad(f))(tf.constant([1.0, 2.0])), [40, 80])


@both_modes
def test_array_methods(wrap):
    def f(x):
        new = lambda size, **options: tf.TensorArray(tf.float32, size, **options)
        return [
            new(3).unstack(x).gather([2, 2, 0]),
            new(4).scatter([3, 0, 3], x).stack(),
            new(2, infer_shape=False).split(x, [1, 2]).concat(),
        ]

    x = tf.constant([[1.0], [2.0], [3.0]])
    for got, expected in zip(wrap(f)(x), [[3, 3, 1], [2, 0, 0, 3], [1, 2, 3]], strict=True):
        close(got[:, 0], expected)
    close(wrap(grad(f))(x)[:, 0], [2, 2, 4])


def test_an_eager_array_clears_what_is_read_and_passes_through_functions():
    array = tf.TensorArray(tf.float32, 2).write(0, 1.0)
    close(function(lambda a: a.write(1, a.read(0) + 1))(array).stack(), [1, 2])
    close(array.read(0), 1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="clear_after_read"):
        array.read(0)
    with pytest.raises(tf.errors.OutOfRangeError):
        array.write(2, 1.0)


def test_a_list_value_acts_as_a_python_list_and_never_changes():
    choose = random.Random(0).randrange
    versions = [(TensorList(Spec(tf.int64, ())), [])]
    for step in range(300):
        items, model = versions[choose(len(versions))]
        at = choose(300)
        padded = model + [None] * (at + 1 - len(model))
        if step % 3:
            versions.append((items.with_element(at, np.array(step)), [*padded[:at], step, *padded[at + 1 :]]))
        else:
            versions.append((items.resized(at), padded[:at]))
    for items, model in versions:
        assert items.elements() == model == [*map(items.get, range(items.length))]
        doubled = items.plus(TensorList.of(items.held, items.elements()))
        assert doubled.elements() == [item and item * 2 for item in model]


def mixed_program(tf, x):
    def step(i, y):
        y = tf.cond(i > 0, lambda: tf.sin(y) * x[i], lambda: y + 1)
        return tf.switch_case(i, [lambda: y, lambda: repeat(2, lambda j, z: z * y, y, tf)])

    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.scan(lambda a, row: a * row, x, repeat(3, step, x[0], tf))
    return tf.identity(tape.gradient(y, x), name="result")


def test_tensorflow_runs_our_graph(real_tf):
    x = np.linspace(0.1, 0.9, 6, dtype=np.float32).reshape(3, 2)
    concrete = function(lambda x: mixed_program(tf, x)).get_concrete_function(tf.TensorSpec([3, 2]))
    graph = concrete.graph
    graph_def = real_tf.compat.v1.GraphDef.FromString(graph.as_graph_def().SerializeToString())
    load = lambda x: real_tf.graph_util.import_graph_def(
        graph_def, {graph.inputs[0].name: x}, [graph.outputs[0].name]
    )
    theirs = real_tf.compat.v1.wrap_function(load, [real_tf.TensorSpec([3, 2])])
    close(concrete(tf.constant(x)), theirs(real_tf.constant(x))[0].numpy())


def test_a_saved_model_with_control_flow_runs_and_differentiates(real_tf, tmp_path):
    module = real_tf.Module()
    module.w = real_tf.Variable([0.5, 2.0])

    def f(x):
        step = lambda a, row: real_tf.cond(row[0] > 0.3, lambda: a * row * module.w, lambda: a + row)
        y = real_tf.scan(step, x)
        return real_tf.switch_case(real_tf.shape(x)[0], [lambda: y, lambda: y * y])

    module.f = real_tf.function(f, input_signature=[real_tf.TensorSpec([None, 2])], autograph=False)
    real_tf.saved_model.save(module, str(tmp_path))
    x, results = np.linspace(0.1, 0.9, 8, dtype=np.float32).reshape(4, 2), []
    for runtime, model in (real_tf, module), (tf, tf.saved_model.load(str(tmp_path))):
        with runtime.GradientTape() as tape:
            tape.watch(rows := runtime.constant(x))
            y = model.f(rows)
        results.append([y, *tape.gradient(y, [rows, model.w])])
    for theirs, ours in zip(*results, strict=True):
        close(ours, theirs.numpy())


@pytest.mark.full
def test_a_keras_lstm_export(real_tf, tmp_path):
    layers = real_tf.keras.layers
    model = real_tf.keras.Sequential(
        [layers.Input((None, 3)), layers.Bidirectional(layers.LSTM(5, return_sequences=True)), layers.GRU(4)]
    )
    x = np.random.default_rng(0).normal(size=(2, 7, 3)).astype(np.float32)
    expected = model(x).numpy()
    model.export(str(tmp_path), verbose=False)
    close(tf.saved_model.load(str(tmp_path)).serve(tf.constant(x)), expected)
