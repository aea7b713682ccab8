"""Eager tensors as Python objects, and what a trace knows of their shapes, against TensorFlow."""

import copy
import operator
import pickle
import random

import numpy as np
import pytest

import rillet
from rillet._src.ops import shapes

VALUES = [
    1,
    0.1,
    True,
    "héllo",
    1 + 2j,
    [],
    [1.5, float("nan")],
    [[1, 2], [3, 4]],
    [b"a", b"b\x00"],
    np.float64(0.1),
    np.float16([0.1, 2]),
    np.arange(2000, dtype=np.int64),
    np.zeros((2, 0), np.uint8),
]
CUBE = np.arange(60, dtype=np.float32).reshape(3, 4, 5)


def outcome(function, *arguments):
    """What a call gives, in a form that compares across the two runtimes."""
    try:
        result = function(*arguments)
    except Exception as error:
        return type(error).__name__
    return repr(result)


@pytest.mark.parametrize("value", VALUES, ids=lambda value: repr(value)[:20])
@pytest.mark.parametrize(
    "use",
    [repr, str, len, list, complex, hash, np.array, operator.methodcaller("numpy")],
    ids=lambda use: getattr(use, "__name__", "numpy"),
)
def test_python_protocols(real_tf, use, value):
    assert outcome(use, rillet.constant(value)) == outcome(use, real_tf.constant(value))


@pytest.mark.parametrize(
    ("value", "form"), [(0.1, ""), (0.1, ".3f"), (7, "03d"), ([1, 2], ""), ([1.0], ".1f")]
)
def test_format(real_tf, value, form):
    assert outcome(format, rillet.constant(value), form) == outcome(format, real_tf.constant(value), form)


@pytest.mark.parametrize("value", [0, 2.5, True, [1], [1, 2], "", "7"])
@pytest.mark.parametrize("kind", [bool, int, float])
def test_python_scalars(real_tf, kind, value):
    assert outcome(kind, rillet.constant(value)) == outcome(kind, real_tf.constant(value))


def random_keys(count):
    source = random.Random(0)

    def bound():
        return source.choice([None, None, *range(-7, 8)])

    def item():
        part = slice(bound(), bound(), source.choice([None, None, 1, 2, 3, -1, -2]))
        return source.choice([part, part, part, source.randrange(-4, 4), None, ...])

    return [tuple(item() for _ in range(source.randrange(5))) for _ in range(count)]


def test_random_indices_agree_with_and_without_a_tape(real_tf):
    ours, theirs = rillet.constant(CUBE), real_tf.constant(CUBE)
    for key in random_keys(400):
        expected = outcome(operator.getitem, theirs, key)
        assert outcome(operator.getitem, ours, key) == expected, key
        with rillet.GradientTape():
            assert outcome(operator.getitem, ours, key) == expected, key


def traced_shape(tf, function, *shapes):
    found = []
    record = tf.function(lambda *inputs: found.append(function(tf, *inputs).shape), autograph=False)
    record.get_concrete_function(*(tf.TensorSpec(shape) for shape in shapes))
    return found[0]


def test_random_indices_have_tensorflows_static_shapes(real_tf):
    for key in random_keys(60):
        results = [
            outcome(traced_shape, tf, lambda tf, x, key=key: x[key], [3, None, 5]) for tf in (rillet, real_tf)
        ]
        assert results[0] == results[1], key


@pytest.mark.parametrize(
    "key",
    [
        lambda tf: 1.0,
        lambda tf: "a",
        lambda tf: [0, 1],
        lambda tf: ([0, 1], 0),
        lambda tf: np.int64(1),
        lambda tf: np.array(1),
        lambda tf: np.array([0, 1]),
        lambda tf: np.array([True, False, True]),
        lambda tf: np.array([True, False]),
        lambda tf: True,
        lambda tf: slice(0.5, None),
        lambda tf: slice(None, 2**40),
        lambda tf: tf.constant(1, tf.int64),
        lambda tf: tf.constant(1.0),
        lambda tf: tf.constant([1]),
        lambda tf: tf.Variable(1),
        lambda tf: (0, slice(tf.constant(1), tf.constant(-1))),
    ],
)
def test_kinds_of_index(real_tf, key):
    ours, theirs = (outcome(operator.getitem, tf.constant(CUBE), key(tf)) for tf in (rillet, real_tf))
    assert ours == theirs


def test_a_bad_index_names_the_op_and_the_range():
    with pytest.raises(rillet.errors.InvalidArgumentError, match=r"StridedSlice.*\[-4, 4\).*axis 1, got 4"):
        rillet.constant(CUBE)[0, 4]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda tf, x: tf.reshape(x, [tf.shape(x)[0], 24]), [None, 24]),
        (lambda tf, x: tf.reshape(x, tf.concat([tf.shape(x)[:-1], [2, 3]], 0)), [None, 4, 2, 3]),
        (lambda tf, x: tf.reshape(x, tf.gather(tf.shape(x), [2, 0, 1])), [6, None, 4]),
        (lambda tf, x: tf.zeros(tf.unstack(tf.shape(x))[::-1]), [6, 4, None]),
        (lambda tf, x: tf.zeros_like(x), [None, 4, 6]),
        (lambda tf, x: tf.tile(x, [2, tf.shape(x)[2], 1]), [None, 24, 6]),
        (lambda tf, x: tf.pad(x, [[0, 0], [0, tf.shape(x)[0]], [1, 1]]), [None, None, 8]),
        (lambda tf, x: tf.range(tf.shape(x)[1]), [4]),
        (lambda tf, x: tf.split(x, [2, -1], 2)[1], [None, 4, 4]),
    ],
)
def test_partly_known_shapes_pass_through_tensors(function, expected):
    assert traced_shape(rillet, function, [None, 4, 6]).as_list() == expected


