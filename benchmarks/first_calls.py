"""Start-up and compile times, beside TensorFlow: first_calls.py [SAVED_MODEL ...].

Each measurement is a fresh process with an empty code cache. A SavedModel is run on random inputs of batch 1.
"""

import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time


def timed(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def addition(runtime):
    yield "import and one addition", timed(lambda: importlib.import_module(runtime).add(1.0, 2.0))


def lengths(runtime):
    tf = importlib.import_module(runtime)
    weights = [tf.fill([64, 64], 0.01 * n) for n in range(1, 5)]

    @tf.function(input_signature=[tf.TensorSpec([2, None, 64])])
    def attention(x):
        length = tf.shape(x)[1]
        q, k, v = (tf.transpose(tf.reshape(x @ w, [2, length, 4, 16]), [0, 2, 1, 3]) for w in weights[:3])
        visible = tf.range(length)[:, None] >= tf.range(length)
        scores = tf.where(visible, tf.matmul(q, k, transpose_b=True) / 4, -1e9)
        return tf.reshape(tf.transpose(tf.nn.softmax(scores) @ v, [0, 2, 1, 3]), tf.shape(x)) @ weights[3]

    inputs = [tf.ones([2, length, 64]) for length in range(1, 201)]
    for label in "first", "second":
        yield f"attention on 200 lengths, {label} pass", timed(lambda: [attention(x) for x in inputs])


def chain(runtime, count):
    tf = importlib.import_module(runtime)

    @tf.function
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(y := x)
            for _ in range(int(count) // 2):
                y = tf.sin(y) + 0.25
        return y, tape.gradient(y, x)

    yield f"first gradient of a chain of {count} ops", timed(slope, tf.ones([8]))


def model(runtime, path):
    tf, np = importlib.import_module(runtime), importlib.import_module("numpy")
    start = time.perf_counter()
    loaded = tf.saved_model.load(path)
    serve = loaded.signatures["serving_default"]
    inputs = {
        name: tf.cast(np.random.standard_normal([size or 1 for size in spec.shape]), spec.dtype)
        for name, spec in serve.structured_input_signature[1].items()
    }
    serve(**inputs)
    name = os.path.basename(os.path.normpath(path))
    yield f"{name}: load and first result", time.perf_counter() - start
    yield f"{name}: a later call", statistics.median(timed(lambda: serve(**inputs)) for _ in range(100))


def measure(runtime, job):
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "RILLET_CACHE_DIR": cache}
        command = [sys.executable, __file__, "--worker", runtime, *job]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return {
        label: float(seconds) for label, seconds in (line.split("\t") for line in done.stdout.splitlines())
    }


def main(paths):
    print(f"{'':48}{'TensorFlow':>12}{'rillet':>12}{'ratio':>8}")
    for job in (
        ["addition"],
        ["lengths"],
        ["chain", "2000"],
        ["chain", "20000"],
        *(["model", p] for p in paths),
    ):
        theirs, ours = measure("tensorflow", job), measure("rillet", job)
        for label in ours:
            times = "".join(f"{each[label] * 1e3:9.1f} ms" for each in (theirs, ours))
            print(f"{label:48}{times}{theirs[label] / ours[label]:7.1f}x", flush=True)


if __name__ == "__main__" and sys.argv[1:2] == ["--worker"]:
    sys.modules.update(jax=None, scipy=None)  # optional imports that would slow TensorFlow's start
    for result in globals()[sys.argv[3]](sys.argv[2], *sys.argv[4:]):
        print(*result, sep="\t")
elif __name__ == "__main__":
    main(sys.argv[1:])
