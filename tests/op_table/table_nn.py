"""Softmax, normalisation, losses and the activation functions of `tf.nn`."""

import ml_dtypes
import numpy as np

from op_table.cases import Case, integers, normal, uniform

INF = np.inf


def floats(*values):
    return np.array(values, np.float32)


def nn(name, *arguments, **options):
    return lambda tf, *inputs: getattr(tf.nn, name)(*inputs, *arguments, **options)


def distributions(*shape, axis=-1, dtype=np.float32):
    weights = uniform(*shape)
    return (weights / weights.sum(axis, keepdims=True)).astype(dtype)


def classes(*shape, count, dtype=np.int32):
    return integers(*shape, low=0, high=count, dtype=dtype)


CASES = []

for name in ("softmax", "log_softmax"):
    CASES += [
        Case(f"{name}-rows", nn(name), [normal(5, 37)], atol=1e-5),
        Case(f"{name}-vector", nn(name), [normal(3)]),
        Case(f"{name}-one-class", nn(name), [normal(3, 1)]),
        Case(f"{name}-first-axis", nn(name, 0), [normal(3, 4, 5)]),
        Case(f"{name}-inner-axis", nn(name, -3), [normal(2, 3, 4, 5)]),
        Case(f"{name}-fed-axis", nn(name), [normal(2, 3, 4, 5), np.int32(1)]),
        Case(f"{name}-far-out", nn(name), [floats([1000, 999, 0], [-1000, -1001, -INF])]),
        Case(f"{name}-all-masked", nn(name), [floats([-INF, -INF], [0, 1])], differentiable=False),
        Case(f"{name}-no-rows", nn(name), [normal(0, 3)]),
        Case(f"{name}-no-classes", nn(name), [normal(3, 0)]),
        Case(f"{name}-axis-out-of-range", nn(name, 2), [normal(2, 3)], error=True),
        Case(f"{name}-integers", nn(name), [integers(2, 3)], error=True),
        *(
            Case(f"{name}-{np.dtype(dtype).name}", nn(name), [normal(3, 5, dtype=dtype)])
            for dtype in (np.float16, ml_dtypes.bfloat16, np.float64)
        ),
    ]


def fused(version="V3", **attrs):
    def function(tf, x, scale, offset, mean, variance):
        op = getattr(tf.raw_ops, f"FusedBatchNorm{version}")
        outputs = op(x=x, scale=scale, offset=offset, mean=mean, variance=variance, **attrs)
        return outputs[: 5 if attrs.get("is_training", True) else 3]  # TensorFlow leaves the rest unset

    return function


def batch(*shape, channels=3, running=None, dtype=np.float32):
    length = channels if running is None else running
    vectors = [normal(channels), normal(channels, seed=1), normal(length, seed=2), uniform(length, low=0.5)]
    return [normal(*shape, dtype=dtype), *vectors]


for training in (False, True):
    for label, version, attrs, inputs in [
        ("v1", "", {}, batch(2, 4, 5, 3)),
        ("v2-half", "V2", {}, batch(2, 2, 2, 3, dtype=np.float16)),
        ("wide", "V3", {"epsilon": 0.01}, batch(2, 3, 3, 37, channels=37)),
        ("channels-first", "V3", {"data_format": "NCHW"}, batch(2, 3, 4, 5)),
        ("volume", "V3", {"data_format": "NDHWC"}, batch(2, 2, 4, 5, 3)),
        ("volume-channels-first", "V3", {"data_format": "NCDHW"}, batch(2, 3, 2, 4, 5)),
        ("running", "V3", {"exponential_avg_factor": 0.25}, batch(2, 4, 5, 3)),
    ]:
        function = fused(version, is_training=training, **attrs)
        tolerance = 1e-2 if "half" in label else 2e-5
        CASES.append(Case(f"fused-batch-norm-{label}-{training}", function, inputs, atol=tolerance))

dense, sparse = nn("softmax_cross_entropy_with_logits"), nn("sparse_softmax_cross_entropy_with_logits")
LABELS = distributions(4, 5)


def raw_dense(tf, x):
    return tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=x, labels=tf.cast(LABELS, x.dtype))


def raw_sparse(tf, labels, x):
    return tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=labels)


def dense_of_scores(axis=-1):
    """TensorFlow's gradient holds only for labels that sum to one, wherever the inputs move."""

    def function(tf, scores, x):
        return tf.nn.softmax_cross_entropy_with_logits(scores / tf.reduce_sum(scores, axis, True), x, axis)

    return function


