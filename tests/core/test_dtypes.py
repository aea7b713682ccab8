import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

from rillet._src.core import dtypes

ALL = [value for value in vars(dtypes).values() if isinstance(value, dtypes.DType)]
ATTRIBUTES = [
    *("name", "as_datatype_enum", "size", "min", "max", "limits", "as_numpy_dtype", "is_numpy_compatible"),
    *("is_bool", "is_complex", "is_floating", "is_integer", "is_numeric", "is_quantized", "is_unsigned"),
]
SPELLINGS = [
    *("float", "double", "half", "float32_ref", "bool", "string", "int", "f4", "nonsense"),
    *(0, 1, 9, 101, 99, None, [], (), bool, int, float, complex, str, bytes, object, list),
    *(np.float16, np.longlong, np.intc, np.bool_, np.str_, np.bytes_, np.object_, np.longdouble),
    *(np.dtype("U3"), np.dtype("S1"), np.dtype("u2"), np.dtype("M8[s]"), np.zeros(2, "i1"), np.float32(1)),
]


@pytest.mark.parametrize("dtype", ALL, ids=repr)
def test_attributes_match(real_tf, outcome, dtype):
    theirs = real_tf.as_dtype(dtype.name)
    for name in ATTRIBUTES:
        if dtype.is_numpy_compatible or name not in ("as_numpy_dtype", "limits"):
            assert outcome(getattr, dtype, name) == outcome(getattr, theirs, name), name
    assert (repr(dtype), str(dtype), repr(dtype.real_dtype)) == (
        repr(theirs),
        str(theirs),
        repr(theirs.real_dtype),
    )
    assert (
        pickle.loads(pickle.dumps(dtype))
        is copy.deepcopy(dtype)
        is dtypes.DType(dtype.as_datatype_enum)
        is dtype
    )
    assert dtypes.from_numpy(dtype.numpy) is (dtype if dtype.is_numpy_compatible else dtypes.string)


@pytest.mark.parametrize("spelling", SPELLINGS, ids=repr)
def test_as_dtype_matches(real_tf, outcome, spelling):
    want = outcome(lambda: real_tf.as_dtype(spelling).base_dtype.name)
    assert outcome(lambda: dtypes.as_dtype(spelling).name) == want
    assert (dtypes.int64 == spelling) == (want == "int64") != (dtypes.int64 != spelling)


@pytest.mark.parametrize("name", dtypes._REFUSED.values())
def test_narrow_types_are_refused_by_name(real_tf, name):
    for spelling in name, real_tf.as_dtype(name).as_datatype_enum:
        with pytest.raises(TypeError, match=name):
            dtypes.as_dtype(spelling)


def test_ml_dtypes_is_imported_only_for_bfloat16():
    program = """
import sys
from rillet._src.core import arrays, dtypes
assert dtypes.bfloat16.size == 2 and "ml_dtypes" not in sys.modules
assert arrays.to_array(1.5, dtypes.bfloat16).dtype.name == "bfloat16"
"""
    subprocess.run([sys.executable, "-c", program], check=True)
