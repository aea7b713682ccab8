"""Errors and warnings point at the user's program."""

import linecache

import pytest

import rillet as tf
from rillet._src.core.locations import located


def source_of(node):
    return linecache.getline(*node.origin).strip()


def model(x):
    y = tf.sin(x)
    return y * x


def test_gradient_and_replayed_nodes_keep_their_line():
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.function(model)(x)
        return tape.gradient(y, x)

    nodes = tf.function(gradient).get_concrete_function(tf.TensorSpec([])).graph.get_operations()
    assert [source_of(node) for node in nodes if node.type in ("Sin", "Cos")] == ["y = tf.sin(x)"] * 2


def test_an_error_keeps_its_first_location():
    node = tf.function(model).get_concrete_function(tf.TensorSpec([])).graph.get_operations()[1]
    error = located(located(tf.errors.InvalidArgumentError(None, None, "bad"), node.origin), (__file__, 1))
    assert error.message.startswith("bad\n")
    assert error.message.endswith(f'File "{__file__}", line {node.origin[1]}\n    y = tf.sin(x)')


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (lambda n: (tf.ones([2]), {"rate": n}), "options['rate']: 3 -> 4"),
        (lambda n: (tf.ones([n]), {}), "x: float32 tensor of shape (3,) -> float32 tensor of shape (4,)"),
        (lambda n: (1, [0] * n), "options[3]: absent -> 0"),
    ],
)
def test_the_retrace_warning_says_what_changed(caplog, arguments, expected):
    f = tf.function(lambda x, options: x)
    for n in range(12):
        f(*arguments(n))
    (message,) = caplog.messages
    assert [line for line in message.splitlines() if " -> " in line] == [f"  {expected}"]
    assert "f(*arguments(n))" in message


def test_a_compiled_failure_shows_the_line_inside_a_loop():
    @tf.function
    def total(table, n):
        result = 0.0
        for i in tf.range(n):
            result += tf.gather(table, i)
        return result

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"result \+= tf.gather\(table, i\)"):
        total(tf.ones([3]), tf.constant(4))