CASES += [
    Case("fused-batch-norm-no-running", fused(), batch(2, 4, 5, 3, running=0), atol=2e-5),
    Case("fused-batch-norm-one-pixel", fused(), batch(1, 1, 1, 3), differentiable=False, atol=2e-5),
    Case("fused-batch-norm-wrong-channels", fused(), batch(2, 4, 5, 2), error=True),
    Case("fused-batch-norm-wrong-rank", fused(), batch(4, 5, 3), error=True),
    Case(
        "fused-batch-norm-needs-running", fused(is_training=False), batch(2, 4, 5, 3, running=0), error=True
    ),
    Case("dense-rows", dense_of_scores(), [uniform(5, 37), normal(5, 37)]),
    Case("dense-vector", dense_of_scores(), [uniform(4), normal(4)]),
    Case("dense-sequence", dense_of_scores(), [uniform(2, 3, 4), normal(2, 3, 4)]),
    Case("dense-inner-axis", dense_of_scores(1), [uniform(2, 3, 4, 5), normal(2, 3, 4, 5)]),
    Case("dense-shared-labels", lambda tf, x: dense(tf, LABELS[:1], x), [normal(3, 5)]),
    Case(
        "dense-half",
        dense_of_scores(),
        [distributions(3, 4, dtype=np.float16), normal(3, 4, dtype=np.float16)],
    ),
    Case("dense-integer-labels", dense, [np.eye(3, dtype=np.int32), 1000 * normal(3, 3)]),
    Case("dense-no-rows", dense, [uniform(0, 3), normal(0, 3)]),
    Case("dense-both-outputs", raw_dense, [normal(4, 5)]),
    Case("dense-mismatch", dense, [uniform(2, 3), normal(2, 4)], error=True),
    Case("sparse-rows", sparse, [classes(19, count=37), normal(19, 37)]),
    Case("sparse-vector", sparse, [np.int64(2), normal(4)]),
    Case("sparse-sequence", sparse, [classes(2, 3, count=10, dtype=np.int64), normal(2, 3, 10)]),
    Case("sparse-half", sparse, [classes(3, count=4), normal(3, 4, dtype=np.float16)]),
    Case("sparse-masked", sparse, [np.array([0, 2]), floats([1, -INF, 2], [1000, 0, -1000])]),
    Case("sparse-no-rows", sparse, [classes(0, count=3), normal(0, 3)]),
    Case("sparse-both-outputs", raw_sparse, [classes(4, count=5), normal(4, 5, dtype=np.float64)]),
    Case("sparse-label-too-high", sparse, [np.array([0, 3]), normal(2, 3)], error=True),
    Case("sparse-label-negative", sparse, [np.array([-1, 0]), normal(2, 3)], error=True),
    Case("sparse-labels-transposed", sparse, [classes(3, 2, count=4), normal(2, 3, 4)], error=True),
    Case("sparse-no-classes", raw_sparse, [classes(0, count=1), normal(0, 0)], error=True),
    Case("sigmoid-loss", nn("sigmoid_cross_entropy_with_logits"), [uniform(5), floats(-100, -1, 0, 2, 100)]),
    Case("l2-loss", nn("l2_loss"), [normal(5, 37)]),
    Case("l2-loss-scalar", nn("l2_loss"), [normal(dtype=np.float64)]),
    Case("l2-loss-empty", nn("l2_loss"), [normal(0, 2, dtype=np.float16)]),
    Case("moments", nn("moments", [0, 1]), [normal(3, 5, 37)]),
    Case("moments-kept", nn("moments", [-1], keepdims=True), [normal(5, 37)]),
    Case("moments-far-from-zero", nn("moments", [1]), [1000 + normal(3, 64)], atol=2e-5),
    Case("moments-half", nn("moments", [0]), [normal(37, 3, dtype=np.float16)]),
    Case(
        "batch-normalization",
        nn("batch_normalization", 1e-3),
        [normal(4, 3), normal(3), uniform(3, low=0.5), normal(3, seed=1), normal(3, seed=2)],
    ),
    Case(
        "batch-normalization-bare",
        nn("batch_normalization", None, None, 1e-3),
        [normal(4, 3), normal(3), uniform(3)],
    ),
    Case("bias-add", nn("bias_add"), [normal(2, 4, 3), normal(3)]),
    Case("bias-add-channels-first", nn("bias_add", "NCW"), [normal(2, 3, 4), normal(3)]),
    Case("bias-add-unknown-format", nn("bias_add", "HWC"), [normal(2, 3), normal(3)], error=True),
    *(
        Case(name, nn(name), [4 * normal(37)])
        for name in ("relu", "relu6", "leaky_relu", "elu", "selu", "softsign", "silu", "gelu")
    ),
    Case("leaky-relu-of-integers", nn("leaky_relu", 0.5), [integers(7)]),
    Case("silu-with-beta", nn("silu"), [normal(37), np.float32(1.7)]),
    Case("gelu-approximate", nn("gelu", True), [2 * normal(37)], atol=1e-5),
    Case("gelu-of-integers", nn("gelu"), [integers(3)], error=True),
]
