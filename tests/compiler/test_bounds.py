"""Generated code stays inside its arguments and results: each lies against a page that cannot be touched."""

import ctypes
import math
import mmap
import sys

import numpy as np
import pytest

import rillet as tf
from compiler.random_programs import input_dims, program
from rillet._src.compiler import launch
from rillet._src.core import resources
from rillet._src.core.tensor import from_array

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses mprotect")


def fenced(shape, dtype, at_end):
    size, page = math.prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inside = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for offset in 0, page + inside:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0) == 0
    return np.ndarray(shape, dtype, memory, page + (inside - size) * at_end)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.full] * (n >= 4)) for n in range(60)])
def test_a_random_step_touches_nothing_outside(monkeypatch, seed):
    allocate = lambda shape, dtype: fenced(shape, dtype, at_end=seed % 4 != 0)
    monkeypatch.setattr(launch, "_allocator", lambda size: allocate)
    monkeypatch.setattr(resources, "aligned_empty", allocate)
    dims = input_dims(seed)[1:]
    compiled = tf.function(program(tf, seed, 6)[0], input_signature=[tf.TensorSpec([None, *dims])])
    eager = program(tf, seed, 6)[0]
    for rows in 13, 1, 7:
        x = allocate((rows, *dims), np.float32)
        x[...] = np.random.default_rng(seed).standard_normal(x.shape)
        np.testing.assert_allclose(compiled(from_array(x))[0], eager(from_array(x))[0], rtol=1e-2, atol=1e-3)
