import numpy as np
import pytest
from google.protobuf import text_format

import rillet as tf

FLOAT = "attr { key: 'T' value { type: DT_FLOAT } }"
X = "node { name: 'x' op: 'Placeholder' attr { key: 'dtype' value { type: DT_FLOAT } } }"


def node(name, op, *inputs, attrs=FLOAT, kind="node"):
    return f"{kind} {{ name: '{name}' op: '{op}' input: {list(inputs)} {attrs} }}"


def function(name, op):
    return f"""function {{
        signature {{ name: '{name}' input_arg {{ name: 'a' type: DT_FLOAT }}
                     output_arg {{ name: 'y' type: DT_FLOAT }} }}
        {node("n", op, "a", attrs="", kind="node_def")} ret {{ key: 'y' value: 'n:y:0' }} }}"""


def wrap(graph_def):
    if isinstance(graph_def, list):
        graph_def = text_format.Parse("\n".join(graph_def), tf.compat.v1.GraphDef())
    return tf.compat.v1.wrap_function(lambda: tf.graph_util.import_graph_def(graph_def, name=""), [])


@pytest.fixture(scope="module")
def graph_def(real_tf):
    with real_tf.Graph().as_default() as graph, graph.device("/job:worker/device:GPU:3"):
        x = real_tf.compat.v1.placeholder("float32", [None, 4], name="x")
        shape = real_tf.constant([-1, 2], name="shape")
        hidden = real_tf.nn.relu(real_tf.reshape(x, shape) - 1.0, name="hidden")
        real_tf.add(*real_tf.split(hidden, 2, axis=1, name="halves"), name="y")
        real_tf.shape(hidden, name="size")
        real_tf.function(lambda a: a * 3.0)(hidden)
    graph_def = tf.compat.v1.GraphDef.FromString(graph.as_graph_def(add_shapes=True).SerializeToString())
    graph_def.node.reverse()
    return graph_def


def test_prune_by_names_tensors_and_nests(graph_def):
    wrapped = wrap(graph_def)
    graph, x = wrapped.graph, tf.constant([[1.0, 2.0, 3.0, 4.0]])
    pruned = wrapped.prune(graph.get_tensor_by_name("x:0"), {"y": "y:0", "more": ["halves:1", "x:0", "y"]})
    result = pruned(x)
    assert result["y"].numpy().tolist() == [[1], [5]]
    assert [item.numpy().tolist() for item in result["more"][:2]] == [[[1], [3]], x.numpy().tolist()]
    assert result["more"][2] is None
    assert pruned.prune("x:0", "hidden:0")(x=x).shape == [2, 2]
    assert wrapped.prune("x:0", "PartitionedCall:0")(x).numpy().tolist() == [[0, 3], [6, 9]]
    assert graph.as_graph_element("halves") is graph.get_operation_by_name("halves")
    for name, error in ("nothing:0", KeyError), ("y:1", KeyError), ("y", ValueError):
        with pytest.raises(error, match=name.partition(":")[0]):
            graph.get_tensor_by_name(name)
    with pytest.raises(ValueError, match="x:0"):
        wrapped.prune([], "y:0")


def test_any_tensor_can_be_fed(graph_def):
    wrapped = wrap(graph_def)
    assert wrapped.prune("hidden:0", "y:0")(tf.constant([[-1.0, -2.0]])).numpy().tolist() == [[-3]]
    one_half = wrapped.prune(["x:0", "halves:0"], "y:0")
    assert one_half(tf.ones([1, 4]) * 2.0, tf.constant([[5.0], [7.0]])).numpy().tolist() == [[6], [8]]
    size = wrapped.prune(["x:0", "shape:0"], "size:0")
    assert size(tf.ones([2, 4]), tf.constant([1, 8])).numpy().tolist() == [1, 8]


def test_a_feed_may_differ_from_its_placeholder(graph_def):
    pruned = wrap(graph_def).prune("x:0", ["y:0", "size:0"])
    y, size = pruned(tf.ones([1, 6]) * 3.0)
    assert (y.numpy().tolist(), size.numpy().tolist()) == ([[4]] * 3, [3, 2])
    for unusable in tf.ones([1, 5]), tf.ones([1, 4], tf.int32):
        with pytest.raises(tf.errors.InvalidArgumentError):
            pruned(unusable)


def test_import_inside_a_function_and_differentiate(graph_def):
    @tf.function
    def twice(x):
        first, second = (tf.import_graph_def(graph_def, {"x": x * k}, ["y:0", "y"]) for k in (1.0, 2.0))
        assert (first[0].name, second[1].name) == ("import/y:0", "import_1/y")
        return first[0] + second[0]

    x = tf.constant([[0.0, 0.75, 3.0, 4.0]])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = twice(x)
    assert y.numpy().tolist() == [[0.5], [17]]
    assert tape.gradient(y, x).numpy().tolist() == [[0, 2, 3, 3]]


