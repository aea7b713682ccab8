import pytest

import rillet as tf


def build(tf):
    class MyHTTPBlock2(tf.Module):
        def __init__(self, depth, name=None):
            super().__init__(name)
            with self.name_scope:
                self.z = tf.Variable(1.0, name="z")
                self.children = [MyHTTPBlock2(depth - 1, f"c{at}") for at in range(2 * (depth > 0))]
                self.a = {"y": tf.Variable(1, trainable=False), "x": (self.z, self)}

        @tf.Module.with_name_scope
        def add(self):
            with tf.name_scope("inner") as scope:
                self.late = tf.Variable(0.0, name="late")
            return scope

    root = MyHTTPBlock2(2)
    root.shared = root.children[1].children[0]
    return root, root.add()


def test_finds_and_names_things_as_tensorflow_does(real_tf):
    def summary(root, scope):
        groups = root.variables, root.trainable_variables, root.non_trainable_variables
        modules = [(module.name, module.name_scope.name) for module in (root, *root.submodules)]
        return [[variable.name for variable in group] for group in groups], modules, scope

    assert summary(*build(tf)) == summary(*build(real_tf))


def test_scopes_name_the_nodes_of_a_graph(real_tf):
    def names(tf):
        def f(x):
            for _ in range(2):
                with tf.name_scope("block"):
                    x = tf.exp(x)
            return x

        with tf.name_scope("outside"):
            graph = tf.function(f, autograph=False).get_concrete_function(tf.TensorSpec([])).graph
        return [node.name for node in graph.get_operations()]

    assert names(tf) == names(real_tf)


def test_refuses_a_bad_name():
    with pytest.raises(ValueError, match="identifier"):
        tf.Module("a b")
