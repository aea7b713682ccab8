"""Write one serve workload as a SavedModel and as ONNX: export.py MODEL SIZE_JSON FOLDER."""

import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from workloads import INPUT_SETS


def tabular(batch, widths):
    hidden = [keras.layers.Dense(n, activation="relu") for n in widths[1:-1]]
    layers = [keras.Input(widths[:1]), *hidden, keras.layers.Dense(widths[-1], activation="softmax")]
    return keras.Sequential(layers), (batch, widths[0])


def text_lstm(batch, steps, features, hidden):
    both_ways = keras.layers.Bidirectional(keras.layers.LSTM(hidden))
    layers = [keras.Input((steps, features)), both_ways, keras.layers.Dense(5)]
    return keras.Sequential(layers), (batch, steps, features)


def application(name, batch, side):
    shape = (side, side, 3)
    model = getattr(keras.applications, name)(weights=None, input_shape=shape, classifier_activation=None)
    # One training pass sets the batch statistics, so activations keep a realistic scale.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(np.random.standard_normal((4, *shape)).astype("float32"), training=True)
    return model, (batch, *shape)


def main(name, size, folder):
    keras.utils.set_random_seed(0)
    model, shape = globals()[name](**size) if name in globals() else application(name, **size)
    np.save(folder / "inputs.npy", np.random.standard_normal((INPUT_SETS, *shape)).astype("float32"))
    model.export(folder / "saved_model", input_signature=[tf.TensorSpec((None, *shape[1:]), name="x")])
    fixed_input = "x:0[" + ",".join(map(str, shape)) + "]"
    options = [
        "--opset",
        "17",
        "--inputs",
        fixed_input,
        "--rename-inputs",
        "x",
        "--output",
        folder / "model.onnx",
    ]
    command = [sys.executable, "-m", "tf2onnx.convert", "--saved-model", folder / "saved_model", *options]
    subprocess.run(command, check=True)


main(sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3]))
