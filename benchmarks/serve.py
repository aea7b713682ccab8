"""Load an exported model in each serving runtime: NumPy in, NumPy out, float32 throughout."""

import importlib
import os

import numpy as np

from workloads import Entry


def on_tf(folder, xs, mode):
    tf = importlib.import_module(os.environ["RUNTIME"])
    model = tf.saved_model.load(str(folder / "saved_model"))
    call = tf.function(model.serve, jit_compile=True) if mode == "xla" else model.serve
    return lambda i, _keep_alive=model: call(tf.constant(xs[i])).numpy()


def on_onnxruntime(folder, xs, mode):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return lambda i: session.run(None, {"x": xs[i]})[0]


def on_openvino(folder, xs, mode):
    import openvino

    options = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(folder / "model.onnx", "CPU", options).create_infer_request()
    return lambda i: request.infer([xs[i]], share_inputs=True)[0]


def build(engine, mode, folder):
    return Entry(globals()[f"on_{engine}"](folder, list(np.load(folder / "inputs.npy")), mode))
