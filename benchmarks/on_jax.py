"""The workloads in JAX."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from workloads import CLIP_NORM, HEADS, ODE_DT, OWN_GRADIENTS, RATE, Entry

jax.config.update("jax_cpu_enable_async_dispatch", False)  # faster when every result is read


def cross_entropy(logits, y):
    return -jnp.mean(jnp.take_along_axis(jax.nn.log_softmax(logits), y[..., None], -1))


def stack(p, x, activation):
    for w, b in zip(p[:-2:2], p[1:-2:2], strict=True):
        x = activation(x @ w + b)
    return x @ p[-2] + p[-1]


def ops(a, b):
    c = jnp.tanh(a @ b * 0.5 + a) - b
    d = jnp.concatenate([jnp.exp(-c * c), c.T])
    return jnp.where(d > 0.0, d, d / 3.0)[1:].reshape(-1).sum()


def mlp(p, x, y):
    return cross_entropy(stack(p, x, jax.nn.relu), y)


def cnn(p, x, y):
    window = (1, 2, 2, 1)
    for w, b in zip(p[:-2:2], p[1:-2:2], strict=True):
        x = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        x = jax.lax.reduce_window(jax.nn.relu(x + b), -jnp.inf, jax.lax.max, window, window, "VALID")
    return cross_entropy(x.reshape(len(x), -1) @ p[-2] + p[-1], y)


def lstm(p, xs, y, unroll=1):
    w, b, u, *head = p

    def cell(state, x):
        h, c = state
        i, f, g, o = jnp.split(x @ w + h @ u + b, 4, axis=1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

    zero = jnp.zeros((xs.shape[1], u.shape[0]))
    (h, _), _ = jax.lax.scan(cell, (zero, zero), xs, unroll=unroll)
    return cross_entropy(h @ head[0] + head[1], y)


def norm(x):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def transformer(p, tokens, y):
    x = p[0][tokens]
    batch, steps, width = x.shape
    for at in range(1, len(p) - 2, 8):
        w_in, b_in, w_out, b_out, *feed = p[at : at + 8]
        q, k, v = (norm(x) @ w_in + b_in).reshape(batch, steps, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        weights = jax.nn.softmax(q @ k.mT * (width // HEADS) ** -0.5)
        x = x + (weights @ v).transpose(0, 2, 1, 3).reshape(x.shape) @ w_out + b_out
        x = x + stack(feed, norm(x), lambda z: jax.nn.gelu(z, approximate=False))
    return cross_entropy(x @ p[-2] + p[-1], y)


def pinn(p, x):
    slope = jax.grad(lambda x: stack(p, x, jnp.tanh).sum())
    curvature = jax.grad(lambda x: slope(x).sum())(x)
    return jnp.mean(jnp.square(curvature + stack(p, x, jnp.tanh) - jnp.sin(math.pi * x)))


def ode(p, angle, steps, unroll=1):
    def swing(state, _):
        x, v = state
        v = v - ODE_DT * (p[0] * jnp.sin(x) + p[1] * v)
        return (x + ODE_DT * v, v), None

    (x, _), _ = jax.lax.scan(swing, (angle, jnp.zeros_like(angle)), length=steps, unroll=unroll)
    return jnp.mean(jnp.square(x))


def pricing(spot, strike, years, sigma):
    def cdf(z):
        return 0.5 + 0.5 * jax.lax.erf(z * 0.5**0.5)

    def value(spot, sigma):
        spread = sigma * jnp.sqrt(years)
        d = (jnp.log(spot / strike) + 0.03 * years) / spread + 0.5 * spread
        return spot * cdf(d) - strike * jnp.exp(-0.03 * years) * cdf(d - spread)

    price, pull_back = jax.vjp(value, spot, sigma)
    delta, vega = pull_back(jnp.ones_like(price))
    return price + delta + vega


def hvp(p, x, y, *direction):
    (loss, _), (_, products) = jax.jvp(lambda p: jax.value_and_grad(mlp)(p, x, y), (p,), (list(direction),))
    return loss, products


def per_example(p, x, y):
    def clipped(x, y):
        loss, grads = jax.value_and_grad(mlp)(p, x, y)
        length = jnp.sqrt(sum(jnp.square(g).sum() for g in grads))
        scale = CLIP_NORM / jnp.maximum(length, CLIP_NORM)
        return loss, [g * scale for g in grads]

    return jax.tree.map(lambda rows: rows.mean(0), jax.vmap(clipped)(x, y))


def build(mode, model, params, input_sets):
    function = globals()[model]
    if mode == "unrolled":
        if model not in ("lstm", "ode"):
            raise NotImplementedError("no loop to unroll")
        function = functools.partial(function, unroll=5)
    static = [int(a) for a in input_sets[0] if a.ndim == 0]
    sets = [[jnp.asarray(a) for a in inputs if a.ndim] for inputs in input_sets]
    if not params:
        compiled = jax.jit(function)
        return Entry(lambda i: np.asarray(compiled(*sets[i])))

    with_gradients = function if model in OWN_GRADIENTS else jax.value_and_grad(function)

    def update(p, velocity, *arrays):
        loss, grads = with_gradients(p, *arrays, *static)
        velocity = [0.9 * m + g for m, g in zip(velocity, grads, strict=True)]
        return loss, [w - RATE * m for w, m in zip(p, velocity, strict=True)], velocity

    compiled, state = jax.jit(update, donate_argnums=(0, 1)), []

    def reset():
        state[:] = [jnp.array(a) for a in params], [jnp.zeros_like(a) for a in params]

    def step(i):
        loss, *state[:] = compiled(*state, *sets[i])
        return np.asarray(loss)

    return Entry(step, reset, lambda: [np.array(m) for m in state[1]])