@pytest.mark.parametrize(
    "arguments",
    [{"input_map": {"z:0": 1.0}}, {"input_map": {"x:0": [[1, 2, 3, 4]]}}, {"return_elements": ["y:3"]}],
)
def test_bad_names_and_dtypes(graph_def, arguments):
    with pytest.raises(ValueError, match=r"\w:\d"):
        tf.compat.v1.wrap_function(lambda: tf.import_graph_def(graph_def, **arguments), [])


def test_one_error_lists_the_unsupported_ops_that_are_needed():
    lines = [
        X,
        node("a", "Zeta", "x", attrs=""),
        node("b", "Neg", "a:2"),
        node("c", "outer", "b", attrs=""),
        node("unused", "Unused", "x"),
        f"library {{ {function('outer', 'inner')} {function('inner', 'Alpha')} }}",
    ]
    wrapped = wrap(lines)
    with pytest.raises(tf.errors.NotFoundError, match=r": Alpha, Zeta\.$"):
        wrapped.prune("x:0", "c:0")
    assert wrapped.prune("a:2", "b:0")(tf.constant(2.0)).numpy() == -2
    graph_def = text_format.Parse("\n".join(lines), tf.compat.v1.GraphDef())
    build = lambda x: tf.import_graph_def(graph_def, {"x:0": x}, ["c:0"])
    for caller in tf.function(build), tf.compat.v1.wrap_function(build, [tf.TensorSpec([])]):
        with pytest.raises(tf.errors.NotFoundError, match=r"(?m): Alpha, Zeta\.$"):
            caller(tf.constant(1.0))


def test_functions_called_by_name_and_recursion():
    library = f"library {{ {function('f', 'g')} {function('g', 'Neg')} {function('loop', 'loop')} }}"
    wrapped = wrap([X, node("y", "f", "x", attrs=""), node("z", "loop", "x", attrs=""), library])
    assert wrapped.prune("x:0", "y:0")(tf.constant([2.0])).numpy() == -2
    with pytest.raises(tf.errors.UnimplementedError, match="loop -> loop"):
        wrapped.prune("x:0", "z:0")


def test_a_faulty_node_matters_only_if_it_is_needed():
    wrapped = wrap(
        [X, node("bad", "Neg", "x", attrs="attr { key: 'novel' value { i: 1 } }"), node("y", "Neg", "x")]
    )
    assert wrapped.prune("x:0", "y:0")(tf.constant(1.0)).numpy() == -1
    with pytest.raises(ValueError, match=r"'bad'.*novel"):
        wrapped.prune("x:0", "bad:0")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([X, X], "two nodes"),
        ([node("a", "Neg", "b")], "'b'"),
        ([node("a", "Neg", "b"), node("b", "Neg", "a")], "cycle"),
    ],
)
def test_malformed_graphs(lines, cause):
    with pytest.raises(ValueError, match=cause):
        wrap(lines)


@pytest.mark.parametrize(("producer", "rank"), [(21, None), (22, 0)])
def test_old_placeholders_and_stale_shapes(producer, rank):
    scalar = "attr { key: 'dtype' value { type: DT_FLOAT } } attr { key: 'shape' value { shape {} } }"
    stale = "attr { key: '_output_shapes' value { list { shape { dim { size: 7 } } } } }"
    lines = [node("x", "Placeholder", attrs=scalar), node("y", "Neg", "x", attrs=stale)]
    assert (
        wrap([*lines, f"versions {{ producer: {producer} }}"]).graph.get_tensor_by_name("y:0").shape.rank
        == rank
    )


def test_a_long_chain_needs_no_recursion():
    lines = [node(f"n{at}", "Neg", f"n{at - 1}" if at else "x") for at in reversed(range(2000))]
    assert len(wrap([*lines, X]).prune("x:0", "n1999:0").graph.get_operations()) == 2001


def test_control_edges_decide_what_runs(real_tf):
    with real_tf.Graph().as_default() as graph:
        x = real_tf.compat.v1.placeholder("float32", [], name="x")
        with graph.control_dependencies([real_tf.raw_ops.Assert(condition=x > 0, data=[x])]):
            real_tf.identity(x, name="checked")
        real_tf.identity(x, name="unchecked")
    wrapped = wrap(graph.as_graph_def())
    assert wrapped.prune("x:0", "unchecked:0")(tf.constant(-1.0)).numpy() == -1
    with pytest.raises(tf.errors.InvalidArgumentError):
        wrapped.prune("x:0", "checked:0")(tf.constant(-1.0))


def test_wrapped_python_with_a_variable():
    def accumulate(x, scale):
        return tf.Variable(5.0).assign_add(x * scale)

    wrapped = tf.compat.v1.wrap_function(accumulate, [tf.TensorSpec([]), 2.0])
    np.testing.assert_array_equal([wrapped(tf.constant(1.0)).numpy() for _ in range(2)], [7, 9])
