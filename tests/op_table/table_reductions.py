"""Sums, extremes, their positions, statistics and checks."""

import ml_dtypes
import numpy as np

from op_table.cases import Case, booleans, integers, normal, uniform

NAN, INF = np.nan, np.inf


def floats(*values, dtype=np.float32):
    return np.array(values, dtype)


def call(name, *arguments, **options):
    return lambda tf, *inputs: getattr(tf.math, name)(*inputs, *arguments, **options)


def layouts(name, sample, **tolerances):
    """One reduction over every arrangement of axes."""
    for label, shape, axis, keepdims in [
        ("all", (5, 37), None, False),
        ("all-kept", (3, 4), None, True),
        ("rows", (5, 37), -1, False),
        ("columns", (37, 19), 0, False),
        ("middle-kept", (3, 7, 5), 1, True),
        ("apart", (3, 4, 5, 2), [2, -4], False),
        ("inner-pair", (2, 3, 4, 17), (1, 2), False),
        ("no-axes", (3, 2), [], False),
        ("unit-axis", (3, 1), 1, False),
        ("scalar", (), None, False),
        ("of-nothing", (0, 3), 0, False),
        ("to-nothing", (0, 3), 1, False),
    ]:
        smooth = (name, label) != ("reduce_logsumexp", "of-nothing")  # the logarithm of zero
        yield Case(
            f"{name}-{label}",
            call(name, axis, keepdims),
            [sample(*shape)],
            differentiable=smooth,
            **tolerances,
        )
    for keepdims in (False, True):
        inputs = [sample(3, 4, 5), np.array([-1, 0], np.int64)]
        yield Case(f"{name}-fed-axes-{keepdims}", call(name, keepdims=keepdims), inputs, **tolerances)
    yield Case(f"{name}-axis-out-of-range", call(name, 2), [sample(2, 3)], error=True)
    yield Case(f"{name}-duplicate-axes", call(name, [0, -2]), [sample(2, 3)], error=True)


def near_one(*shape):
    return uniform(*shape, low=0.8, high=1.25)


def with_ties(*shape):
    return integers(*shape, low=-2, high=3, dtype=np.float32)


SPECIAL = floats(
    [1, NAN, 2], [INF, 1, 2], [-INF, -INF, -INF], [INF, -INF, 0], [NAN, NAN, NAN], [NAN, -INF, 3]
)
COMPLEX = (normal(3, 4) + 1j * normal(3, 4, seed=1)).astype(np.complex64)

CASES = [
    *layouts("reduce_sum", normal, atol=1e-5),
    *layouts("reduce_mean", normal),
    *layouts("reduce_prod", near_one),
    *layouts("reduce_max", with_ties),
    *layouts("reduce_min", with_ties),
    *layouts("reduce_all", lambda *shape: uniform(*shape) < 0.95),
    *layouts("reduce_any", lambda *shape: uniform(*shape) < 0.05),
    *layouts("reduce_logsumexp", normal),
    *layouts("reduce_variance", normal),
]

for name in ("reduce_sum", "reduce_mean", "reduce_prod", "reduce_max", "reduce_min"):
    for dtype in (np.int8, np.uint8, np.int32, np.int64, np.float16, ml_dtypes.bfloat16, np.float64):
        exact = np.dtype(dtype).kind in "iu"
        x = integers(5, 7, low=-100, high=100, dtype=dtype) if exact else near_one(5, 7).astype(dtype)
        function = lambda tf, x, name=name: [getattr(tf, name)(x, axis) for axis in (0, 1)]
        CASES.append(Case(f"{name}-{np.dtype(dtype).name}", function, [x]))
    CASES += [
        Case(f"{name}-special", call(name, 1), [SPECIAL], differentiable=name != "reduce_prod"),
        Case(f"{name}-of-no-integers", call(name, 0), [integers(0, 2)]),
        Case(f"{name}-of-bools", call(name), [booleans(3)], error=True),
    ]

for name in ("argmax", "argmin"):
    CASES += [
        Case(f"{name}-default-axis", call(name), [with_ties(37, 19)], differentiable=False),
        Case(f"{name}-rows", call(name, -1, "int32"), [with_ties(5, 37)], differentiable=False),
        Case(f"{name}-fed-axis", call(name), [integers(3, 4, 5), np.int32(1)]),
        Case(f"{name}-special", call(name, 1), [SPECIAL], differentiable=False),
        Case(f"{name}-half", call(name, 1), [SPECIAL.astype(np.float16)], differentiable=False),
        Case(f"{name}-uint8", call(name, 1), [integers(4, 70, low=0, high=256, dtype=np.uint8)]),
        Case(f"{name}-bool", call(name, 1), [booleans(6, 3)]),
        Case(f"{name}-no-rows", call(name, 1), [integers(0, 3)]),
        Case(f"{name}-empty-axis", call(name, 0), [normal(0, 3)], error=True),
        Case(f"{name}-scalar", call(name), [normal()], error=True),
        Case(f"{name}-list-of-axes", call(name, [1]), [normal(2, 3)], error=True),
    ]


def asserting(tf, x):
    tf.debugging.Assert(tf.reduce_all(x > 0), ["x is", x])
    tf.no_op()
    return x + 1


CASES += [
    *(
        Case(f"{name}-complex", call(name, 0), [COMPLEX])
        for name in ("reduce_sum", "reduce_mean", "reduce_prod")
    ),
    Case("variance-complex", call("reduce_variance", 1), [COMPLEX]),
    Case("variance-of-integers", call("reduce_variance"), [integers(3)], error=True),
    Case("std", call("reduce_std", 1), [normal(4, 37)]),
    Case("mean-does-not-overflow", call("reduce_mean", 0), [np.full((3, 2), 2**30 + 1, np.int32)]),
    Case("sum-large", call("reduce_sum", 0), [uniform(1031, 131)]),
    Case("argmax-large", call("argmax", 1), [integers(1031, 131)]),
    Case("prod-with-zeros", call("reduce_prod", 1), [floats([2, 0, 3, 5], [0, 2, 0, 3], [0, 0, 0, 2])]),
    Case("prod-underflows", call("reduce_prod"), [floats(1e-30, 1e-30)], atol=0),
    Case("prod-with-infinity", call("reduce_prod", 1), [floats([INF, 2, 3], [2, NAN, 3])]),
    Case(
        "prod-of-extents",
        lambda tf, x: tf.reshape(x, [-1, tf.reduce_prod(tf.shape(x)[1:])]),
        [normal(2, 3, 4)],
    ),
    Case("logsumexp-far-out", call("reduce_logsumexp", 1), [floats([1000, 999], [-1000, -INF])]),
    Case("logsumexp-special", call("reduce_logsumexp", 1), [SPECIAL], differentiable=False),
    Case("raw-sum", lambda tf, x: tf.raw_ops.Sum(input=x, axis=[0, 2], keep_dims=True), [normal(2, 3, 4)]),
    Case("assert-holds", asserting, [uniform(5)]),
    Case("assert-fails", asserting, [normal(5)], error=True),
    Case(
        "assert-needs-a-scalar",
        lambda tf, c: tf.raw_ops.Assert(condition=c, data=[c]) or c,
        [booleans(2)],
        error=True,
    ),
    Case("check-numerics", lambda tf, x: tf.debugging.check_numerics(x, "x"), [normal(3, 37)]),
    Case("check-numerics-fails", lambda tf, x: tf.debugging.check_numerics(x, "x"), [SPECIAL], error=True),
]
