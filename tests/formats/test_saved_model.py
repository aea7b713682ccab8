import collections
import gc
import shutil
from pathlib import Path

import numpy as np
import pytest

import rillet as tf
from rillet._src.graph import schemas

Pair = collections.namedtuple("Pair", ["low", "high"])
X = np.float32([[1, -2], [3, 4], [0, 5]])


@pytest.fixture(scope="module")
def folder(real_tf, tmp_path_factory):
    tf, root = real_tf, tmp_path_factory.mktemp("model")
    matrix = tf.TensorSpec([None, 2])

    class Model(tf.Module):
        def __init__(self):
            self.w = tf.Variable([[1.0, 2.0], [3.0, 4.0]], name="w")
            self.count = tf.Variable(0, trainable=False)
            self.parts = [tf.Variable(b"text"), "untracked", {"deep": self.w}, (self.count,)]
            self.child = tf.Module()
            self.child.parent = self
            self.offset = tf.constant([10.0, 20.0])
            self.asset = tf.saved_model.Asset(str(root / "words.txt"))
            self.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2]), 0)

        @tf.function
        def __call__(self, x, training=False, *, scale=1.0):
            y = self.project(x) * scale
            return y * 0.5 if training else y

        @tf.function(input_signature=[matrix])
        def project(self, x):
            return tf.matmul(x, self.w) + self.offset

        @tf.function(input_signature=[])
        def tick(self):
            before = self.count + 0
            self.count.assign_add(1)
            return Pair(before, {"after": self.count + 0, "nothing": None})

        @tf.function
        def nested(self, pair, *rest, **named):
            return pair.low - pair.high["a"] + sum(rest) + named["k"]

        @tf.function
        def bump(self, variable):
            variable.assign_add(self.w)

        @tf.function(input_signature=[matrix, matrix])
        def serve(self, b, a):
            return {"sum": self.project(b) - a, "same": a}

        @tf.function(input_signature=[tf.TensorSpec([], "int32")])
        def look_up(self, key):
            return self.table.lookup(key)

        @tf.function(input_signature=[matrix])
        def straight_through(self, x):
            return tf.custom_gradient(lambda x: (tf.floor(x), lambda upstream: upstream))(x)

    (root / "words.txt").write_text("word")
    model, x = Model(), tf.constant(X)
    for training in False, True:
        model.__call__.get_concrete_function(matrix, training)
    model(x, scale=tf.constant(2.0))
    model.nested(Pair(x, {"a": x}), x, k=x)
    model.bump(tf.Variable(X[:2]))
    model.bare = model.__call__.get_concrete_function(matrix, True)
    tf.saved_model.save(model, str(root / "saved"), {"serving_default": model.serve})
    tf.saved_model.save(model, str(root / "table"), {"serving_default": model.look_up})
    return root / "saved"


def as_lists(runtime, result):
    return runtime.nest.map_structure(
        lambda leaf: leaf if leaf is None else np.array(leaf.numpy()).tolist(), result
    )


def bump(tf, model, x):
    variable = tf.Variable(X[:2])
    model.bump(variable)
    return variable


