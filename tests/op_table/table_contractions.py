"""Matrix products, convolution and pooling."""

import itertools

import ml_dtypes
import numpy as np

from op_table.cases import Case, integers, normal

CASES = []


def add(name, function, *inputs, **options):
    """A case whose results are sums, so that rounding is relative to the terms and not to the result."""
    options.setdefault("atol", 1e-4 if inputs[0].dtype.name in ("float32", "complex64") else None)
    CASES.append(Case(name, function, inputs, **options))


def bad(name, function, *shapes):
    CASES.append(Case(f"bad_{name}", function, [normal(*shape) for shape in shapes], error=True))


def samples(shapes, dtype=np.float32):
    if np.dtype(dtype).kind == "c":
        return [(normal(*s, seed=1) + 1j * normal(*s, seed=2)).astype(dtype) for s in shapes]
    if np.dtype(dtype).kind in "iu":
        return [integers(*s, low=0, high=6, dtype=dtype, seed=seed) for seed, s in enumerate(shapes)]
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def label(*parts):
    text = lambda part: "x".join(map(str, np.ravel(part))) if isinstance(part, tuple | list) else str(part)
    return "_".join(map(text, parts))


# TensorFlow rounds some 16-bit partial sums, and we round only the total.
LOOSE = {np.float16: {"atol": 3e-2}, ml_dtypes.bfloat16: {"atol": 0.25}}


def product(name, a, b, dtype=np.float32, **flags):
    function = lambda tf, a, b: tf.matmul(a, b, **flags)
    add(label("matmul", name, *flags), function, *samples([a, b], dtype), **LOOSE.get(dtype, {}))


for m, k, n in [(1, 1, 1), (1, 37, 70), (5, 3, 17), (13, 70, 1), (13, 17, 37), (67, 65, 70), (3, 700, 130)]:
    product(label(m, k, n), (m, k), (k, n))
for m, k, n in [(0, 3, 4), (3, 0, 4), (3, 4, 0)]:
    product(label(m, k, n), (m, k), (k, n))
    product(label("shared", m, k, n), (2, m, k), (k, n))
for batch_a, batch_b in [((), ()), ((3,), (3,)), ((2, 3), ()), ((), (3,)), ((2, 1), (3,))]:
    name = label("batch", batch_a, batch_b)
    product(name, (*batch_a, 5, 17), (*batch_b, 17, 37))
    product(name, (*batch_a, 17, 5), (*batch_b, 17, 37), transpose_a=True)
    product(name, (*batch_a, 5, 17), (*batch_b, 37, 17), transpose_b=True)
    product(name, (*batch_a, 17, 5), (*batch_b, 37, 17), adjoint_a=True, transpose_b=True)
product("empty_batch", (0, 2, 3), (1, 3, 4))
product("large_batch", (3, 50, 47), (3, 47, 49))
product("large_float64", (70, 67), (70, 65), np.float64, transpose_a=True)
for dtype in [np.float16, ml_dtypes.bfloat16, np.float64, np.int32, np.int64, np.complex64]:
    product(np.dtype(dtype).name, (5, 17), (17, 3), dtype)
    product(f"batch_{np.dtype(dtype).name}", (2, 17, 5), (3, 17), dtype, transpose_a=True, adjoint_b=True)