@pytest.mark.parametrize(
    ("gradient", "like", "expected"),
    [
        ([2, 3], [2, 3], []),
        ([None, 3], [3], ["Sum"]),
        ([None, None], [1, 3], ["Sum"]),
        ([None, 2, 3], [2, 1], ["Sum", "Reshape"]),
        ([None, 3], [None, 3], ["Shape", "Shape", "BroadcastGradientArgs", "Sum", "Shape", "Reshape"]),
    ],
)
def test_undoing_a_broadcast_emits_only_what_the_shapes_require(gradient, like, expected):
    concrete = rillet.function(shapes.sum_to).get_concrete_function(*map(rillet.TensorSpec, (gradient, like)))
    ops = [node.type for node in concrete.graph.live_nodes()]
    assert [op for op in ops if op not in ("Const", "Identity")] == expected


def test_static_values():
    def check(x):
        assert rillet.get_static_value(rillet.shape(x)[1] * 2) == 8
        assert rillet.get_static_value(rillet.shape(x)) is None
        assert rillet.get_static_value(rillet.shape(x), partial=True).tolist() == [None, 4]
        assert rillet.get_static_value(x) is None

    rillet.function(check).get_concrete_function(rillet.TensorSpec([None, 4]))
    assert rillet.get_static_value(rillet.constant([1, 2])).tolist() == [1, 2]
    assert rillet.get_static_value(rillet.Variable(1)) is None


def test_numpy_functions_and_operators_take_tensors():
    x = rillet.constant(CUBE)
    assert np.sum(x) == CUBE.sum()
    assert np.asarray(x, np.int64).dtype == np.int64
    assert isinstance(CUBE + x, rillet.Tensor)
    np.testing.assert_array_equal(np.stack([x, x]), [CUBE, CUBE])
    assert [10, 11, 12][rillet.constant(2)] == 12


@pytest.mark.parametrize("make", [rillet.constant, rillet.convert_to_tensor, rillet.identity, rillet.squeeze])
def test_no_array_can_change_a_tensor(make):
    source = CUBE.copy()
    x = make(source)
    source[...] = -1
    for array in (x.numpy(), np.asarray(x), x[1].numpy(), rillet.get_static_value(x)):
        array[...] = -1
    with pytest.raises(TypeError):
        x[0] = 1
    np.testing.assert_array_equal(x, CUBE)


def test_a_view_of_a_variable_keeps_its_value():
    variable = rillet.Variable(CUBE)
    views = variable[1], rillet.reshape(variable, [3, 20])[1], rillet.gather(variable, 1)
    variable.assign_add(np.ones_like(CUBE))
    for view in views:
        np.testing.assert_array_equal(view.numpy().ravel(), CUBE[1].ravel())


@pytest.mark.parametrize("value", VALUES, ids=lambda value: repr(value)[:20])
def test_pickling_and_copying(value):
    x = rillet.constant(value)
    for clone in (pickle.loads(pickle.dumps(x)), copy.copy(x), copy.deepcopy(x)):
        assert clone.dtype is x.dtype
        assert repr(clone) == repr(x)


def test_references_are_keys():
    x, y = rillet.constant(1), rillet.constant(1)
    assert {x.ref(): "x", y.ref(): "y"}[x.ref()] == "x"
    assert x.ref().deref() is x


@pytest.mark.parametrize("make", [rillet.zeros, rillet.ones, lambda shape: rillet.broadcast_to(1, shape)])
def test_an_absurd_shape_is_an_error(make):
    with pytest.raises(rillet.errors.ResourceExhaustedError):
        make([2**28, 2**28])
    with pytest.raises(rillet.errors.InvalidArgumentError):
        make([2**30] * 3)


def test_the_gradient_of_gathered_rows_is_sparse(real_tf):
    def gradient(tf):
        x = tf.constant(CUBE)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.gather(x, [[2, 0], [2, 2]])
        slices = tape.gradient(y, x)
        assert isinstance(slices, tf.IndexedSlices)
        assert tf.is_tensor(slices)
        parts = tf.nest.flatten(slices, expand_composites=True)
        return repr(
            (parts, slices.shape, slices.dtype, tf.convert_to_tensor(-slices), str(tf.identity(slices)))
        )

    assert gradient(rillet) == gradient(real_tf)


def test_the_value_of_a_border_has_a_gradient():
    value = rillet.constant(2.0)
    with rillet.GradientTape() as tape:
        tape.watch(value)
        padded = rillet.pad(rillet.ones([2, 3]), [[1, 0], [0, 1]], constant_values=value)
    assert float(tape.gradient(padded, value)) == 6
