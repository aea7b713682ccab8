import copy
import pickle

import pytest

from rillet._src.core import errors


@pytest.mark.parametrize("code", range(1, 17))
def test_codes_and_classes_match(real_tf, code):
    cls = errors.exception_type_from_error_code(code)
    theirs = getattr(real_tf.errors, cls.__name__)(None, None, "why")
    ours = cls(None, None, "why")
    assert isinstance(ours, errors.OpError)
    assert ours.error_code == theirs.error_code == errors.error_code_from_exception_type(cls) == code
    assert (str(ours), ours.message, ours.op, ours.node_def) == (str(theirs), "why", None, None)


def test_every_code_constant_matches(real_tf):
    names = [name for name in dir(real_tf.errors) if name.isupper()]
    assert len(names) == 17
    assert [getattr(errors, name) for name in names] == [getattr(real_tf.errors, name) for name in names]


@pytest.mark.parametrize("error", [errors.NotFoundError("n", "o", "why"), errors.OpError("n", "o", "why", 5)])
def test_errors_survive_pickling(error):
    for twin in pickle.loads(pickle.dumps(error)), copy.copy(error):
        assert type(twin) is type(error)
        assert (twin.node_def, twin.op, twin.message, twin.error_code) == ("n", "o", "why", 5)


def test_tracing_errors_are_builtin_errors(real_tf):
    assert (
        errors.OperatorNotAllowedInGraphError.__bases__
        == real_tf.errors.OperatorNotAllowedInGraphError.__bases__
    )
    assert issubclass(errors.InaccessibleTensorError, ValueError)
