"""One trace of an array op and its gradient, called on many shapes, agrees with eager execution."""

import numpy as np
import pytest

import rillet as tf

SHAPES = [(6, 8), (9, 20), (4, 4), (3, 5), (2, 2), (1, 7), (7, 1), (1, 1), (0, 3), (3, 0)]
FUNCTIONS = {
    "clamped": lambda x, rows, columns: x[2:5, -4:],
    "backwards": lambda x, rows, columns: x[4::-2, :-6:-1],
    "index": lambda x, rows, columns: x[columns - 3, None],
    "slice": lambda x, rows, columns: tf.slice(x, [rows // 2, 1], [-1, 2]),
    "reshape": lambda x, rows, columns: tf.reshape(x[1:], [-1, 2]),
    "squeeze": lambda x, rows, columns: tf.squeeze(x),
    "broadcast": lambda x, rows, columns: tf.broadcast_to(x, [2, rows, 5]),
    "concat": lambda x, rows, columns: tf.concat([x[2:], x[:1], x], 0),
    "split": lambda x, rows, columns: tf.split(x, [2, -1], 1)[1],
    "tile": lambda x, rows, columns: tf.tile(x[:1], [columns - 1, 2]),
    "pad": lambda x, rows, columns: tf.pad(x[2:], [[1, 0], [0, rows - 1]], constant_values=3),
    "mirror": lambda x, rows, columns: tf.pad(x, [[1, 2], [2, 1]], "REFLECT"),
    "gather": lambda x, rows, columns: tf.gather(x, [2, 0, 2], axis=1),
    "segments": lambda x, rows, columns: tf.math.unsorted_segment_sum(x, tf.range(rows) // 2 - 1, 3),
    "eye": lambda x, rows, columns: x * tf.eye(rows, columns),
}


def outcome(function, x):
    try:
        return [result.numpy().tolist() for result in function(x)]
    except tf.errors.InvalidArgumentError:
        return "refused"


@pytest.mark.full
@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_agrees_with_eager(name, monkeypatch):
    monkeypatch.setattr("rillet._src.compiler.executable.STATIC_SHAPES", 0)

    def value_and_gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = FUNCTIONS[name](x, *tf.unstack(tf.shape(x)))
        return y, tape.gradient(y, x, output_gradients=y)

    compiled = tf.function(value_and_gradient, input_signature=[tf.TensorSpec([None, None])])
    for shape in SHAPES:
        x = tf.constant(np.arange(np.prod(shape), dtype=np.float32).reshape(shape))
        assert outcome(compiled, x) == outcome(value_and_gradient, x), shape
