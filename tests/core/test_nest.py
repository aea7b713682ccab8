import collections
import itertools
import types

import numpy as np
import pytest

from rillet._src.core import nest
from rillet._src.core.composite import CompositeTensor
from rillet._src.core.tensor_spec import TensorSpec, TypeSpec

Point = collections.namedtuple("Point", "y x")
PointTwin = collections.namedtuple("Point", "y x")
Size = collections.namedtuple("Size", "y x")


class Record:
    """What the attrs library makes."""

    __attrs_attrs__ = (types.SimpleNamespace(name="b"), types.SimpleNamespace(name="a"))

    def __init__(self, b, a):
        self.b, self.a = b, a

    def __repr__(self):
        return f"Record({self.b}, {self.a})"


class Row(list):
    pass


NESTS = [
    *(1, None, "ab", b"ab", {1}, np.arange(2), range(2), [], (), {}),
    *([1, 2], (1, 2), [1, [2]], [1, 2, 3], Row([1, 2]), collections.deque([1, 2])),
    *(Point(1, 2), PointTwin(1, 2), Size(1, 2), Record(1, 2), {"a": 1}.values(), {"a": 1}.items()),
    *({"b": 1, "a": 2}, {"a": 1, "c": 2}, {"a": 1}, {1: 1, "a": 2}, {"b": [1, (2, None)], "a": Point(3, {})}),
    collections.OrderedDict(b=1, a=2),
    collections.defaultdict(list, b=1, a=2),
    collections.UserDict(b=1, a=2),
]
CALLS = [
    lambda n, x: n.is_nested(x),
    lambda n, x: n.flatten(x),
    lambda n, x: n.map_structure(str, x),
    lambda n, x: n.map_structure(lambda a, b: [a, b], x, x),
    lambda n, x: n.map_structure(str, x, unknown=True),
    lambda n, x: n.pack_sequence_as(x, "ab"),
    *(lambda n, x, count=count: n.pack_sequence_as(x, list(range(count))) for count in range(4)),
]


@pytest.mark.parametrize("value", NESTS, ids=repr)
def test_one_nest(real_tf, outcome, value):
    for index, call in enumerate(CALLS):
        ours, theirs = outcome(call, nest, value), outcome(call, real_tf.nest, value)
        assert (type(ours), repr(ours)) == (type(theirs), repr(theirs)), index


@pytest.mark.parametrize("check_types", [True, False])
def test_same_structure(real_tf, outcome, check_types):
    sortable = [value for value in NESTS if outcome(nest.flatten, value) is not TypeError]
    different = [
        (a, b)
        for a, b in itertools.product(sortable, sortable)
        if outcome(nest.assert_same_structure, a, b, check_types)
        != outcome(real_tf.nest.assert_same_structure, a, b, check_types)
    ]
    assert not different


def test_structures_are_keys():
    leaves, structure = nest.flatten_with_structure({"b": [1, 2], "a": Point(3, 4)})
    assert leaves == [3, 4, 1, 2]
    assert structure.paths() == [("a", "y"), ("a", "x"), ("b", 0), ("b", 1)]
    assert nest.flatten_with_structure(structure.unflatten("wxyz"))[1] in {structure}
    assert nest.flatten_with_structure({"b": (1, 2), "a": Point(3, 4)})[1] != structure


class Masked(CompositeTensor):
    def __init__(self, values, mask):
        self.values, self.mask = values, mask

    @property
    def _type_spec(self):
        return MaskedSpec(TensorSpec(self.values.shape, self.values.dtype))


class MaskedSpec(TypeSpec):
    value_type = Masked

    def __init__(self, values):
        self.values = values

    def _serialize(self):
        return (self.values,)

    @property
    def _component_specs(self):
        return self.values, TensorSpec(self.values.shape, bool)

    def _to_components(self, value):
        return value.values, value.mask

    def _from_components(self, components):
        return Masked(*components)


def test_composites_expand_only_on_request():
    value = Masked(np.zeros(2), np.ones(2, bool))
    assert nest.flatten([value]) == [value]
    assert nest.flatten(value._type_spec, expand_composites=True) == list(value._type_spec._component_specs)
    rebuilt = nest.pack_sequence_as([value._type_spec], ["values", "mask"], expand_composites=True)
    assert vars(rebuilt[0]) == {"values": "values", "mask": "mask"}
    assert vars(nest.map_structure(np.sum, value, expand_composites=True)) == {"values": 0, "mask": 2}

    nest.assert_same_structure(value, Masked(np.zeros(3), None)._type_spec, expand_composites=True)
    with pytest.raises(ValueError, match="incompatible"):
        nest.assert_same_structure(value, Masked(np.zeros(2, int), None), expand_composites=True)
