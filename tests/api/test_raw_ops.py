import inspect

import pytest

import rillet as tf


def test_every_function_takes_tensorflows_arguments(real_tf):
    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        return [(parameter.name, parameter.default is parameter.empty) for parameter in parameters]

    shared = set(dir(tf.raw_ops)) & set(dir(real_tf.raw_ops))
    assert {"Sum", "Select", "Squeeze"} <= shared
    ours = {name: arguments(getattr(tf.raw_ops, name)) for name in shared}
    assert ours == {name: arguments(getattr(real_tf.raw_ops, name)) for name in shared}


def test_outputs_come_alone_named_listed_or_not_at_all():
    assert tf.raw_ops.Sum(input=[1, 2], axis=0, name="total").numpy() == 3
    assert tf.raw_ops.BroadcastGradientArgs(s0=[2, 3], s1=[3]).r1.numpy().tolist() == [0]
    assert [part.numpy() for part in tf.raw_ops.Unpack(value=[4], num=1)] == [4]
    assert tf.raw_ops.NoOp() is None


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="only keyword arguments: input, axis"):
        tf.raw_ops.Sum([1], 0)
    with pytest.raises(TypeError, match="missing arguments: axis"):
        tf.raw_ops.Sum(input=[1])
    with pytest.raises(TypeError, match="unexpected arguments: keepdims"):
        tf.raw_ops.Sum(input=[1], axis=0, keepdims=True)


def test_an_unknown_op_is_no_attribute():
    assert not hasattr(tf.raw_ops, "NoSuchOp")
