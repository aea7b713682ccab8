"""Custom and registered gradients, `tf.gradients`, the checker, and guards by `tf.where`."""

import functools
import gc
import itertools
import weakref

import numpy as np
import pytest

import rillet as tf
from autodiff_modes import both_ways, close, compiled, derivatives, forward, reverse
from rillet._src.api.gradient_checker import numeric_gradient
from rillet._src.core import table


@tf.custom_gradient
def steep_square(x):
    """Its gradient is that of x ** 3, through a value that only the gradient uses."""
    slope = 3 * x * x
    return x * x, lambda upstream: upstream * slope


@derivatives(1)
def test_custom_gradient_replaces_the_true_one(derive):
    close(derive(lambda x: 2 * steep_square(x + 1))(tf.constant([1.0, 2.0])), [24, 54])


@derivatives(2)
def test_its_gradient_function_is_differentiated(derive):
    close(derive(steep_square)(tf.constant(2.0)), 12)


@derivatives(3)
def test_a_gradient_function_may_call_its_own_function(derive):
    @tf.custom_gradient
    def fast_exp(x):
        return tf.exp(x), lambda upstream: upstream * 2 * fast_exp(x)

    close(derive(fast_exp)(tf.constant(1.0)), 8 * np.e)


@derivatives(1)
def test_it_may_wrap_an_op_without_a_derivative(derive):
    @tf.custom_gradient
    def wrapped(x):
        rest = tf.truncatemod(x, 2.0)
        return rest, lambda upstream: upstream * rest

    close(derive(wrapped)(tf.constant(3.5)), 1.5)


@derivatives(1)
def test_it_may_close_over_outer_tensors(derive):
    captured = tf.constant(5.0)

    def f(x):
        outer = x + 1
        return compiled(tf.custom_gradient(lambda y: (y, lambda upstream: upstream * outer * captured)))(x)

    close(derive(f)(tf.constant(2.0)), 15)


def test_it_compiles_natively_and_exports(real_tf):
    v, x = tf.Variable(2.0), tf.constant([1.0, 2.0])
    f = tf.custom_gradient(lambda x: (x * v, lambda g, variables: (g * v, [tf.reduce_sum(g)])))
    for function in compiled(f), compiled(reverse(f)):
        plan = tf.explain(function, x)
        assert plan.kernels and not plan.host_steps
    graph = compiled(steep_square).get_concrete_function(x).graph
    graph_def = real_tf.compat.v1.GraphDef.FromString(graph.as_graph_def().SerializeToString())
    names = graph.inputs[0].name, graph.outputs[0].name
    run = real_tf.function(lambda x: real_tf.graph_util.import_graph_def(graph_def, {names[0]: x}, names[1:]))
    assert run(real_tf.constant([1.0, 2.0]))[0].numpy().tolist() == [1, 4]


@both_ways
@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["plain", "call"])
def test_variables_methods_nests_and_unused_results(run, wrap):
    class Layer:
        weight, frozen, passed = tf.Variable([2.0, 3.0]), tf.Variable(1.0, trainable=False), tf.Variable(7.0)

        @tf.custom_gradient
        def apply(self, pair, power, passed, shift=0.0):
            def grad(of_count, of_unused, of_y, variables):
                assert [variable.ref() for variable in variables] == [self.weight.ref()]
                return ({"a": of_y * 10 + of_unused, "b": None}, None, 4.0), [of_y * self.weight]

            y = pair["a"] ** power * self.weight * self.frozen * passed + pair["b"] + shift
            return {"count": tf.size(y), "unused": y * 2, "y": y}, grad

    layer = Layer()
    apply = wrap(lambda a, b: layer.apply({"a": a, "b": b}, 2, layer.passed, shift=1.0)["y"])

    def gradients(a, b):
        with tf.GradientTape() as tape:
            tape.watch([a, b])
            y = apply(a, b)
        return tape.gradient(y, [a, b, layer.weight, layer.passed])

    of_a, of_b, of_weight, of_passed = run(gradients)(tf.ones([2]), tf.ones([2]))
    assert of_b is None
    close(of_a, [10, 10])
    close(of_weight, [2, 3])
    close(of_passed, 4)