def gradients(tf, model, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(model(x, True) * model.signatures["serving_default"](a=x, b=x)["sum"])
    return tape.gradient(loss, [x, model.w])


def after_assignment(tf, model, x):
    before = model(x)
    model.w.assign(X[1:])
    return before, model(x)


CALLS = {
    "defaults": lambda tf, m, x: [m(x), m(x[:1]), m(x, True), m(training=True, x=x), m(X), m(x, 1)],
    "tensor keyword": lambda tf, m, x: [m(x, scale=tf.constant(3.0)), m(x, scale=4.0)],
    "python list": lambda tf, m, x: m.project([[1, 2]]),
    "state": lambda tf, m, x: [tuple(m.tick()), m.tick().high, m.count],
    "nests": lambda tf, m, x: m.nested(Pair(x, {"a": x * 3}), x * 5, k=x * 7),
    "variable argument": bump,
    "bare": lambda tf, m, x: [m.bare(x), m.bare(x=x)],
    "signature": lambda tf, m, x: [m.signatures["serving_default"](b=x * k, a=x) for k in (2, 3)],
    "concrete": lambda tf, m, x: m.project.get_concrete_function()(x),
    "inside a function": lambda tf, m, x: tf.function(lambda x: m(m(x), True) + 1)(x),
    "gradients": gradients,
    "assignment": after_assignment,
    "attributes": lambda tf, m, x: [m.parts[0], m.parts[1], m.parts[2]["deep"], m.parts[3][0]],
}
MISTAKES = {
    "no trace": (ValueError, lambda tf, m, x: m(x, "maybe")),
    "wrong dtype": (ValueError, lambda tf, m, x: m(tf.cast(x, "int32"))),
    "against the input signature": (TypeError, lambda tf, m, x: m.project(x[0])),
    "unknown keyword": (TypeError, lambda tf, m, x: m(x, other=1)),
    "missing input": (TypeError, lambda tf, m, x: m.signatures["serving_default"](a=x)),
    "unknown signature": (KeyError, lambda tf, m, x: m.signatures["other"]),
    "positional signature": (TypeError, lambda tf, m, x: m.signatures["serving_default"](x, x)),
}


@pytest.mark.parametrize("name", CALLS)
def test_calls_agree_with_tensorflow(real_tf, folder, name):
    ours, theirs = (
        as_lists(runtime, CALLS[name](runtime, runtime.saved_model.load(folder), runtime.constant(X)))
        for runtime in (tf, real_tf)
    )
    assert ours == theirs


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes_raise_as_in_tensorflow(real_tf, folder, name):
    error, call = MISTAKES[name]
    for runtime in tf, real_tf:
        with pytest.raises(error):
            call(runtime, runtime.saved_model.load(folder), runtime.constant(X))


def test_objects(folder):
    model = tf.saved_model.load(str(folder), tags=[tf.saved_model.SERVING])
    assert model.child.parent is model and model.parts[2]["deep"] is model.w
    assert not callable(model.child)
    assert (model.w.name, model.w.trainable, model.count.trainable) == ("w:0", True, False)
    assert Path(model.asset.asset_path.numpy().decode()).read_text() == "word"
    signature = model.signatures["serving_default"]
    assert signature.structured_input_signature[1]["a"] == tf.TensorSpec([None, 2], name="a")
    assert signature.structured_outputs["sum"].shape == [None, 2]
    assert [variable is model.w for variable in signature.trainable_variables] == [True]


def test_a_signature_outlives_its_model(folder):
    signature = tf.saved_model.load(folder).signatures["serving_default"]
    gc.collect()
    assert signature(a=X[:1] * 0, b=X[:1])["sum"].numpy().tolist() == [[5, 14]]


def test_explain(folder):
    model, x = tf.saved_model.load(folder), tf.constant(X)
    plans = [tf.explain(model, x), tf.explain(model.project, x), tf.explain(model.bare, x)]
    assert all(plan.kernels and not plan.host_steps for plan in plans)


def test_tables_are_refused_and_custom_gradients_are_kept(folder):
    model, x = tf.saved_model.load(folder), tf.constant(X)
    with pytest.raises(tf.errors.UnimplementedError, match="lookup table"):
        model.look_up(1)
    with pytest.raises(tf.errors.UnimplementedError, match="lookup table"):
        tf.saved_model.load(folder.parent / "table")
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = model.straight_through(x)
    assert tape.gradient(y, x).numpy().tolist() == np.ones_like(X).tolist()


def edited(folder, tmp_path, edit):
    copy = shutil.copytree(folder, tmp_path / "copy")
    model = schemas.SavedModel.FromString((copy / "saved_model.pb").read_bytes())
    edit(model.meta_graphs[0])
    (copy / "saved_model.pb").write_bytes(model.SerializeToString())
    return copy


def renaming(**names):
    def edit(meta_graph):
        for function in meta_graph.graph_def.library.function:
            for node in function.node_def:
                node.op = names.get(node.op, node.op)

    return edit


def test_load_lists_what_the_signatures_lack(folder, tmp_path):
    with pytest.raises(tf.errors.NotFoundError, match=r": Alpha, Zeta\.$"):
        tf.saved_model.load(edited(folder, tmp_path, renaming(Sub="Zeta", MatMul="Alpha", Floor="Unused")))


def test_other_functions_fail_when_called(folder, tmp_path):
    model = tf.saved_model.load(edited(folder, tmp_path, renaming(Mul="Zeta")))
    assert model.project(X).shape == [3, 2]
    for function in model, model.bare:
        with pytest.raises(tf.errors.NotFoundError, match="Zeta"):
            function(X)


def test_unusable_folders(folder, tmp_path):
    with pytest.raises(OSError, match="does not exist"):
        tf.saved_model.load(tmp_path)
    with pytest.raises(ValueError, match=r"train.*serve"):
        tf.saved_model.load(folder, tags="train")
    copy = edited(folder, tmp_path, lambda meta_graph: meta_graph.ClearField("object_graph_def"))
    with pytest.raises(tf.errors.UnimplementedError, match="TensorFlow 1"):
        tf.saved_model.load(copy)


def test_assets_stay_inside_the_folder(folder, tmp_path):
    copy = edited(folder, tmp_path, lambda graph: setattr(graph.asset_file_def[0], "filename", "../../other"))
    with pytest.raises(tf.errors.PermissionDeniedError, match="outside"):
        tf.saved_model.load(copy)


@pytest.mark.parametrize("name", ["saved_model.pb", "variables/variables.index", "variables/variables.data*"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_truncated_files(folder, tmp_path, name, kept):
    copy = shutil.copytree(folder, tmp_path / "copy")
    [path] = copy.glob(name)
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(tf.errors.DataLossError, match=path.name):
        tf.saved_model.load(copy)


@pytest.mark.parametrize("library", ["keras", pytest.param("tf_keras", marks=pytest.mark.full)])
def test_keras_exports(real_tf, tmp_path, library):
    keras = pytest.importorskip(library)
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input([8, 8, 3], name="image"),
            layers.Conv2D(4, 3, padding="same", activation="relu"),
            layers.BatchNormalization(),
            layers.MaxPool2D(),
            layers.Dropout(0.5),
            layers.Flatten(),
            layers.Dense(5, activation="softmax"),
        ]
    )
    images = np.random.default_rng(0).normal(size=(3, 8, 8, 3)).astype(np.float32)
    if library == "keras":
        model.export(str(tmp_path), verbose=False)
    else:  # a step of training gives the optimiser its slots
        model.compile(keras.optimizers.legacy.Adam(), "mse")
        model.train_on_batch(images, np.zeros((3, 5)))
        model.save(str(tmp_path))
    loaded = tf.saved_model.load(tmp_path)
    [served] = loaded.signatures["serving_default"](image=tf.constant(images)).values()
    for result in served, (loaded.serve if library == "keras" else loaded)(images):
        np.testing.assert_allclose(result.numpy(), model(images), rtol=1e-4, atol=1e-6)
    assert len(loaded.trainable_variables) == len(model.trainable_variables)
