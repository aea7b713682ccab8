import shutil

import numpy as np
import pytest

import rillet as tf

NUMERIC = ["float16", "float32", "float64", "complex64", "int8", "int32", "int64", "uint8", "uint64", "bool"]
VALUES = {
    **{name: np.arange(6).reshape(2, 3).astype(name) for name in NUMERIC},
    "scalar": np.float32(2.5),
    "empty": np.zeros((0, 3), np.float32),
    "text": np.array([[b"", b"a\0"], [b"\xff" * 300, "é".encode()]], object),
    "word": b"one",
}


def save(real_tf, prefix, values, slices=None):
    tensors = [real_tf.constant(value) for value in values.values()]
    real_tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(values),
        shape_and_slices=slices or [""] * len(values),
        tensors=tensors,
    )
    return str(prefix)


def merged(real_tf, prefixes, prefix):
    real_tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=prefixes, destination_prefix=str(prefix), delete_old_dirs=False
    )
    return prefix


def test_every_kind_of_tensor_over_two_shards(real_tf, tmp_path):
    items = list(VALUES.items())
    parts = [save(real_tf, tmp_path / f"part{at}", dict(items[at::2])) for at in range(2)]
    prefix = merged(real_tf, parts, tmp_path / "both")
    assert tf.train.list_variables(prefix) == real_tf.train.list_variables(str(prefix))
    reader = tf.train.load_checkpoint(prefix)
    for name, value in VALUES.items():
        np.testing.assert_array_equal(reader.get_tensor(name), value, strict=True)
        assert reader.get_variable_to_dtype_map()[name].name == real_tf.constant(value).dtype.name
    assert reader.get_tensor("float32").ctypes.data % 64 == 0
    assert reader.has_tensor("text") and not reader.has_tensor("")
    with pytest.raises(tf.errors.NotFoundError, match="absent"):
        reader.get_tensor("absent")

    (tmp_path / "both.data-00001-of-00002").unlink()
    assert tf.train.load_variable(prefix, "float16:0").shape == (2, 3)
    with pytest.raises(tf.errors.NotFoundError, match="data-00001"):
        reader.get_tensor("float32")


def test_slices_are_joined(real_tf, tmp_path):
    whole = np.arange(20000 * 2, dtype=np.float32).reshape(-1, 2)
    parts = [
        save(real_tf, tmp_path / f"p{a}", {"w": whole[a:b]}, [f"20000 2 {a},{b - a}:-"])
        for a, b in [(0, 63), (63, 127), (127, 9000), (9000, 20000)]
    ]
    prefix = merged(real_tf, parts, tmp_path / "all")
    assert tf.train.list_variables(prefix) == [("w", [20000, 2])]
    np.testing.assert_array_equal(tf.train.load_variable(prefix, "w"), whole)


def test_an_index_of_many_blocks(real_tf, tmp_path):
    values = {f"{at:04}" + "x" * 600: np.int32(at) for at in range(1000)}
    reader = tf.train.load_checkpoint(save(real_tf, tmp_path / "many", values))
    assert {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()} == values


@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
def test_damage_is_reported_or_harmless(real_tf, tmp_path, suffix):
    values = {"a": np.float32([1, 2]), "b": np.array([b"xy", b"z"], object)}
    prefix = save(real_tf, tmp_path / "c", values)
    path = tmp_path / f"c{suffix}"
    good = path.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 0x81]) + good[at + 1 :] for at in range(len(good))]
    for data in [*flipped, *(good[:at] for at in range(len(good)))]:
        path.write_bytes(data)
        try:
            found = {name: tf.train.load_variable(prefix, name).tolist() for name in values}
        except tf.errors.DataLossError as error:
            assert str(path) in error.message
        else:  # only an index has bytes that mean nothing
            assert suffix == ".index" and len(data) == len(good)
            assert found == {name: value.tolist() for name, value in values.items()}


def test_a_folder_opens_its_latest_checkpoint_even_after_a_move(real_tf, tmp_path):
    variable = real_tf.Variable(1.0)
    checkpoint = real_tf.train.Checkpoint(v=variable)
    checkpoint.save(str(tmp_path / "old/ckpt"))
    variable.assign(2.0)
    checkpoint.save(str(tmp_path / "old/ckpt"))
    (tmp_path / "old/checkpoint").write_text(f'model_checkpoint_path: "{tmp_path.as_posix()}/old/ckpt-2"')
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert tf.train.load_variable(tmp_path / "new", "v/.ATTRIBUTES/VARIABLE_VALUE") == 2.0


def test_missing_checkpoints(tmp_path):
    with pytest.raises(ValueError, match="checkpoint"):
        tf.train.load_checkpoint(tmp_path)
    with pytest.raises(tf.errors.NotFoundError, match="nothing"):
        tf.train.load_checkpoint(tmp_path / "nothing")