@derivatives(1)
def test_wrong_gradients_are_broadcast_or_refused(derive):
    def slope(grad):
        return derive(tf.custom_gradient(lambda x: (x * 1, grad)))(tf.ones([2, 3]))

    assert slope(lambda g: tf.reduce_sum(g, 0)).shape == (2, 3)
    for grad, message in [
        (lambda g: tf.ones([4]), "broadcast"),
        (lambda g: g[None], "broadcast"),
        (lambda g: (g, g), "one gradient per argument"),
        (lambda g: tf.cast(g, tf.float64), "dtype"),
    ]:
        with pytest.raises(ValueError, match=message):
            slope(grad)


@both_ways
def test_malformed_custom_gradients(run):
    v, x = tf.Variable(1.0), tf.constant(1.0)
    with pytest.raises(TypeError, match="`variables`"):
        run(tf.custom_gradient(lambda x: (x * v, lambda g: g)))(x)
    with pytest.raises(TypeError, match="gradient function"):
        run(tf.custom_gradient(lambda x: x))(x)
    with pytest.raises(ValueError, match="per variable"):
        run(reverse(tf.custom_gradient(lambda x: (x * v, lambda g, variables: (g, [])))))(x)
    close(run(tf.custom_gradient(lambda x: (x + 1, lambda g: 1 / 0)))(x), 2)  # nobody asks for the gradient


@derivatives(1)
def test_it_survives_vectorizing(derive):
    scaled = tf.custom_gradient(lambda row, shared: (row, lambda g: (g * shared, g * row)))

    def f(x):
        rows = tf.constant([1.0, 2.0, 3.0]) * x
        return tf.reduce_sum(tf.vectorized_map(lambda row: scaled(row, x), rows))

    close(derive(f)(tf.constant(2.0)), 24)


@derivatives(1)
def test_it_survives_loops_and_branches(derive):
    def f(x):
        step = lambda i, y: (i + 1, tf.cond(i > 0, lambda: steep_square(y), lambda: y))
        return tf.while_loop(lambda i, y: i < 3, step, (tf.constant(0), x))[1]

    close(derive(f)(tf.constant(2.0)), 12 * 48)


@derivatives(1)
def test_grad_pass_through(derive):
    v = tf.Variable(0.0)
    close(derive(lambda x: tf.grad_pass_through(tf.round)(x) ** 2)(tf.constant(2.4)), 4)
    close(derive(lambda x: tf.grad_pass_through(v.assign)(x * 3))(tf.constant(2.0)), 3)
    close(v, 6)


@derivatives(2)
def test_recompute_grad_follows_arguments_and_closures(derive):
    def f(x):
        return tf.recompute_grad(lambda a, b, power: (a * b * x) ** power)(x, x, power=2)

    close(derive(f)(tf.constant(2.0)), 30 * 16)


@both_ways
def test_recompute_grad_of_variables(run):
    v = tf.Variable([2.0, 3.0])

    def gradient(x):
        with tf.GradientTape() as tape:
            y, same = tf.recompute_grad(lambda x: (compiled(lambda: x * v * v)(), x))(x)
        return tape.gradient([y, same], v)

    close(run(gradient)(tf.constant(5.0)), [20, 30])


def test_recompute_grad_keeps_no_intermediates():
    x, made = tf.constant(1.0), []

    def f(x):
        hidden = tf.exp(x)
        made.append(weakref.ref(hidden))
        return tf.sin(hidden)

    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.recompute_grad(f)(x)
    assert made[0]() is None
    close(tape.gradient(y, x), np.e * np.cos(np.e))


