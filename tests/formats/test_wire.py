import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, text_format

import rillet as tf
from rillet._src.core.dims import BadInput
from rillet._src.graph import schemas, wire_values

DTYPES = ["bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.mark.skipif(not importlib.util.find_spec("grpc_tools"), reason="needs the dev extra")
def test_the_descriptor_is_built_from_the_proto(tmp_path):
    tool = Path(__file__).parents[2] / "tools/build_schemas.py"
    subprocess.run([sys.executable, tool, tmp_path / "fresh"], check=True)
    fresh, committed = (
        descriptor_pb2.FileDescriptorProto.FromString(path.read_bytes())
        for path in (tmp_path / "fresh", Path(schemas.__file__).with_suffix(".binpb"))
    )
    assert fresh == committed


def test_every_field_is_as_in_tensorflow(real_tf):
    from tensorflow.core.protobuf import saved_model_pb2, tensor_bundle_pb2, trackable_object_graph_pb2

    def facts(field):
        values = field.enum_type and {value.name: value.number for value in field.enum_type.values}
        return field.number, field.type, field.is_repeated, values

    roots = [
        saved_model_pb2.SavedModel,
        tensor_bundle_pb2.BundleEntryProto,
        tensor_bundle_pb2.BundleHeaderProto,
        trackable_object_graph_pb2.TrackableObjectGraph,
    ]
    pairs = [(getattr(schemas, root.__name__).DESCRIPTOR, root.DESCRIPTOR) for root in roots]
    for ours, theirs in pairs:
        assert {f.name: facts(f) for f in ours.fields} == {f.name: facts(f) for f in theirs.fields}
        for field in ours.fields:
            pair = field.message_type, theirs.fields_by_name[field.name].message_type
            if field.message_type and pair not in pairs:
                pairs.append(pair)
    assert len(pairs) > 60


def test_protobuf_is_loaded_only_for_a_model():
    code = "import sys, rillet; rillet.saved_model.load; print('google.protobuf' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("name", DTYPES)
def test_tensors_go_both_ways(real_tf, name):
    dtype = real_tf.as_dtype(name)
    array = np.array([[0, 1, 2], [3, 100, 5]]).astype(dtype.as_numpy_dtype)
    made = [real_tf.make_tensor_proto(value) for value in (array, array[1, 1], array[:0])]
    made += [
        real_tf.make_tensor_proto(array[0, 1:n].tolist(), dtype, [2, 3]) for n in (2, 3) if name != "bfloat16"
    ]
    for proto in made:
        expected = real_tf.io.parse_tensor(proto.SerializeToString(), dtype).numpy()
        tensor = wire_values.read_tensor(schemas.TensorProto.FromString(proto.SerializeToString()))
        np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)
        written = schemas.TensorProto()
        wire_values.write_tensor(tensor, written)
        np.testing.assert_array_equal(
            real_tf.io.parse_tensor(written.SerializeToString(), dtype).numpy(), expected
        )


def read(text):
    return wire_values.read_tensor(text_format.Parse(text, schemas.TensorProto())).numpy()


def test_strings_and_absent_values():
    two = "tensor_shape { dim { size: 2 } }"
    assert read(rf'dtype: DT_STRING {two} string_val: "a\0"').tolist() == [b"a\0", b"a\0"]
    assert read(rf'dtype: DT_STRING {two} tensor_content: "\001\002abc"').tolist() == [b"a", b"bc"]
    assert read(f"dtype: DT_STRING {two}").tolist() == [b"", b""]
    assert read(f"dtype: DT_INT8 {two}").tolist() == [0, 0]


@pytest.mark.parametrize(
    "text",
    [
        'dtype: DT_FLOAT tensor_shape { dim { size: 2 } } tensor_content: "abcd"',
        "dtype: DT_FLOAT tensor_shape { dim { size: 1000000000000 } } float_val: 1 float_val: 2",
        "dtype: DT_FLOAT tensor_shape { dim { size: -1 } }",
        'dtype: DT_STRING tensor_shape { dim { size: 100000000 } } tensor_content: "ab"',
    ],
)
def test_impossible_tensors_are_refused(text):
    with pytest.raises(BadInput):
        read(text)


def test_tensorflow_runs_what_we_write(real_tf):
    weights = tf.constant([[1.0, 2.0], [3.0, 4.0]])
    inner = tf.function(lambda x: tf.split(tf.matmul(x, weights), 2, axis=1))

    @tf.function
    def outer(_é):
        left, right = inner(_é)
        return tf.reduce_sum(tf.concat([right, left * 2.0], 1)[:, ::-1] * weights[0], axis=1)

    function = outer.get_concrete_function(tf.TensorSpec([None, 2]))
    written = function.graph.as_graph_def(add_shapes=True)
    feed, fetch = f"{written.node[0].name}:0", function.outputs[0].name
    x = np.float32([[1, 0], [2, 5], [0, 1]])
    for runtime in real_tf, tf:
        graph_def = runtime.compat.v1.GraphDef.FromString(written.SerializeToString())
        build = lambda: runtime.graph_util.import_graph_def(graph_def, name="")  # noqa: B023
        pruned = runtime.compat.v1.wrap_function(build, []).prune(feed, fetch)
        np.testing.assert_allclose(pruned(runtime.constant(x)).numpy(), [6, 82, 14])


def test_written_graphs_keep_state_in_order(real_tf):
    total = tf.Variable(0.0)
    double = tf.function(lambda: total.assign(total * 2.0))

    @tf.function
    def step(x):
        before = total + 0.0
        total.assign_add(x)
        double()
        after = total + 0.0
        total.assign_add(1.0)
        return after - before

    function = step.get_concrete_function(tf.TensorSpec([]))
    graph_def = real_tf.compat.v1.GraphDef.FromString(function.graph.as_graph_def().SerializeToString())
    theirs = real_tf.Variable(1.0)

    def build(x):
        inputs = dict(
            zip(
                [tensor.name for tensor in function.inputs], [x, real_tf.identity(theirs.handle)], strict=True
            )
        )
        return real_tf.graph_util.import_graph_def(graph_def, inputs, [function.outputs[0].name])[0]

    assert real_tf.compat.v1.wrap_function(build, [real_tf.TensorSpec([])])(real_tf.constant(3.0)) == 7.0
    assert theirs.numpy() == 9.0
