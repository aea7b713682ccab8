"""Train a small convnet to tell six shapes apart, in noisy pictures that it draws itself."""

import time

import numpy as np

import rillet as tf

SIDE, BATCH, EPOCHS = 24, 50, 6
SHAPES = {
    "disc": lambda x, y: np.hypot(x, y) < 1,
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.85) < 0.2,
    "frame": lambda x, y: abs(np.maximum(abs(x), abs(y)) - 0.75) < 0.2,
    "cross": lambda x, y: (np.minimum(abs(x), abs(y)) < 0.2) & (np.hypot(x, y) < 1),
    "triangle": lambda x, y: (y > -0.5) & (y < 1 - 1.7 * abs(x)),
    "bar": lambda x, y: (abs(x) < 1) & (abs(y) < 0.25),
}
rng = np.random.default_rng(0)


def draw(count):
    """Pictures of the shapes at random places, sizes and angles, and their labels."""
    rows, columns = np.mgrid[:SIDE, :SIDE]
    top, left = rng.uniform(9, SIDE - 9, (2, count, 1, 1))
    radius, angle = rng.uniform(5, 8, (count, 1, 1)), rng.uniform(0, 2 * np.pi, (count, 1, 1))
    points = ((columns - left) + 1j * (rows - top)) * np.exp(1j * angle) / radius
    labels = rng.integers(len(SHAPES), size=count)
    pictures = np.choose(
        labels[:, None, None], [inside(points.real, points.imag) for inside in SHAPES.values()]
    )
    return (pictures + rng.normal(0, 0.25, pictures.shape)).astype("float32")[..., None], labels


def layer(*shape):
    weights = rng.normal(0, (2 / np.prod(shape[:-1])) ** 0.5, shape).astype("float32")
    return tf.Variable(weights), tf.Variable(tf.zeros(shape[-1:]))


convolutions = [layer(3, 3, 1, 16), layer(3, 3, 16, 32), layer(3, 3, 32, 64)]
dense = layer(64, len(SHAPES))
parameters = tf.nest.flatten([convolutions, dense])
velocities = [tf.Variable(tf.zeros_like(parameter)) for parameter in parameters]


def logits(x):
    for filters, bias in convolutions:
        x = tf.nn.max_pool2d(tf.nn.relu(tf.nn.conv2d(x, filters, 1, "SAME") + bias), 2, 2, "VALID")
    return tf.reduce_mean(x, [1, 2]) @ dense[0] + dense[1]


@tf.function
def train_step(pictures, labels, rate):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits(pictures)))
    gradients = tape.gradient(loss, parameters)
    for parameter, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
        velocity.assign(0.9 * velocity + gradient)
        parameter.assign_sub(rate * velocity)
    return loss


@tf.function
def accuracy(pictures, labels):
    return tf.reduce_mean(tf.cast(tf.argmax(logits(pictures), 1) == labels, tf.float32))


def main():
    (pictures, labels), unseen = draw(10_000), draw(1000)
    for epoch in range(EPOCHS):
        rate = tf.constant(0.02 * (1 - epoch / EPOCHS))
        batches = rng.permutation(len(labels)).reshape(-1, BATCH)
        start = time.perf_counter()
        losses = [train_step(pictures[batch], labels[batch], rate) for batch in batches]
        speed = len(labels) / (time.perf_counter() - start)
        print(
            f"epoch {epoch + 1}/{EPOCHS}  loss {np.mean(losses):.3f}  "
            f"accuracy on unseen pictures {float(accuracy(*unseen)):.1%}  {speed:,.0f} pictures/s"
            + (" (compiling included)" if epoch == 0 else "")
        )
    plan = tf.explain(train_step, pictures[:BATCH], labels[:BATCH], rate)
    print(
        f"A training step is {len(plan.kernels)} native kernels and {len(plan.host_steps)} returns to Python."
    )


if __name__ == "__main__":
    main()
