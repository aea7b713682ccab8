"""A case's first and second derivatives in every mix of modes, against finite differences in float64."""

import functools

import numpy as np

import rillet as tf
from op_table.cases import generator

STEP = 1e-6
TOLERANCES = {8: (1e-5, 1e-6), 4: (1e-3, 1e-3), 2: (3e-2, 3e-2)}
"""Relative and absolute, by the bytes of the narrowest float that a case insists on."""
STOPPED_ON_PURPOSE = {"stop_gradient"}


def reverse(f, position):
    def derivative(*point):
        with tf.GradientTape() as tape:
            tape.watch(point[position])
            y = f(*point)
        return tape.gradient(y, point[position], unconnected_gradients="zero")

    return derivative


def forward(f, position):
    def derivative(*point):
        with tf.autodiff.ForwardAccumulator(point[position], np.float64(1)) as accumulator:
            y = f(*point)
        return accumulator.jvp(y, "zero")

    return derivative


def is_inexact(x):
    return x.dtype.is_floating or x.dtype.is_complex


class Plane:
    """A scalar made of a case's outputs, over a random plane through a point near its inputs.

    The point is off the ties, zeros and infinities that cases like, where no difference exists. The scalar is
    not linear in the outputs, so second derivatives pass through the backward function of a linear op too.
    """

    def __init__(self, case, function):
        self._case, self._function = case, function
        self._random = generator(case.name, "plane")
        self.origin = tf.constant(np.float64(0)), tf.constant(np.float64(0))
        given = [tf.constant(array) for array in case.inputs]
        try:
            self._place([self._widened(x) for x in given])
        except (TypeError, ValueError, tf.errors.InvalidArgumentError):  # the case fixes a narrower dtype
            self._place(given)

    @staticmethod
    def _widened(x):
        return tf.cast(x, tf.complex128 if x.dtype.is_complex else tf.float64) if is_inexact(x) else x

    def _noise(self, like):
        real, imaginary = self._random.standard_normal((2, *like.shape))
        return np.asarray(real + 1j * imaginary if like.dtype.is_complex else real)

    def _place(self, inputs):
        self._inputs, self._moved = inputs, {}
        for at, x in enumerate(inputs):
            if is_inexact(x):
                values = np.asarray(self._widened(x).numpy())
                values = np.where(np.abs(values) < 30, values, self._noise(x))
                centre = values + 0.03 * self._noise(x)
                self._moved[at] = [tf.constant(array) for array in (centre, self._noise(x), self._noise(x))]
        outputs = self._outputs(*self.origin)
        self._bytes = min(x.dtype.real_dtype.size for x in (*filter(is_inexact, inputs), *outputs))
        self._weights = []
        for y in outputs:
            size = np.abs(self._widened(y).numpy())
            usable = size < 1e100
            self._weights.append(
                (usable, np.where(usable, self._noise(y) / (1 + np.where(usable, size, 0)), 0))
            )

    def _outputs(self, s, t):
        inputs = list(self._inputs)
        for at, (centre, first, second) in self._moved.items():
            moved = centre + tf.cast(s, centre.dtype) * first + tf.cast(t, centre.dtype) * second
            inputs[at] = tf.cast(moved, inputs[at].dtype)
        return [*filter(is_inexact, self._function(*inputs))]

    def height(self, s, t):
        total = tf.zeros([], tf.float64)
        for y, (usable, weights) in zip(self._outputs(s, t), self._weights, strict=True):
            terms = tf.cast(tf.where(usable, self._widened(y), 0) * weights, tf.float64)
            total += tf.reduce_sum(terms + terms * terms)
        return total

    def derivatives(self, s, t):
        """By the order of the derivative, then by the modes."""
        modes = reverse, forward
        return [
            {inner.__name__: inner(self.height, 0)(s, t) for inner in modes},
            {
                f"{outer.__name__} over {inner.__name__}": outer(inner(self.height, 0), 1)(s, t)
                for outer in modes
                for inner in modes
            },
        ]

    @functools.cached_property
    def _expected(self):
        """The second is a difference of first derivatives, which are themselves checked."""
        slope = reverse(self.height, 0)
        if self._bytes < 8 or self._case.name in STOPPED_ON_PURPOSE:
            # Differences cannot tell. The other modes must agree with the tape, which TensorFlow checks.
            return [float(slope(*self.origin)), float(reverse(slope, 1)(*self.origin))]
        zero, step = self.origin[0], tf.constant(np.float64(STEP))
        pairs = [(self.height(step, zero), self.height(-step, zero)), (slope(zero, step), slope(zero, -step))]
        return [float(after - before) / (2 * STEP) for after, before in pairs]

    def check(self, derivatives):
        rtol, atol = TOLERANCES[self._bytes]
        for found, expected in zip(derivatives, self._expected, strict=True):
            for mode, value in found.items():
                np.testing.assert_allclose(value.numpy(), expected, rtol, atol, equal_nan=False, err_msg=mode)
