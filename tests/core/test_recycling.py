import numpy as np

import rillet as tf
from rillet._src.core.recycling import recycled_empty

SHAPE, DTYPE = (301, 307), np.dtype(np.float32)


def test_memory_is_reused_only_when_the_last_view_has_gone():
    array = recycled_empty(SHAPE, DTYPE)
    address, view = array.ctypes.data, memoryview(array[5:].T[3])
    del array
    assert recycled_empty(SHAPE, DTYPE).ctypes.data != address
    del view
    assert recycled_empty(SHAPE, DTYPE).ctypes.data == address


def test_results_that_are_kept_never_change():
    double = tf.function(lambda x: x * 2)
    kept = [double(tf.fill(SHAPE, float(n)))[1:].numpy()[::2] for n in range(60)]
    assert [set(np.unique(array)) for array in kept] == [{2 * n} for n in range(60)]
