"""Random programs with loops, branches and variables agree eagerly, compiled and in TensorFlow."""

import random

import numpy as np
import pytest

import rillet

WIDTH, ROWS = 3, 4


class Program:
    """Generates closures of (tf, state, values, counters), where `values` is a list of vectors."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.run = self.block(depth=2, length=4)

    def pick(self):
        number = self.random.randrange(100)
        return lambda items: items[-1 - number % min(len(items), 4)]

    def block(self, depth, length):
        kinds = [self.arithmetic, self.arithmetic, self.row, self.read, self.update]
        kinds += [self.loop, self.loop, self.branch, self.switch, self.scan] if depth else []
        steps = [self.random.choice(kinds)(depth - 1) for _ in range(length)]

        def run(tf, state, values, counters):
            values = list(values)
            for step in steps:
                values.append(step(tf, state, values, counters))
            return tf.tanh(values[-1] + 0.5 * values[-2]) + 0.25 * values[-length]

        return run

    def arithmetic(self, depth):
        a, b = self.pick(), self.pick()
        formula = self.random.choice(
            [
                lambda tf, x, y: tf.sin(x) * y,
                lambda tf, x, y: tf.tanh(x - 0.5 * y),
                lambda tf, x, y: tf.sigmoid(x) * tf.reduce_mean(y),
            ]
        )
        return lambda tf, state, values, counters: formula(tf, a(values), b(values))

    def row(self, depth):
        a, counter, offset = self.pick(), self.pick(), self.random.choice([0, -ROWS])
        return lambda tf, state, values, counters: (
            state["rows"][counter(counters) % ROWS + offset] * a(values)
        )

    def read(self, depth):
        a, name = self.pick(), self.random.choice(["weight", "weight", "tally"])
        return lambda tf, state, values, counters: a(values) * tf.cos(state[name])

    def update(self, depth):
        a = self.pick()

        def run(tf, state, values, counters):
            state["tally"].assign_add(0.125 * tf.stop_gradient(a(values)))
            return a(values) * 0.75

        return run

    def loop(self, depth):
        a, b, body = self.pick(), self.pick(), self.block(depth, 2)
        trips, from_data = self.random.randrange(4), self.random.random() < 0.5

        def run(tf, state, values, counters):
            limit = state["trips"] if from_data else trips
            step = lambda i, x, y: (i + 1, body(tf, state, [*values, y, x], [*counters, i]), x)
            _, x, y = tf.while_loop(lambda i, x, y: i < limit, step, (tf.constant(0), a(values), b(values)))
            return x - 0.5 * y

        return run

    def branch(self, depth):
        a, first, second = self.pick(), self.block(depth, 2), self.block(depth, 1)
        return lambda tf, *rest: tf.cond(
            tf.reduce_sum(a(rest[1])) > 0.01, lambda: first(tf, *rest), lambda: second(tf, *rest)
        )

    def switch(self, depth):
        counter, blocks = self.pick(), [self.block(depth, 1) for _ in range(3)]
        return lambda tf, *rest: tf.switch_case(counter(rest[2]), [lambda b=b: b(tf, *rest) for b in blocks])

    def scan(self, depth):
        a, body = self.pick(), self.block(depth, 1)

        def run(tf, state, values, counters):
            step = lambda total, row: body(tf, state, [*values, row, total], counters)
            return tf.reduce_mean(tf.scan(step, state["rows"], a(values)), 0)

        return run


def outcome(tf, program, seed, mode):
    generator = np.random.default_rng(seed)
    x, rows = (tf.constant(generator.normal(size=shape)) for shape in (WIDTH, (ROWS, WIDTH)))
    weight, tally = tf.Variable(generator.normal(size=WIDTH)), tf.Variable(np.zeros(WIDTH), trainable=False)
    compiled = lambda function: tf.function(function, autograph=False)

    def forward(x, rows, trips):
        state = {"rows": rows, "trips": trips, "weight": weight, "tally": tally}
        return program.run(tf, state, [tf.cos(x), x], [trips])

    def step(x, rows, trips):
        with tf.GradientTape() as tape:
            tape.watch([x, rows])
            y = (compiled(forward) if mode == "tape outside" else forward)(x, rows, trips)
        gradients = tape.gradient(y, [x, rows, weight], unconnected_gradients="zero")
        return [y, *map(tf.convert_to_tensor, gradients)]

    results = (compiled(step) if mode == "compiled" else step)(x, rows, tf.constant(1 + seed % 3))
    return [value.numpy() for value in (*results, tally)]


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 4)) for seed in range(60)]
)
def test_values_gradients_and_variables_agree(real_tf, seed):
    program = Program(seed)
    expected = outcome(real_tf, program, seed, "eager")
    for mode in "eager", "compiled", "tape outside":
        for got, wanted in zip(outcome(rillet, program, seed, mode), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-8, atol=1e-10, err_msg=mode)
