"""Models that Keras 3 exports give TensorFlow's outputs, all in native code."""

import numpy as np
import pytest

import rillet as tf


def mlp(keras):
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((13,)),
            layers.Dense(37, activation="gelu"),
            layers.Dropout(0.5),
            layers.LayerNormalization(),
            layers.Dense(5, activation="softmax"),
        ]
    )


def convnet(keras):
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((17, 19, 3)),
            layers.Conv2D(7, 3, padding="same"),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.MaxPooling2D(),
            layers.SeparableConv2D(9, 3, strides=2),
            layers.Conv2DTranspose(4, 3, strides=2),
            layers.AveragePooling2D(2),
            layers.Flatten(),
            layers.Dense(5),
        ]
    )


def attention(keras):
    x = keras.Input((11, 16))
    y = keras.layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True)
    y = keras.layers.LayerNormalization()(x + y)
    return keras.Model(x, keras.layers.Dense(16)(y))


def application(name):
    def build(keras):
        return getattr(keras.applications, name)(weights=None, input_shape=(64, 64, 3), include_top=False)

    return pytest.param(build, id=name)


def export(real_tf, build, folder):
    """Save a model, and give inputs with TensorFlow's outputs."""
    import keras

    keras.utils.set_random_seed(0)
    model, random = build(keras), np.random.default_rng(0)
    for weight in model.weights:  # Keras starts these at 0 or 1, which would hide a wrongly folded one
        if weight.name in ("bias", "beta", "moving_mean", "gamma", "moving_variance"):
            weight.assign(weight.numpy() + random.uniform(-0.2, 0.2, weight.shape).astype("float32"))
    model.export(str(folder), verbose=False)
    inputs = [random.normal(size=(n, *model.input_shape[1:])).astype("float32") for n in (1, 3, 2)]
    return [(x, model(x).numpy()) for x in inputs]


def check(folder, examples):
    model = tf.saved_model.load(str(folder))
    for x, expected in examples:
        np.testing.assert_allclose(model.serve(x), expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())
        assert tf.explain(model.serve, x).host_steps == []


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "build", [mlp, convnet, attention, *map(application, ["MobileNetV2", "ResNet50", "EfficientNetB0"])]
)
def test_export_runs_natively(real_tf, tmp_path, build):
    check(tmp_path, export(real_tf, build, tmp_path))
