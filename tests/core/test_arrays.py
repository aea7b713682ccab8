import collections
import decimal

import numpy as np
import pytest

from rillet._src.core import dtypes
from rillet._src.core.arrays import aligned_empty, to_array
from rillet._src.core.shape import TensorShape


class ArrayLike:
    def __array__(self, dtype=None, copy=None):
        return np.array([1.5, 2])

    def __repr__(self):
        return "ArrayLike()"


NAMES = [d.name for d in vars(dtypes).values() if isinstance(d, dtypes.DType) and d.is_numpy_compatible]
VALUES = [
    *(1, 300, True, 0.1, 2.0, 2**31, 2**24 + 1, 1e39, 1e-50, float("inf"), float("nan"), 0.1j, None),
    *(
        "é",
        b"a\0",
        ["a\0", b""],
        [["a"], ["b"]],
        np.str_("a"),
        np.array(["a", "bc"]),
        np.array([b"a\0"], object),
    ),
    *([], [[], []], (1, 2), [[1], (2,)], [1, 2**40], [1, 2.5], [0.1, 1], [1e300, 1.0], [1j, 1], [1, 1j]),
    *([True, False], [1, True], [True, 1], [1.0, True], [1, "a"], ["a", 1], [1, None]),
    *([[1], [1, 2]], [[1], 2], [1, [2]], [np.zeros(1), np.zeros(2)]),
    *(
        np.int8(3),
        np.float64(0.1),
        np.float16(1.5),
        np.bool_(True),
        np.array(3),
        np.array([1.5, 0]),
        np.zeros(0),
    ),
    *(np.array([300, -1]), np.arange(6).reshape(2, 3).T, np.array([1], object), np.array([1], "M8[s]")),
    *([np.int64(1), 2], [np.uint8(1)], [np.float64(0.1), 2.0], [2.0, np.float64(0.1)], [2, np.float64(0.1)]),
    *([np.float32(0.1), np.float64(0.1)], [np.float16(0.1), 0.1], [np.complex64(1)], [np.bool_(True)]),
    *(
        [np.arange(2), np.arange(2)],
        [np.arange(2), [1.5, 2]],
        [np.ones(2, "f")],
        [np.ones(2), np.ones(2, "f")],
    ),
    *([np.array(1.5), np.array(2.0)], [np.array(1), 2], [np.array(["a"])], [np.zeros(0)], [np.ones(2, bool)]),
    *(ArrayLike(), {1}, {1: 2}, bytearray(b"a"), collections.deque([1]), decimal.Decimal(1), [range(2)]),
]


def contents(array):
    array = np.asarray(array, object) if isinstance(array, bytes) else np.asarray(array)
    return array.dtype.name, array.shape, repr(array.tolist())


@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_conversion_matches(real_tf, outcome, value):
    def ours(**options):
        return contents(to_array(value, **{key: dtypes.as_dtype(name) for key, name in options.items()}))

    def theirs(**options):
        return contents(real_tf.convert_to_tensor(value, **options).numpy())

    cases = [{}, *({key: name} for key in ("dtype", "dtype_hint") for name in NAMES)]
    results = [(case, outcome(ours, **case), outcome(theirs, **case)) for case in cases]
    assert not [(case, got, want) for case, got, want in results if got != want]


@pytest.mark.parametrize("dims", [[], [1, 2], [2**40], [None], None], ids=repr)
@pytest.mark.parametrize("name", [None, "int32", "int64", "float32"])
def test_shapes_convert(real_tf, outcome, dims, name):
    want = outcome(lambda: contents(real_tf.convert_to_tensor(real_tf.TensorShape(dims), name).numpy()))
    assert outcome(lambda: contents(to_array(TensorShape(dims), name and dtypes.as_dtype(name)))) == want


def test_ranges_convert_like_lists():
    assert contents(to_array(range(1, 6, 2))) == contents(np.array([1, 3, 5], np.int32))
    assert contents(to_array(range(0))) == contents(np.zeros(0, np.int32))


@pytest.mark.parametrize(
    ("value", "dtype"), [(2**63, None), ([2**64], dtypes.uint64), (10**400, dtypes.float32)], ids=range(3)
)
def test_huge_integers_are_refused(value, dtype):
    with pytest.raises(ValueError, match="out of range"):
        to_array(value, dtype)


def test_a_list_that_contains_itself_is_refused():
    loop = []
    loop += [loop, loop]
    with pytest.raises(ValueError, match="nested more than"):
        to_array(loop)


@pytest.mark.parametrize(
    "source", [np.ones((2, 3)), np.ones((2, 3)).T, np.ones(2, ">f4"), np.array([b"a"], object)]
)
def test_results_are_private_and_contiguous(source):
    for result in to_array(source), to_array([source])[0]:
        assert not np.shares_memory(result, source)
        assert result.flags.c_contiguous and result.dtype.isnative
        np.testing.assert_array_equal(result, source)


@pytest.mark.parametrize("shape", [(), (0, 2), (3,), (5, 7)])
def test_aligned_empty(shape):
    array = aligned_empty(shape, np.float32)
    assert (array.shape, array.dtype, array.flags.writeable) == (shape, np.float32, True)
    assert array.ctypes.data % 64 == 0
