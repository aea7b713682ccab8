"""What an entry of the op table is, and seeded samples to fill one with."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    function: Callable
    """From a runtime's `tf` module and one tensor per input to a tensor or a nest of them."""
    inputs: Sequence = ()
    error: bool = False
    """Whether TensorFlow rejects it. We must then raise the same class."""
    differentiable: bool = True
    rtol: float | None = None
    atol: float | None = None
    reference: Callable | None = None
    """What TensorFlow runs in place of `function`, where its own CPU kernels lack the feature."""


def generator(*key):
    """A random generator that depends only on the key, so that adding a case changes no other."""
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(generator("normal", shape, seed).standard_normal(shape)).astype(dtype)


def uniform(*shape, low=0.0, high=1.0, dtype=np.float32, seed=0):
    return np.asarray(generator("uniform", shape, seed).uniform(low, high, shape)).astype(dtype)


def integers(*shape, low=-9, high=10, dtype=np.int32, seed=0):
    """Whole numbers in [low, high). With a floating dtype, a source of ties."""
    return np.asarray(generator("integers", shape, seed).integers(low, high, shape)).astype(dtype)


def booleans(*shape, seed=0):
    return integers(*shape, low=0, high=2, dtype=bool, seed=seed)
