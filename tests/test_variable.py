import copy
import gc
import inspect
import pickle
import threading
import weakref

import numpy as np
import pytest

import rillet as tf

MISUSES = {
    "no initial value": lambda tf: tf.Variable(),
    "initial dtype": lambda tf: tf.Variable(tf.constant(1), dtype=tf.float32),
    "initial shape": lambda tf: tf.Variable([1.0], shape=[2]),
    "constraint": lambda tf: tf.Variable(1.0, constraint=3),
    "aggregation": lambda tf: tf.Variable(1.0, aggregation="x"),
    "assign shape": lambda tf: tf.Variable([1.0, 2.0]).assign([1.0]),
    "assign dtype": lambda tf: tf.Variable([1.0]).assign(tf.constant([1])),
    "add does not broadcast": lambda tf: tf.Variable([1.0, 2.0]).assign_add(1.0),
    "subtract to a loose shape": lambda tf: tf.Variable([1.0, 2.0], shape=[None]).assign_sub([1.0]),
    "add strings": lambda tf: tf.Variable("a").assign_add("b"),
    "convert dtype": lambda tf: tf.convert_to_tensor(tf.Variable(1.0), tf.int32),
    "augmented assignment": lambda tf: tf.Variable(1.0).__iadd__(1.0),
    "hash": lambda tf: hash(tf.Variable(1.0)),
    "read dtype": lambda tf: tf.raw_ops.ReadVariableOp(resource=tf.Variable(1.0).handle, dtype=tf.int32),
    "gather range": lambda tf: tf.Variable([1.0]).sparse_read([1]),
}


@pytest.mark.parametrize("name", MISUSES)
def test_misuse_raises_as_in_tensorflow(real_tf, name):
    raised = []
    for runtime in tf, real_tf:
        with pytest.raises(Exception) as caught:
            MISUSES[name](runtime)
        raised.append(caught.type.__name__)
    assert raised[0] == raised[1]


@pytest.mark.parametrize("value", [1, 2.5, [1.0, 2.0], [[1, 2], [3, 4]], "text", True, np.zeros((0, 2))])
def test_repr_matches_tensorflow(real_tf, value):
    assert repr(tf.Variable(value, name="v")) == repr(real_tf.Variable(value, name="v"))


def test_constructor_has_tensorflows_parameters(real_tf):
    ours, theirs = (list(inspect.signature(t.Variable.__init__).parameters) for t in (tf, real_tf))
    assert ours == theirs


def test_updates_chain_and_leave_earlier_reads_alone():
    v = tf.Variable([1.0, 2.0])
    before = v.read_value()
    assert v.assign([3, 4]).assign_add([1, 1]).assign_sub([2, 0]).numpy().tolist() == [2, 5]
    assert v.assign([0, 0], read_value=False) is None
    assert before.numpy().tolist() == [1, 2]


def test_python_protocols():
    v = tf.Variable([[1, 2], [3, 4]])
    assert (len(v), [row.numpy().tolist() for row in v]) == (2, [[1, 2], [3, 4]])
    assert np.asarray(v).tolist() == [[1, 2], [3, 4]]
    assert (1 + v[1] * 2).numpy().tolist() == [7, 9]
    scalar = tf.Variable(2.5)
    assert (int(scalar), float(scalar), bool(scalar), f"{scalar:.2f}") == (2, 2.5, True, "2.50")


def test_a_loose_shape_takes_other_sizes():
    v = tf.Variable([1.0], shape=[None])
    v.assign([1.0, 2.0])
    assert (v.shape.as_list(), len(v)) == ([None], 2)
    with pytest.raises(ValueError, match="shape"):
        v.assign([[1.0]])


def test_numpy_copies_and_does_not_give_up_the_buffer():
    v = tf.Variable([1.0, 2.0])
    buffer = v.handle._array.item()
    owned = buffer.own()
    v.numpy()[:] = 9
    assert buffer.owned is owned
    assert v.numpy().tolist() == [1, 2]


@pytest.mark.parametrize("op", ["AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"])
def test_a_remembered_plan_checks_each_variable(op):
    write = getattr(tf.raw_ops, op)
    write(resource=tf.Variable([1.0, 2.0]).handle, value=tf.ones([2]))
    for other in tf.Variable([1.0, 2.0, 3.0]), tf.Variable([1, 2]):
        before = other.numpy()
        with pytest.raises(tf.errors.InvalidArgumentError, match=op):
            write(resource=other.handle, value=tf.ones([2]))
        np.testing.assert_array_equal(other.numpy(), before)


def test_named_handles_share_within_a_container():
    def handle(container):
        return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], container=container, shared_name="shared")

    tf.raw_ops.AssignVariableOp(resource=handle("a"), value=3.0)
    assert float(tf.raw_ops.ReadVariableOp(resource=handle("a"), dtype=tf.float32)) == 3
    assert not tf.raw_ops.VarIsInitializedOp(resource=handle("b"))
    tf.raw_ops.DestroyResourceOp(resource=handle("a"))
    with pytest.raises(tf.errors.FailedPreconditionError):
        tf.raw_ops.ReadVariableOp(resource=handle("a"), dtype=tf.float32)
    with pytest.raises(tf.errors.NotFoundError):
        tf.raw_ops.DestroyResourceOp(resource=handle("a"), ignore_lookup_error=False)


def test_the_buffer_dies_with_the_variable():
    v = tf.Variable(1.0)
    v.assign_add(v)
    buffer = weakref.ref(v.handle._array.item())
    del v
    gc.collect()
    assert buffer() is None


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: tf.function(f)], ids=["eager", "compiled"])
def test_threads_lose_no_update(wrap):
    v = tf.Variable(0)
    bump = wrap(lambda: v.assign_add(1, read_value=False))
    threads = [threading.Thread(target=lambda: [bump() for _ in range(200)]) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert int(v) == 1600


class Tagged(tf.Variable):
    def __init__(self, value, tag):
        super().__init__(value, trainable=False, name="tagged")
        self.tag = tag


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v))])
def test_clones_are_independent(clone):
    v = Tagged([1.0], "mine")
    twin = clone(v)
    twin.assign_add([1.0])
    assert (type(twin), twin.tag, twin.name, twin.trainable) == (Tagged, "mine", "tagged:0", False)
    assert (float(v[0]), float(twin[0])) == (1, 2)


def test_creators_run_innermost_first(real_tf):
    def names(tf):
        def suffix(text):
            return lambda create, **kwargs: create(**{**kwargs, "name": kwargs["name"] + text})

        with tf.variable_creator_scope(suffix("_outer")), tf.variable_creator_scope(suffix("_inner")):
            inside = tf.Variable(1.0, name="v")
        return inside.name, tf.Variable(1.0, name="v").name

    assert names(tf) == names(real_tf)