product("complex64", (3, 5), (3, 4), np.complex64, adjoint_a=True)
add(
    "matmul_widening",
    lambda tf, a, b: tf.matmul(a, b, output_type=tf.int32),
    *[np.full((3, 3), 99, "i1")] * 2,
)
add(
    "matmul_operator",
    lambda tf, a, b: (a @ b, np.ones((2, 5)) @ a, a @ [[1], [2], [3]]),
    normal(5, 3),
    normal(3, 4),
)
add(
    "matmul_not_finite",
    lambda tf, a, b: tf.matmul(a, b),
    np.float32([[0, 1], [np.inf, 1], [np.nan, 0]]),
    np.float32([[0, 1, np.inf], [1, 2, 3]]),
)
add(
    "matmul_same_batch",
    lambda tf, x, y: tf.raw_ops.BatchMatMul(x=x, y=y, adj_y=True),
    *samples([(2, 5, 3)] * 2),
)
add("matvec", lambda tf, a, b: tf.linalg.matvec(a, b), normal(13, 37), normal(37))
add(
    "matvec_batch",
    lambda tf, a, b: tf.linalg.matvec(a, b, transpose_a=True),
    normal(2, 1, 5, 3),
    normal(4, 5),
)
add("matrix_transpose", lambda tf, a: tf.linalg.matrix_transpose(a, conjugate=True), normal(2, 3, 5))
bad("matmul_inner", lambda tf, a, b: tf.matmul(a, b), (2, 3), (4, 5))
bad("matmul_batch", lambda tf, a, b: tf.matmul(a, b), (2, 2, 3), (3, 3, 5))
bad("matmul_vector", lambda tf, a, b: tf.matmul(a, b), (2, 3), (3,))
bad("matmul_rank", lambda tf, a, b: tf.raw_ops.MatMul(a=a, b=b), (1, 2, 3), (3, 2))
bad("matmul_dtypes", lambda tf, a: tf.matmul(a, tf.cast(a, tf.float64)), (2, 2))
bad("matmul_flags", lambda tf, a: tf.matmul(a, a, transpose_a=True, adjoint_a=True), (2, 2))
bad("matmul_no_broadcast", lambda tf, x, y: tf.raw_ops.BatchMatMul(x=x, y=y), (1, 2, 3), (2, 3, 2))
bad("matrix_transpose_vector", lambda tf, a: tf.linalg.matrix_transpose(a), (3,))


