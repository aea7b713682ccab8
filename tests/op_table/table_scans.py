"""Running sums and products, and norms."""

import itertools

import numpy as np

from op_table.cases import Case, integers, normal, uniform

ZEROS = np.array([[4, 0, 6, 2, 3], [2, 0, 3, 0, 5], [0, 0, 0, 2, 0], [1, 2, 3, 4, 0]], np.float32)
CASES = []

for name, exclusive, reverse in itertools.product(("cumsum", "cumprod"), (False, True), (False, True)):
    label = name + "_exclusive" * exclusive + "_reverse" * reverse

    def along(axis, name=name, exclusive=exclusive, reverse=reverse):
        return lambda tf, x: getattr(tf.math, name)(x, axis, exclusive, reverse)

    CASES += [
        Case(f"{label}_middle_axis", along(-2), [normal(2, 5, 3)], atol=1e-5),
        Case(f"{label}_zeros", along(1), [ZEROS], atol=1e-5),
        Case(f"{label}_empty", along(0), [normal(0, 3)]),
        Case(f"{label}_integers", along(0), [integers(37, dtype=np.int8)]),
    ]

CASES += [
    Case("cumsum_half", lambda tf, x: tf.cumsum(x), [uniform(7, dtype=np.float16)]),
    Case("cumsum_nan", lambda tf, x: tf.cumsum(x), [np.float32([1, np.inf, np.nan, 2])]),
    Case("cumprod_complex", lambda tf, x: tf.math.cumprod(x), [(normal(4) + 1j).astype(np.complex64)]),
    Case("cumsum_axis_as_input", lambda tf, x, axis: tf.cumsum(x, axis), [normal(3, 4), np.int64(-1)]),
    Case("cumsum_bad_axis", lambda tf, x: tf.cumsum(x, 2), [normal(3, 4)], error=True),
    Case("cumsum_scalar", lambda tf, x: tf.cumsum(x), [normal()], error=True),
    Case("cumsum_two_axes", lambda tf, x: tf.cumsum(x, [0, 1]), [normal(3, 4)], error=True),
    Case("norm_zero_row", lambda tf, x: tf.norm(x, axis=1), [np.float32([[0, 0], [5, 12]])]),
    Case("norm_keepdims", lambda tf, x: tf.linalg.norm(x, keepdims=True), [normal(3, 37)]),
    Case("norm_empty", lambda tf, x: tf.norm(x, axis=0), [normal(0, 3)]),
    Case("norm_half", lambda tf, x: tf.norm(x), [normal(9, dtype=np.float16)]),
    Case("norm_complex", lambda tf, x: [tf.norm(x), tf.norm(x, 1)], [(normal(4) + 1j).astype(np.complex64)]),
    Case("norm_integers", lambda tf, x: tf.norm(x, 1), [integers(5)]),
    Case("norm_bad_order", lambda tf, x: tf.norm(x, -1), [normal(3)], error=True),
    Case("norm_bad_matrix_order", lambda tf, x: tf.norm(x, 3, (0, 1)), [normal(3, 3)], error=True),
    Case("norm_repeated_axis", lambda tf, x: tf.norm(x, axis=(1, 1)), [normal(3, 3)], error=True),
]
for order, axis in [
    *itertools.product(("euclidean", 1, 2, 3, 0.5, np.inf), (None, -1)),
    *itertools.product(("fro", 1, np.inf), ((-2, -1), (2, 0))),
]:
    CASES.append(
        Case(f"norm_{order}_{axis}", lambda tf, x, o=order, a=axis: tf.norm(x, o, a), [normal(2, 3, 4)])
    )