def test_saved_custom_gradients(real_tf, tmp_path):
    class Model(real_tf.Module):
        def __init__(self):
            self.weight = real_tf.Variable([2.0, 3.0])

        @real_tf.function(input_signature=[real_tf.TensorSpec([None])])
        def __call__(self, Input):
            @real_tf.custom_gradient
            def odd(x):
                only_for_gradient = real_tf.sin(x)

                def grad(first, second, variables):
                    return first * only_for_gradient * self.weight + second * Input, [first * x * 10]

                return (x * self.weight, real_tf.floor(x)), grad

            first, second = odd(Input * Input)
            return first * first + second

    def observed(runtime):
        model, x = runtime.saved_model.load(str(tmp_path)), runtime.constant([0.5, 1.5])
        with runtime.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        return [gradient.numpy() for gradient in tape.gradient(y, [x, model.weight])]

    real_tf.saved_model.save(Model(), str(tmp_path))
    expected = observed(real_tf)
    np.testing.assert_allclose(observed(tf), expected, rtol=1e-5)
    model, x = tf.saved_model.load(tmp_path), tf.constant([0.5, 1.5])
    close(forward(model)(x), expected[0])
    close(compiled(reverse(model))(x), expected[0])
    assert not tf.explain(model, x).host_steps

    real_tf.saved_model.save(
        Model(), str(tmp_path), options=real_tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    )
    with pytest.raises(LookupError, match="custom_gradient"):
        observed(tf)


# The registry


@pytest.fixture
def registry():
    before = dict(table.registered_gradients)
    yield
    table.registered_gradients.clear()
    table.registered_gradients.update(before)


@derivatives(1)
def test_a_registered_gradient_serves_an_op_without_one(derive, registry):
    def f(x):
        return tf.truncatemod(x, 2.0)

    with pytest.raises(LookupError, match="TruncateMod"):
        derive(f)(tf.constant(5.0))

    @tf.RegisterGradient("TruncateMod")
    def _(op, upstream):
        assert (op.type, op.get_attr("T")) == ("TruncateMod", tf.float32)
        return upstream * op.inputs[0] * op.outputs[0], None

    close(derive(f)(tf.constant(5.5)), 8.25)


def test_no_gradient_and_duplicates(registry):
    tf.no_gradient("Mod")
    assert reverse(lambda x: tf.raw_ops.Mod(x=x, y=x))(tf.constant(1.0)) is None
    assert forward(lambda x: tf.raw_ops.Mod(x=x, y=x))(tf.constant(1.0)) is None
    for name in "Mod", "Mul", "Floor", "FusedBatchNormV3":
        with pytest.raises(KeyError, match=name):
            tf.RegisterGradient(name)(lambda op, upstream: upstream)
    with pytest.raises(TypeError):
        tf.no_gradient(3)


def test_a_saved_node_may_name_a_registered_gradient(registry):
    graph = compiled(tf.sin).get_concrete_function(tf.TensorSpec([])).graph
    graph_def = graph.as_graph_def()
    next(node for node in graph_def.node if node.op == "Sin").attr["_gradient_op_type"].s = b"Tripled"
    f = compiled(
        lambda x: tf.import_graph_def(graph_def, {graph.inputs[0].name: x}, [graph.outputs[0].name])[0]
    )
    with pytest.raises(LookupError, match="Tripled"):
        reverse(f)(tf.constant(1.0))
    tf.RegisterGradient("Tripled")(lambda op, upstream: upstream * 3)
    close(reverse(f)(tf.constant(1.0)), 3)


# tf.gradients and tf.hessians


def test_gradients_of_a_graph():
    v, calls, captured = tf.Variable(3.0), tf.Variable(0), tf.constant(2.0)

    @compiled
    def inner(x):
        calls.assign_add(1)
        return x * x * v

    @compiled
    def f(a):
        b = 2 * a
        y = inner(a + b) * captured
        v.assign(100.0)
        first = tf.gradients(y, [a, b, v, captured])
        stopped = tf.gradients([y, b], [a, b], grad_ys=[None, 10.0], stop_gradients=b)
        unconnected = tf.gradients(b, v) + tf.gradients(b, v, unconnected_gradients="zero")
        return y, first, stopped, tf.gradients(first[0], a), unconnected

    results = tf.nest.map_structure(lambda y: y if y is None else float(y), f(tf.constant(1.0)))
    assert results == (54, [108, 36, 18, 27], [36, 46], [108], [None, 0])
    assert int(calls) == 1
    with pytest.raises(RuntimeError, match="GradientTape"):
        tf.gradients(captured, captured)


