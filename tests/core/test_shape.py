import itertools
import operator
import pickle

import numpy as np
import pytest

from rillet._src.core.shape import TensorShape
from rillet._src.core.tensor_spec import TensorSpec

SHAPES = [None, [], [0], [2], [None], [2, 3], [None, 3], [2, None], [4, 3], [2, 3, 4]]
KEYS = [
    0,
    -1,
    2,
    *(slice(*bounds) for bounds in [(1, None), (2,), (1, 3), (-1,), (-2, 3), (0, 3, 2), (2, 1)]),
]
UNARY = [
    *(repr, str, len, list, bool, lambda s: pickle.loads(pickle.dumps(s))),
    *map(operator.attrgetter, ["rank", "ndims"]),
    *map(operator.methodcaller, ["as_list", "num_elements", "is_fully_defined", "assert_is_fully_defined"]),
    *map(operator.itemgetter, KEYS),
    *(
        operator.methodcaller(name, rank)
        for name in ["with_rank", "with_rank_at_least", "with_rank_at_most", "assert_has_rank"]
        for rank in range(3)
    ),
    lambda s: s.dims and [(d.value, d == 2, str(d), repr(d)) for d in s.dims],
]
BINARY = [
    *("merge_with", "concatenate", "is_compatible_with", "most_specific_compatible_shape", "is_subtype_of"),
    *("assert_same_rank", "assert_is_compatible_with", "__eq__", "__ne__", "__add__", "__radd__"),
]


@pytest.mark.parametrize(
    "dims", [*SHAPES, 3, [-1], [1.5], [2.0], "ab", [[1]], np.array([2, 3]), range(2)], ids=repr
)
def test_one_shape(real_tf, outcome, dims):
    for index, function in enumerate(UNARY):
        ours, theirs = (
            outcome(lambda c=c, f=function: f(c(dims))) for c in (TensorShape, real_tf.TensorShape)
        )
        assert repr(ours) == repr(theirs), (index, function)


@pytest.mark.parametrize("method", BINARY)
def test_two_shapes(real_tf, outcome, method):
    def results(cls, a, b):
        return [repr(outcome(getattr(cls(a), method), other)) for other in (b, cls(b))]

    for a, b in itertools.product(SHAPES, SHAPES):
        assert results(TensorShape, a, b) == results(real_tf.TensorShape, a, b), (a, b)


def test_shapes_hash_like_tuples():
    assert {(2, None): "found"}[TensorShape([2, None])] == "found"
    assert TensorShape.of((2, None)) == [2, None]


def test_shape_from_a_message(real_tf):
    for dims in SHAPES:
        assert TensorShape(real_tf.TensorShape(dims).as_proto()) == TensorShape(dims)


def test_specs(real_tf):
    def results(cls, a, b):
        a, b = cls(*a), cls(*b)
        assert pickle.loads(pickle.dumps(a)) == a
        assert a != b or hash(a) == hash(b)
        relaxed = a.most_specific_common_supertype([b])
        return repr([a == b, a.is_compatible_with(b), a.is_subtype_of(b), relaxed, cls.from_spec(a, b.name)])

    specs = list(itertools.product([None, [2], [None], [2, 3]], ["float32", "int32"], [None, "x", "y"]))
    for a, b in itertools.product(specs, specs):
        assert results(TensorSpec, a, b) == results(real_tf.TensorSpec, a, b), (a, b)