def by_slices(tf, x, w, strides, padding, dilations):
    """A grouped convolution from slices and products, which TensorFlow can differentiate on a CPU."""
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(w.shape[:2], dilations, strict=True)]
    axes = list(zip(x.shape[1:3], spans, strides, strict=True))
    if padding == "SAME":
        totals = [max((size - 1) // stride * stride + span - size, 0) for size, span, stride in axes]
        padding = [(0, 0), *((total // 2, total - total // 2) for total in totals), (0, 0)]
    x = x if padding == "VALID" else tf.pad(x, padding)
    groups = x.shape[3] // w.shape[2]
    total = 0
    for i, j in itertools.product(range(w.shape[0]), range(w.shape[1])):
        rows, columns = (
            slice(tap * dilation, tap * dilation + size - span + 1, stride)
            for tap, dilation, size, span, stride in zip(
                (i, j), dilations, x.shape[1:3], spans, strides, strict=True
            )
        )
        patch = x[:, rows, columns]
        patch = tf.reshape(patch, [*patch.shape[:3], groups, -1])
        total += tf.einsum("nhwgi,igo->nhwgo", patch, tf.reshape(w[i, j], [w.shape[2], groups, -1]))
    return tf.reshape(total, [*total.shape[:3], -1])


def channels_first(function):
    """From an NHWC function to the NCHW one."""
    return lambda tf, x, *rest: tf.transpose(function(tf, tf.transpose(x, [0, 2, 3, 1]), *rest), [0, 3, 1, 2])


def first_shape(shape):
    return shape[0], shape[3], shape[1], shape[2]


def convolution(kind, x, w, strides, padding, dilations=(1, 1), dtype=np.float32, layout="NHWC"):
    depthwise, is_empty = kind == "depthwise_conv2d", 0 in x
    arrange = (lambda items: items) if layout == "NHWC" else first_shape
    amounts = padding if isinstance(padding, str) else list(arrange(padding))

    def function(tf, x, w):
        w = tf.stop_gradient(w) if is_empty else w  # TensorFlow leaves that gradient uninitialised
        return getattr(tf.nn, kind)(x, w, list(arrange((1, *strides, 1))), amounts, layout, list(dilations))

    def reference(tf, x, w):
        w = tf.reshape(w, [*w.shape[:2], 1, -1]) if depthwise else w
        return by_slices(tf, x, w, strides, padding, dilations)

    plain = (
        dilations == (1, 1) and layout == "NHWC" and (strides[0] == strides[1] if depthwise else x[3] == w[2])
    )
    add(
        label(kind, x, w, "by", strides, padding, dilations, np.dtype(dtype).name, layout),
        function,
        *samples([arrange(x), w], dtype),
        reference=None if plain else reference if layout == "NHWC" else channels_first(reference),
        **LOOSE.get(dtype, {}),
    )


UNEVEN = [(0, 0), (2, 0), (1, 4), (0, 0)]
for kind, padding in itertools.product(["conv2d", "depthwise_conv2d"], ["SAME", "VALID", UNEVEN]):
    convolution(kind, (2, 5, 13, 3), (3, 3, 3, 17), (1, 1), padding)
    convolution(kind, (2, 8, 13, 17), (3, 3, 17, 1), (2, 2), padding)
    convolution(kind, (1, 13, 8, 3), (4, 2, 3, 2), (3, 3), padding)
    convolution(kind, (2, 7, 8, 3), (1, 1, 3, 5), (2, 2), padding)
    convolution(kind, (2, 9, 7, 3), (5, 2, 3, 2), (2, 1), padding)
    convolution(kind, (2, 9, 13, 3), (3, 2, 3, 2), (1, 1), padding, (2, 3))
    convolution(kind, (1, 9, 13, 3), (2, 3, 3, 1), (2, 3), padding, (3, 2))
    convolution(kind, (2, 6, 7, 3), (3, 2, 3, 2), (2, 1), padding, layout="NCHW")
for kind in ["conv2d", "depthwise_conv2d"]:
    convolution(kind, (1, 1, 1, 1), (3, 3, 1, 1), (1, 1), "SAME")
    convolution(kind, (3, 1, 13, 1), (1, 5, 1, 37), (1, 1), "SAME")
    convolution(kind, (1, 5, 5, 70), (3, 3, 70, 1), (1, 1), "SAME")
    convolution(kind, (2, 6, 8, 3), (2, 2, 3, 4), (2, 2), "VALID")
    convolution(kind, (0, 5, 5, 3), (3, 3, 3, 2), (1, 1), "SAME")
    convolution(kind, (2, 0, 5, 3), (3, 3, 3, 2), (1, 1), "SAME")
    for dtype in [np.float16, np.float64]:
        convolution(kind, (2, 5, 6, 3), (3, 3, 3, 2), (2, 2), "SAME", dtype=dtype)
# TensorFlow's kernel gives an empty result where its graphs refuse the shapes.
one_row_short = lambda tf, x, w: tf.nn.conv2d(x, tf.stop_gradient(w), 1, "VALID")
add("conv2d_one_row_short", one_row_short, normal(2, 2, 5, 3), normal(3, 3, 3, 2), reference=one_row_short)
convolution("conv2d", (2, 5, 13, 37), (3, 3, 37, 70), (1, 1), "SAME")
convolution("conv2d", (2, 5, 5, 70), (1, 1, 70, 37), (1, 1), "VALID")
convolution("conv2d", (2, 5, 6, 3), (2, 3, 3, 5), (1, 2), "SAME", dtype=np.int32)
convolution("conv2d", (2, 5, 7, 6), (3, 3, 2, 51), (1, 1), "SAME")
convolution("conv2d", (2, 5, 7, 6), (3, 2, 3, 2), (2, 2), "VALID")
convolution("conv2d", (2, 5, 7, 17), (3, 3, 1, 34), (2, 1), "SAME")
add(
    "conv2d_batches",
    lambda tf, x, w: tf.nn.conv2d(x, w, 2, "SAME"),
    normal(2, 3, 5, 4, 3),
    normal(3, 3, 3, 2),
)
add("conv1d", lambda tf, x, w: tf.nn.conv1d(x, w, 2, "SAME"), normal(2, 37, 3), normal(5, 3, 17))
add(
    "conv1d_long",
    lambda tf, x, w: tf.nn.conv1d(x, w, [1, 16, 1], "VALID"),
    normal(1, 300, 1),
    normal(64, 1, 5),
)
add("conv1d_batches", lambda tf, x, w: tf.nn.conv1d(x, w, 1, "VALID"), normal(2, 3, 7, 3), normal(2, 3, 4))
add(
    "conv1d_channels_first",
    lambda tf, x, w: tf.nn.conv1d(x, w, 2, "SAME", "NCW", 3),
    normal(2, 3, 13),
    normal(3, 3, 5),
    reference=lambda tf, x, w: channels_first(by_slices)(tf, x[:, :, None], w[None], (1, 2), "SAME", (1, 3))[
        :, :, 0
    ],
)
for size, stride, padding in [(10, 2, "SAME"), (9, 2, "SAME"), (7, 1, "VALID"), (17, 3, "VALID")]:
    add(
        label("conv2d_transpose", size, stride, padding),
        lambda tf, x, w, size=size, stride=stride, padding=padding: tf.nn.conv2d_transpose(
            x, w, [tf.shape(x)[0], size, size, 17], stride, padding
        ),
        normal(2, 5, 5, 3),
        normal(3, 3, 17, 3),
    )

HALVING = {"strides": [1, 2, 2, 1], "padding": "SAME"}
for op, channels in [("Conv2D", 2), ("DepthwiseConv2dNative", 6)]:
    add(
        f"{op}BackpropInput",
        lambda tf, w, g, op=op: getattr(tf.raw_ops, f"{op}BackpropInput")(
            input_sizes=[2, 5, 6, 3], filter=w, out_backprop=g, **HALVING
        ),
        normal(3, 3, 3, 2),
        normal(2, 3, 3, channels),
    )
    add(
        f"{op}BackpropFilter",
        lambda tf, x, g, op=op: getattr(tf.raw_ops, f"{op}BackpropFilter")(
            input=x, filter_sizes=[3, 3, 3, 2], out_backprop=g, **HALVING
        ),
        normal(2, 5, 6, 3),
        normal(2, 3, 3, channels),
    )
add(
    "Conv2DBackpropInput_spatial_sizes",
    lambda tf, w, g: tf.raw_ops.Conv2DBackpropInput(input_sizes=[5, 6], filter=w, out_backprop=g, **HALVING),
    normal(3, 3, 3, 2),
    normal(2, 3, 3, 2),
)


def bad_conv2d(name, strides=1, padding="VALID", dilations=None, x=(1, 4, 4, 4), w=(3, 3, 4, 2)):
    bad(f"conv2d_{name}", lambda tf, x, w: tf.nn.conv2d(x, w, strides, padding, dilations=dilations), x, w)


bad_conv2d("rank", x=(4, 4, 4))
bad_conv2d("filter_rank", w=(3, 4, 2))
bad_conv2d("channels", w=(3, 3, 3, 2))
bad_conv2d("groups", w=(3, 3, 2, 3))
bad_conv2d("no_depth", w=(3, 3, 0, 2))
bad_conv2d("too_small", x=(1, 1, 4, 4))
bad_conv2d("zero_stride", strides=0)
bad_conv2d("stride_count", strides=[1, 1, 1])
bad_conv2d("batch_stride", strides=[2, 1, 1, 1])
bad_conv2d("channel_dilation", dilations=[1, 1, 1, 2])
bad_conv2d("padding_name", padding="same")
bad_conv2d("padding_pairs", padding=[1, 1])
bad_conv2d("negative_padding", padding=[[0, 0], [-1, 0], [0, 0], [0, 0]])
bad_conv2d("batch_padding", padding=[[1, 0], [0, 0], [0, 0], [0, 0]])
bad(
    "depthwise_channels",
    lambda tf, x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "SAME"),
    (1, 4, 4, 2),
    (3, 3, 1, 1),
)
bad(
    "transpose_shape",
    lambda tf, x, w: tf.nn.conv2d_transpose(x, w, [1, 9, 9, 1], 2),
    (1, 2, 2, 1),
    (3, 3, 1, 1),
)
bad("transpose_length", lambda tf, x, w: tf.nn.conv2d_transpose(x, w, [4, 4], 2), (1, 2, 2, 1), (3, 3, 1, 1))


def pool(kind, name, x, ksize, strides, padding, **options):
    function = lambda tf, x: getattr(tf.nn, kind)(x, ksize, strides, padding)
    CASES.append(Case(label(kind, name, x.shape, ksize, strides, padding), function, [x], **options))


for kind in ["max_pool2d", "avg_pool2d"]:
    for padding in ["SAME", "VALID"]:
        pool(kind, "tiled", normal(2, 6, 8, 17), 2, 2, padding)
        pool(kind, "ragged", normal(2, 5, 13, 37), 2, 2, padding)
        pool(kind, "overlapping", normal(1, 8, 13, 3), 3, 2, padding)
        pool(kind, "dense", normal(2, 5, 6, 1), (4, 3), 1, padding)
        pool(kind, "gaps", normal(1, 13, 7, 70), (2, 1), (3, 2), padding)
        pool(kind, "ties", integers(2, 7, 8, 3, low=0, high=2, dtype=np.float32), 3, (2, 1), padding)
    pool(kind, "whole", normal(2, 7, 7, 37), 7, 1, "VALID")
    pool(kind, "oversized", normal(1, 1, 2, 3), 5, 2, "SAME")
    pool(kind, "empty", normal(0, 4, 4, 3), 2, 2, "VALID")
    pool(kind, "float16", normal(2, 5, 6, 3, dtype=np.float16), 3, 2, "SAME")
    pool(kind, "float64", normal(2, 5, 6, 3, dtype=np.float64), 3, 2, "SAME")
    add(
        f"{kind}_channels_first",
        lambda tf, x, kind=kind: getattr(tf.nn, kind)(x, (3, 2), (2, 1), "SAME", "NCHW"),
        normal(2, 3, 5, 7),
        reference=channels_first(lambda tf, x, kind=kind: getattr(tf.nn, kind)(x, (3, 2), (2, 1), "SAME")),
    )
    bad(f"{kind}_rank", lambda tf, x, kind=kind: getattr(tf.nn, kind)(x, 2, 2, "VALID"), (4, 4, 1))
    bad(f"{kind}_too_small", lambda tf, x, kind=kind: getattr(tf.nn, kind)(x, 5, 1, "VALID"), (1, 2, 2, 1))
    bad(f"{kind}_no_window", lambda tf, x, kind=kind: getattr(tf.nn, kind)(x, 0, 1, "VALID"), (1, 2, 2, 1))
    bad(
        f"{kind}_batch",
        lambda tf, x, kind=kind: getattr(tf.nn, kind)(x, [2, 1, 1, 1], 1, "VALID"),
        (2, 2, 2, 1),
    )
pool("max_pool2d", "explicit", normal(2, 5, 6, 3), 3, 2, [(0, 0), (2, 0), (1, 2), (0, 0)])
pool("max_pool2d", "int32", integers(2, 5, 6, 3, high=0), 3, 2, "SAME")
pool("max_pool2d", "uint8", integers(2, 5, 6, 3, low=0, high=256, dtype=np.uint8), 3, 2, "SAME")
NOT_FINITE = np.float32([[1, np.nan, -np.inf, -np.inf, 1, np.inf], [3, 2, -np.inf, -np.inf, np.inf, np.nan]])
pool("max_pool2d", "not_finite", NOT_FINITE.reshape(1, 2, 6, 1), 2, 2, "VALID")
pool("avg_pool2d", "not_finite", NOT_FINITE.reshape(1, 2, 6, 1), 2, 2, "VALID")
bad(
    "max_pool2d_padding",
    lambda tf, x: tf.nn.max_pool2d(x, 2, 1, [(0, 0), (2, 0), (0, 0), (0, 0)]),
    (1, 2, 2, 1),
)

POOL = {"ksize": [1, 3, 3, 1], **HALVING}


def routed(op):
    def function(tf, x, g):
        pooled = tf.raw_ops.MaxPool(input=x, **POOL)
        return getattr(tf.raw_ops, op)(orig_input=x, orig_output=pooled, grad=g, **POOL)

    return function


add("MaxPoolGrad", routed("MaxPoolGrad"), normal(2, 5, 6, 3), normal(2, 3, 3, 3))
add("MaxPoolGradGrad", routed("MaxPoolGradGrad"), integers(2, 5, 6, 3, dtype=np.float32), normal(2, 5, 6, 3))
add(
    "AvgPoolGrad",
    lambda tf, g: tf.raw_ops.AvgPoolGrad(orig_input_shape=[2, 5, 6, 3], grad=g, **POOL),
    normal(2, 3, 3, 3),
)
bad("MaxPoolGrad_shape", routed("MaxPoolGrad"), (2, 5, 6, 3), (2, 3, 2, 3))
bad("MaxPoolGradGrad_shape", routed("MaxPoolGradGrad"), (2, 5, 6, 3), (2, 3, 3, 3))