@derivatives(1)
def test_graph_gradients_are_differentiable(derive):
    close(derive(compiled(lambda x: tf.gradients(steep_square(x), x)[0]))(tf.constant(2.0)), 12)


def test_hessians():
    f = compiled(lambda x, y: tf.hessians(tf.reduce_sum(x) ** 3 + y, [x, y]))
    of_x, of_y = f(tf.ones([2, 3]), tf.ones([2]))
    close(of_x, np.full((2, 3, 2, 3), 72))
    close(of_y, np.zeros((2, 2)))


# The checker


def test_compute_gradient_matches_tensorflow(real_tf):
    a, z = np.arange(6, dtype=np.float32).reshape(2, 3) / 4, np.array([1 + 2j, 3j])
    for function, inputs in [
        (lambda tf, a, b, unused: tf.matmul(a, b) ** 3, [a, a.T[:, :1], np.float32(1)]),
        (lambda tf, z: z * z, [z]),
        (lambda tf, a: tf.gather(a, [1, 1]), [a]),
        (lambda tf, a: a * 2, [a[:0]]),
    ]:
        ours, theirs = (
            runtime.test.compute_gradient(lambda *xs, r=runtime, f=function: f(r, *xs), inputs)
            for runtime in (tf, real_tf)
        )
        for mine, other in zip(tf.nest.flatten(ours), tf.nest.flatten(theirs), strict=True):
            assert (mine.shape, mine.dtype) == (other.shape, other.dtype)
            np.testing.assert_allclose(mine, other, atol=2e-3)
    with pytest.raises(ValueError, match="list"):
        tf.test.compute_gradient(tf.sin, tf.constant(1.0))


@both_ways
def test_numeric_gradient_of_the_summed_output(run):
    f = run(lambda a, b: (a * b, b * b))
    close(numeric_gradient(f, [np.array([[1.0], [2.0]]), np.array([3.0, 4.0])], 1), [9, 11])


# The branch that tf.where rejects

GUARDED = {
    "sqrt": tf.sqrt,
    "rsqrt": tf.math.rsqrt,
    "entropy": lambda x: x * tf.math.log(x),
    "quotient": lambda x: tf.sin(x) / x + 1 / x,
    "power": lambda x: x**1.5 + x**x + 2 ** tf.sqrt(x),
    "overflow": lambda x: tf.math.log1p(tf.exp(-x * 200)) + tf.square(tf.exp(-x * 200)) + x**3,
    "inverses": lambda x: tf.asin(tf.sqrt(x) / 2) + tf.acosh(x + 1) + tf.atanh(1 - x),
    "activations": lambda x: tf.nn.softplus(tf.tanh(tf.sigmoid(tf.nn.elu(tf.math.erf(tf.math.log(x)))))),
    "rows": lambda x: tf.reduce_max(tf.nn.softmax(tf.stack([tf.sqrt(x), x * 3], -1)), -1),
}


@pytest.mark.parametrize("name", GUARDED)
@pytest.mark.parametrize(
    "derive",
    [reverse, forward, lambda f: reverse(reverse(f)), lambda f: forward(reverse(f))],
    ids=["reverse", "forward", "reverse-reverse", "forward-reverse"],
)
@both_ways
def test_a_rejected_branch_puts_no_nan_in_the_gradient(run, derive, name):
    f = GUARDED[name]
    guarded = run(derive(lambda x: tf.where(x > 0, f(x), tf.zeros_like(x))))
    close(guarded(tf.constant([-9.0, 0.0, 0.7])), [0, 0, float(derive(f)(tf.constant(0.7)))], rtol=1e-4)


