"""The raced workloads: their sizes and their seeded data, in NumPy alone."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Arrays = list[np.ndarray]
Data = tuple[Arrays, Arrays]  # (trainable parameters, inputs)

RATE = 1e-3
HEADS = 4
ODE_DT = 0.01
CLIP_NORM = 7.0  # about the median norm of an example's gradient
INPUT_SETS = 5  # the last is never timed


@dataclass(frozen=True)
class Workload:
    group: str  # eager, compiled or serve
    model: str
    size: dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """One workload as one contender built it."""

    step: Callable[[int], np.ndarray]  # runs on the input set with that number
    reset: Callable[[], None] = lambda: None  # back to the first parameters and zero momentum
    momentum: Callable[[], Arrays] = list  # one array per parameter: its accumulated gradient


WORKLOADS = {
    "eager_ops": Workload("eager", "ops", dict(n=8)),
    "eager_mlp": Workload("eager", "mlp", dict(batch=32, widths=[32, 64, 64, 10])),
    "eager_cnn": Workload("eager", "cnn", dict(batch=32, side=32, channels=[3, 32, 64])),
    "eager_transformer": Workload("eager", "transformer", dict(batch=8, steps=64, width=128, layers=2)),
    "call": Workload("compiled", "ops", dict(n=8)),
    "mlp": Workload("compiled", "mlp", dict(batch=64, widths=[784, 256, 128, 10])),
    "cnn": Workload("compiled", "cnn", dict(batch=32, side=32, channels=[3, 32, 64])),
    "lstm": Workload("compiled", "lstm", dict(batch=32, steps=50, features=32, hidden=128)),
    "transformer": Workload("compiled", "transformer", dict(batch=8, steps=64, width=128, layers=2)),
    "pinn": Workload("compiled", "pinn", dict(points=1024, widths=[1, 32, 32, 32, 1])),
    "ode": Workload("compiled", "ode", dict(systems=16, steps=500)),
    "pricing": Workload("compiled", "pricing", dict(options=1_000_000)),
    "hvp": Workload("compiled", "hvp", dict(batch=64, widths=[784, 256, 128, 10])),
    "per_example": Workload("compiled", "per_example", dict(batch=64, widths=[64, 128, 64, 10])),
    "mobilenet": Workload("serve", "MobileNetV2", dict(batch=1, side=224)),
    "resnet": Workload("serve", "ResNet50", dict(batch=1, side=224)),
    "efficientnet": Workload("serve", "EfficientNetB0", dict(batch=1, side=224)),
    "tabular": Workload("serve", "tabular", dict(batch=1, widths=[40, 128, 64, 3])),
    "text_lstm": Workload("serve", "text_lstm", dict(batch=1, steps=80, features=64, hidden=64)),
}

rng = np.random.default_rng(0)


def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    return (rng.standard_normal(shape) * scale).astype(np.float32)


def uniform(low: float, high: float, *shape: int) -> np.ndarray:
    return rng.uniform(low, high, shape).astype(np.float32)


def labels(classes: int, *shape: int) -> np.ndarray:
    return rng.integers(0, classes, shape).astype(np.int32)


def dense(*widths: int) -> Arrays:
    layers = itertools.pairwise(widths)
    return [p for m, n in layers for p in (normal(m, n, scale=m**-0.5), normal(n, scale=0.1))]


def ops(n: int) -> Data:
    return [], [normal(n, n), normal(n, n)]


def mlp(batch: int, widths: list[int]) -> Data:
    return dense(*widths), [normal(batch, widths[0]), labels(widths[-1], batch)]


def cnn(batch: int, side: int, channels: list[int]) -> Data:
    params = []
    for m, n in itertools.pairwise(channels):
        params += [normal(3, 3, m, n, scale=(9 * m) ** -0.5), normal(n, scale=0.1)]
    flat = (side >> (len(channels) - 1)) ** 2 * channels[-1]
    return params + dense(flat, 10), [normal(batch, side, side, channels[0]), labels(10, batch)]


def lstm(batch: int, steps: int, features: int, hidden: int) -> Data:
    recurrent = normal(hidden, 4 * hidden, scale=hidden**-0.5)
    params = [*dense(features, 4 * hidden), recurrent, *dense(hidden, 10)]
    return params, [normal(steps, batch, features), labels(10, batch)]


def transformer(batch: int, steps: int, width: int, layers: int) -> Data:
    vocabulary = 256
    params = [normal(vocabulary, width)]
    for _ in range(layers):
        params += dense(width, 3 * width) + dense(width, width) + dense(width, 4 * width, width)
    return params + dense(width, vocabulary), [labels(vocabulary, batch, steps) for _ in range(2)]


def pinn(points: int, widths: list[int]) -> Data:
    return dense(*widths), [uniform(-1, 1, points, 1)]


def ode(systems: int, steps: int) -> Data:
    return [uniform(0.5, 1.5, systems), uniform(0.1, 0.3, systems)], [normal(systems), np.int32(steps)]


def pricing(options: int) -> Data:
    ranges = [(50, 150), (50, 150), (0.1, 2), (0.1, 0.5)]  # spot, strike, years, volatility
    return [], [uniform(low, high, options) for low, high in ranges]


def hvp(batch: int, widths: list[int]) -> Data:
    params, inputs = mlp(batch, widths)
    return params, inputs + dense(*widths)  # and a direction, shaped like the parameters


def per_example(batch: int, widths: list[int]) -> Data:
    return mlp(batch, widths)


OWN_GRADIENTS = ("hvp", "per_example")
"""These models give a loss and what stands for its gradients in the update."""

DATA: dict[str, Callable[..., Data]] = {
    f.__name__: f for f in (ops, mlp, cnn, lstm, transformer, pinn, ode, pricing, hvp, per_example)
}
