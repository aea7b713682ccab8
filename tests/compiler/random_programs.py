"""Seeded random programs that run on either runtime, at any size of their first axis."""

import numpy as np

EXTENTS = [1, 2, 3, 5, 8, 16, 17, 32, 37, 64, 70]
KINDS = [
    "unary",
    "binary",
    "binary",
    "transpose",
    "reshape",
    "slice",
    "concat",
    "pad",
    "reduce",
    "softmax",
] * 2
KINDS += ["matmul", "matmul", "gram", "conv", "conv", "pool", "gather", "reverse", "norm"]


def _pick(rng, items):
    return items[rng.integers(len(items))]


def _unary(tf, rng, x, values):
    return _pick(rng, [tf.tanh, tf.nn.relu, tf.sigmoid, tf.abs, tf.sin, lambda t: t * 0.5 + 1.0])(x)


def _binary(tf, rng, x, values):
    def fits(y):
        pairs = list(zip(x.dims[::-1], y.dims[::-1], strict=False))
        return len(y.dims) <= len(x.dims) and all(a == b or b == 1 for a, b in pairs)

    y = _pick(rng, [value for value in values if fits(value)])
    return _pick(rng, [tf.add, tf.subtract, tf.maximum, lambda a, b: a * tf.tanh(b)])(x.tensor, y.tensor)


class Value:
    """A tensor, and its extents with -1 for the one that varies."""

    def __init__(self, tensor, dims):
        self.tensor, self.dims = tensor, tuple(dims)


def _step(tf, rng, x, values, weight):
    t, dims, rank = x.tensor, list(x.dims), len(x.dims)
    axis = int(rng.integers(rank)) if rank else 0
    fixed = rank and dims[axis] > 0
    kind = _pick(rng, KINDS)
    if kind == "binary":
        return Value(_binary(tf, rng, x, values), dims)
    if kind == "transpose" and rank > 1:
        order = rng.permutation(rank).tolist()
        return Value(tf.transpose(t, order), [dims[at] for at in order])
    if kind == "reshape" and rank and fixed:
        size = dims[axis]
        if axis and dims[axis - 1] > 0:
            dims[axis - 1 : axis + 1] = [dims[axis - 1] * size]
        elif rank < 4:
            factor = _pick(rng, [n for n in range(1, size + 1) if size % n == 0])
            dims[axis : axis + 1] = factor, size // factor
        return Value(tf.reshape(t, dims), dims) if dims.count(-1) < 2 else x
    if kind == "slice" and fixed:
        window = slice(int(rng.integers(dims[axis])), None, _pick(rng, [1, 1, 2, 3, -1, -2]))
        dims[axis] = len(range(dims[axis])[window])
        return Value(t[(slice(None),) * axis + (window,)], dims)
    if kind == "concat" and fixed and dims[axis] < 100:
        other = _pick(rng, [value for value in values if value.dims == x.dims])
        dims[axis] *= 2
        return Value(tf.concat([t, other.tensor], axis), dims)
    if kind == "pad" and fixed:
        mode = _pick(rng, ["CONSTANT", "SYMMETRIC"])
        ends = rng.integers(0, min(dims[axis], 3) + 1, 2).tolist()
        dims[axis] += sum(ends)
        return Value(tf.pad(t, [ends if at == axis else [0, 0] for at in range(rank)], mode), dims)
    if kind == "reduce" and rank:
        axes, keep = sorted({axis, int(rng.integers(rank))}), bool(rng.integers(2))
        dims = [1 if at in axes else size for at, size in enumerate(dims) if keep or at not in axes]
        return Value(_pick(rng, [tf.reduce_mean, tf.reduce_max])(t, axes, keepdims=keep), dims)
    if kind == "softmax" and rank:
        return Value(tf.nn.softmax(t, axis), dims)
    if kind == "norm" and rank:
        mean, variance = tf.nn.moments(t, [axis], keepdims=True)
        return Value((t - mean) * tf.math.rsqrt(variance + 1.0), dims)
    if kind == "matmul" and rank > 1 and dims[-1] > 0:
        width, swapped = _pick(rng, EXTENTS), bool(rng.integers(2))
        w = weight((width, dims[-1]) if swapped else (dims[-1], width), dims[-1])
        return Value(tf.matmul(t, w, transpose_b=swapped), [*dims[:-1], width])
    if kind == "gram" and rank > 1 and max(dims[-2:]) < 80:
        left = bool(rng.integers(2))
        product = tf.matmul(t, tf.tanh(t), transpose_a=left, transpose_b=not left)
        return Value(tf.tanh(product * 0.02), dims[:-2] + [dims[-1 if left else -2]] * 2)
    if kind in ("conv", "pool") and rank == 4 and min(dims[1:]) > 0:
        side, step = _pick(rng, [1, 2, 3]), _pick(rng, [1, 1, 2])
        dims[1:3] = [-(-size // step) for size in dims[1:3]]
        if kind == "pool":
            return Value(_pick(rng, [tf.nn.max_pool2d, tf.nn.avg_pool2d])(t, side, step, "SAME"), dims)
        width = _pick(rng, EXTENTS)
        w = weight((side, side, dims[3], width), side * side * dims[3])
        return Value(tf.nn.conv2d(t, w, step, "SAME"), [*dims[:3], width])
    if kind == "gather" and fixed:
        indices = rng.integers(0, dims[axis], _pick(rng, EXTENTS[:6]))
        dims[axis] = len(indices)
        return Value(tf.gather(t, indices, axis=axis), dims)
    if kind == "reverse" and rank:
        return Value(tf.reverse(t, [axis]), dims)
    return Value(_unary(tf, rng, t, values), dims)


def input_dims(seed):
    rng = np.random.default_rng([seed, 0])
    rank = int(rng.integers(1, 5))
    return [-1] + [_pick(rng, EXTENTS[:8] if rank == 4 else EXTENTS) for _ in range(rank - 1)]


def program(tf, seed, steps=10):
    """A training step, and the variables that it updates."""
    variables = []

    def run(x):
        rng = np.random.default_rng([seed, 1])
        count = 0

        def weight(shape, fan_in):
            nonlocal count
            initial = rng.standard_normal(shape) / fan_in**0.5
            if count == len(variables):
                with tf.init_scope():
                    variables.append(tf.Variable(tf.cast(initial, x.dtype)))
            count += 1
            return variables[count - 1]

        with tf.GradientTape() as tape:
            tape.watch(x)
            values = [Value(x, input_dims(seed))]
            for _ in range(steps):
                source = values[-1] if rng.random() < 0.7 else _pick(rng, values)
                made = _step(tf, rng, source, values, weight)
                if np.prod([9 if size < 0 else size for size in made.dims]) < 100_000:
                    values.append(made)
            results = [values[-1].tensor, _pick(rng, values).tensor]
            loss = tf.reduce_sum(tf.sin(results[0])) + tf.reduce_mean(tf.square(results[1]))
        *updates, slope = tape.gradient(loss, [*variables, x], unconnected_gradients="zero")
        for variable, update in zip(variables, updates, strict=True):
            variable.assign_sub(1e-3 * tf.convert_to_tensor(update))
        return [*results, tf.convert_to_tensor(slope)]

    return run, variables