@derivatives(1)
def test_nan_stays_where_the_upstream_is_not_zero(derive):
    for f in tf.sqrt, lambda x: x * tf.math.log(x), lambda x: tf.tanh(tf.math.log(x)):
        assert np.isnan(derive(f)(tf.constant(-1.0)))
    assert np.isinf(derive(tf.math.log)(tf.constant(0.0)))


@derivatives(2)
def test_a_zero_upstream_still_has_its_derivative(derive):
    for f, slope in (tf.math.log, 1), (lambda x: x * x - 1, 2), (lambda x: (x - 1) / x, 1):
        close(derive(lambda x, f=f: f(x) ** 2)(tf.constant(1.0)), 2 * slope**2)


def test_cross_entropy_gradient_with_labels_that_do_not_sum_to_one(real_tf):
    labels, logits = (
        np.array([[0.0, 0.0, 0.0], [1.0, 1.0, 0.0]]),
        np.array([[0.3, -1.0, 2.0], [1.0, 0.5, 0.0]]),
    )
    ours, theirs = (
        t.test.compute_gradient(t.nn.softmax_cross_entropy_with_logits, [labels, logits])[0]
        for t in (tf, real_tf)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-12)


@both_ways
def test_a_custom_gradient_keeps_nothing_alive(run):
    def train_once():
        v = tf.Variable([1.0] * 11)
        f = tf.custom_gradient(lambda x: (x * v, lambda g, variables: (g * v, [g * x])))
        reverse(run(f))(tf.ones([11]))
        return weakref.ref(v)

    variable = train_once()
    gc.collect()
    assert variable() is None


def test_recompute_grad_saves_memory_in_compiled_code():
    w, x = tf.Variable(np.eye(64, dtype=np.float32)), tf.ones([2048, 64])

    def block(x):
        return functools.reduce(lambda y, _: tf.tanh(y @ w), range(6), x)

    def training(block):
        def gradient(x):
            with tf.GradientTape() as tape:
                y = functools.reduce(lambda y, _: block(y), range(6), x)
            return tape.gradient(y, w)

        return compiled(gradient)

    plain, lean = training(block), training(tf.recompute_grad(block))
    close(lean(x), plain(x).numpy(), rtol=1e-4)
    assert tf.explain(lean, x).arena_bytes < 0.6 * tf.explain(plain, x).arena_bytes


def test_gradients_of_a_loop_and_a_branch():
    steps = tf.Variable(0)

    def body(i, y):
        steps.assign_add(1)
        return i + 1, tf.cond(i > 0, lambda: y * y, lambda: y)

    @compiled
    def f(x):
        y = tf.while_loop(lambda i, y: i < 3, body, (tf.constant(0), x))[1]
        (slope,) = tf.gradients(y, x)
        return [y, slope, *tf.gradients(slope, x)]

    close(f(tf.constant(2.0)), [16, 32, 48])
    assert int(steps) == 3


@both_ways
def test_a_custom_gradient_may_be_sparse(run):
    weights = tf.Variable([[1.0], [2.0], [3.0]])
    rows = tf.custom_gradient(lambda t, at: (tf.gather(t, at), lambda g: (tf.IndexedSlices(g * 2, at), None)))
    with tf.GradientTape() as tape:
        y = run(lambda at: rows(weights, at))(tf.constant([2, 2]))
    gradient = tape.gradient(y, weights)
    assert isinstance(gradient, tf.IndexedSlices)
    close(gradient, [[0], [0], [4]])


@both_ways
def test_a_list_is_differentiable_in_every_mode(run):
    def f(x):
        items = tf.TensorArray(tf.float32, 2, clear_after_read=False).write(0, x * x).write(1, x)
        return items.read(0) * items.read(1) + items.read(0)

    for outer, inner in itertools.product([reverse, forward], repeat=2):
        close(run(outer(inner(f)))(tf.constant(2.0)), 14)
