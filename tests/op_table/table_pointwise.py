"""Arithmetic, elementary functions, logic, activations and Python's operators."""

import ml_dtypes
import numpy as np

from op_table.cases import Case, booleans, integers, normal, uniform

BFLOAT16 = ml_dtypes.bfloat16
SPECIAL = np.array([0.0, -0.0, 1, -1, 0.5, -0.5, 2.5, -2, 3, 6, np.inf, -np.inf, np.nan], np.float32)
SPECIAL_PAIRS = [SPECIAL[:, None], SPECIAL]
EMPTY = np.zeros((0, 3), np.float32)
WORDS = np.array([b"a", b"", b"b\0"], object)
LARGE = 65_551  # eager calls of this size are compiled
CASES = []


def case(name, function, *inputs, **options):
    CASES.append(Case(name, function, inputs, **options))


def bad(name, function, *inputs, **options):
    case(name, function, *inputs, error=True, **options)


def raw(op, names="x y", **attrs):
    def call(tf, *inputs):
        return getattr(tf.raw_ops, op)(**dict(zip(names.split(), inputs, strict=False)), **attrs)

    return call


def public(name):
    return lambda tf, *inputs: (getattr(tf.math, name, None) or getattr(tf, name))(*inputs)


def complexes(*shape, seed=0):
    return (normal(*shape, seed=seed) + 1j * normal(*shape, seed=seed + 10)).astype(np.complex64)


def nonzero(*shape, dtype=np.int32):
    values = integers(*shape, seed=1)
    return np.where(values == 0, 7, values).astype(dtype)


# Functions of one input, each on a range inside its domain

ANYWHERE, POSITIVE, INSIDE_ONE = (-3, 3), (0.1, 4), (-0.9, 0.9)
UNARY = {
    name: (public(name), domain)
    for domain, names in [
        (ANYWHERE, "abs negative square sign floor ceil round exp expm1 sin cos atan sinh cosh tanh asinh"),
        (ANYWHERE, "erf erfc sigmoid softplus is_nan is_inf is_finite"),
        (POSITIVE, "sqrt rsqrt reciprocal log log1p"),
        (INSIDE_ONE, "tan asin acos atanh"),
        ((1.1, 5), "acosh"),
    ]
    for name in names.split()
}
UNARY |= {
    op: (raw(op, "features"), (-8, 8)) for op in ["Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softsign"]
}
UNARY["Inv"] = raw("Inv"), POSITIVE

for name, (function, (low, high)) in UNARY.items():
    case(name, function, uniform(3, 37, low=low, high=high))
    case(f"{name}_float64", function, uniform(19, low=low, high=high, dtype=np.float64))
    case(f"{name}_float16", function, uniform(37, low=low, high=high, dtype=np.float16), differentiable=False)
    case(f"{name}_special", function, SPECIAL, differentiable=False)
for name in ["exp", "negative", "Relu", "erf", "sigmoid", "rsqrt"]:
    function, (low, high) = UNARY[name]
    case(f"{name}_scalar", function, uniform(low=low, high=high))
    case(f"{name}_empty", function, EMPTY)
    case(f"{name}_bfloat16", function, uniform(37, low=low, high=high, dtype=BFLOAT16))
for name in ["Elu", "softplus", "sigmoid", "Relu"]:
    case(f"{name}_large", UNARY[name][0], normal(LARGE))
    case(
        f"{name}_far_out", UNARY[name][0], np.float32([-1e30, -200, -80, -20, 20, 80, 200, 1e30]), atol=1e-30
    )
for name in ["abs", "sign", "Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softsign"]:
    case(f"{name}_at_kinks", UNARY[name][0], np.float32([0, -0.0, 6, 1, -1]))
for name in ["abs", "negative", "square", "sign", "Relu", "Relu6"]:
    case(f"{name}_int32", UNARY[name][0], integers(37))
    case(f"{name}_int8", UNARY[name][0], np.int8([-128, -1, 0, 5, 127]))
for name in ["abs", "sign", "square", "exp", "log", "sqrt", "rsqrt", "reciprocal", "sin", "tanh", "sigmoid"]:
    case(f"{name}_complex", UNARY[name][0], complexes(5))

case("rint_halves", public("rint"), np.float32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 2.6, 1e10]))
case("Round_int32", raw("Round"), integers(5))
case("Conj", raw("Conj", "input"), complexes(5))
for alpha in [-0.5, 0.0, 1.5]:
    case(f"LeakyRelu_alpha_{alpha}", raw("LeakyRelu", "features", alpha=alpha), normal(37))
bad("exp_of_integers", public("exp"), integers(3))
bad("negative_of_unsigned", public("negative"), np.uint8([1]))
bad("round_of_complex", public("round"), complexes(2))

# The ops that give gradients

GRADIENT_OPS = {
    "y dy": ["SigmoidGrad", "TanhGrad", "SqrtGrad", "RsqrtGrad", "ReciprocalGrad", "InvGrad"],
    "gradients features": ["ReluGrad", "Relu6Grad", "LeakyReluGrad", "SoftplusGrad", "SoftsignGrad"],
    "gradients outputs": ["EluGrad", "SeluGrad"],
}
for names, ops in GRADIENT_OPS.items():
    for op in ops:
        # TensorFlow cannot differentiate SoftsignGrad.
        case(
            op, raw(op, names), normal(2, 37), 4 * normal(2, 37, seed=1), differentiable=op != "SoftsignGrad"
        )
        case(f"{op}_special", raw(op, names), *np.broadcast_arrays(*SPECIAL_PAIRS), differentiable=False)
for op in GRADIENT_OPS["y dy"]:
    case(f"{op}_complex", raw(op, "y dy"), complexes(5), complexes(5, seed=1))
bad("ReluGrad_does_not_broadcast", raw("ReluGrad", "gradients features"), normal(2, 3), normal(3))
bad("TanhGrad_does_not_broadcast", raw("TanhGrad", "y dy"), normal(3), normal(1))

# Functions of two inputs

COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
EXACT = ["add", "subtract", "multiply", "maximum", "minimum", "floordiv", "floormod", "truncatediv", "divide"]
INEXACT = ["squared_difference", "atan2", "divide_no_nan", "multiply_no_nan", "xlogy", "pow", "realdiv"]
BINARY = {name: public(name) for name in [*COMPARISONS, *EXACT, *INEXACT]}
BINARY |= {op: raw(op) for op in ["Add", "Div", "Xdivy"]}

for name, function in BINARY.items():
    case(name, function, uniform(3, 1, 37, low=0.5, high=4), uniform(2, 1, low=0.5, high=2))
    case(f"{name}_special", function, *SPECIAL_PAIRS, differentiable=False)
    halves = (uniform(37, low=0.5, high=4, dtype=np.float16, seed=seed) for seed in (0, 1))
    case(f"{name}_float16", function, *halves, differentiable=False)
for name in [*COMPARISONS, *EXACT, "Div"]:
    case(f"{name}_int32", BINARY[name], integers(3, 37), nonzero(37))
    case(f"{name}_uint8", BINARY[name], integers(37, dtype=np.uint8), nonzero(37, dtype=np.uint8))
for name in ["add", "multiply", "divide", "maximum", "pow"]:
    case(f"{name}_scalars", BINARY[name], np.float32(1.5), np.float32(2.5))
    case(f"{name}_empty", BINARY[name], EMPTY, uniform(3))
    case(f"{name}_float64", BINARY[name], uniform(5, dtype=np.float64), uniform(5, dtype=np.float64, seed=1))
    case(
        f"{name}_bfloat16",
        BINARY[name],
        uniform(5, dtype=BFLOAT16),
        uniform(5, low=1, high=2, dtype=BFLOAT16),
    )
    bad(f"{name}_bad_shapes", BINARY[name], normal(2, 3), normal(2))
    bad(f"{name}_mixed_dtypes", BINARY[name], normal(3), normal(3, dtype=np.float64))
for name in ["add", "multiply", "divide", "squared_difference", "pow", "equal", "divide_no_nan"]:
    case(f"{name}_complex", BINARY[name], complexes(2, 3), complexes(3, seed=1))
for name in ["maximum", "minimum"]:
    case(
        f"{name}_ties", BINARY[name], *(integers(37, low=0, high=3, dtype="f", seed=seed) for seed in (0, 1))
    )
for name in ["divide_no_nan", "multiply_no_nan"]:
    case(f"{name}_at_zero", BINARY[name], np.float32([0, 1, 2]), np.float32([0, 0, 3]))
for name in ["floordiv", "floormod", "truncatediv", "truncatemod"]:
    function = public(name)
    case(f"{name}_int64", function, integers(37, dtype=np.int64) << 40, nonzero(37, dtype=np.int64))
    case(f"{name}_by_constant", lambda tf, x, f=function: [f(tf, x, 4), f(tf, x, -3)], integers(37))
    case(f"{name}_nothing_by_zero", function, np.zeros(0, np.int32), np.int32(0))
    # TensorFlow calls a zero divisor an internal error where it truncates. We answer as its FloorDiv does.
    floored = {"reference": lambda tf, x, y=0: x // y}
    bad(f"{name}_by_zero", function, integers(3), np.int32([1, 0, 2]), **floored)
    bad(f"{name}_by_constant_zero", lambda tf, x, f=function: f(tf, x, 0), integers(3), **floored)
bad("Div_by_zero", raw("Div"), integers(3), np.int32(0))
case("truncatemod_special", public("truncatemod"), *SPECIAL_PAIRS, differentiable=False)
case("Mod", raw("Mod"), integers(37), nonzero(37))
case("floordiv_of_inexact_quotient", public("floordiv"), np.float32([1, 0.3, -1]), np.float32(0.1))
case("truediv_int16", public("truediv"), integers(5, dtype=np.int16), nonzero(5, dtype=np.int16))
case("add_strings", public("add"), WORDS[:, None], WORDS)
case("equal_strings", public("equal"), WORDS[:, None], WORDS)
case("equal_bools", public("equal"), booleans(37), booleans(37, seed=1))
bad("equal_bad_shapes", public("equal"), normal(2), normal(3))

case("pow_integers", public("pow"), integers(37), integers(37, low=0, high=40))
case("pow_integer_constants", lambda tf, x: [x**n for n in (0, 1, 2, 7)], integers(37, dtype=np.int64))
case(
    "pow_constants",
    lambda tf, x: [x**n for n in (1, 2, 3, 4, 5, -1, -2, 0.5, -0.5, 1.5)],
    uniform(37, low=0.2),
)
case(
    "pow_constants_special",
    lambda tf, x: [x**n for n in (0, 1, 2, 3, -1, -0.5)],
    SPECIAL,
    differentiable=False,
)
case("pow_whole_constants", lambda tf, x: [x**n for n in (5, 6, -3, -2)], SPECIAL, differentiable=False)
case("pow_root_special", lambda tf, x: x**0.5, SPECIAL, differentiable=False)
case("pow_negative_base", public("pow"), np.float32([-2, -1.5, 0, 0]), np.float32([3, 2, 2, 1]))
case("pow_polynomial_at_zero", lambda tf, x: 7 + 3 * tf.pow(x, 1) + 5 * tf.pow(x, 2), np.float32([0, 1]))
bad("pow_negative_exponent", public("pow"), integers(3), np.int32([1, -1, 2]))
bad("pow_negative_constant", lambda tf, x: x**-1, integers(3))

case("add_n", lambda tf, x, y, z: tf.add_n([x, y, z, x]), *(normal(2, 37, seed=seed) for seed in range(3)))
case("add_n_of_one", lambda tf, x: tf.raw_ops.AddN(inputs=[x]), normal(3))
case("add_n_int32", lambda tf, x, y: tf.add_n([x, y]), integers(5), integers(5, seed=1))
bad("add_n_does_not_broadcast", lambda tf, x, y: tf.add_n([x, y]), normal(3), normal(1))
bad("add_n_of_nothing", lambda tf: tf.add_n([]))

CLIP = raw("ClipByValue", "t clip_value_min clip_value_max")
case("clip_by_value", public("clip_by_value"), integers(3, 37, dtype="f"), np.float32(-2), uniform(37))
case("clip_by_value_special", lambda tf, x: tf.clip_by_value(x, -1, 2.5), SPECIAL)
case("ClipByValue", CLIP, normal(37), np.float32(-0.5), uniform(37), differentiable=False)
case("ClipByValue_int32", CLIP, integers(37), np.int32(-2), np.int32(3))
bad("clip_by_value_widens", public("clip_by_value"), normal(3), np.float32(0), uniform(2, 3))
bad("ClipByValue_does_not_broadcast", CLIP, normal(2, 3), normal(3), np.float32(1))

# Casts

NUMBERS = ["bool", "int8", "uint8", "int32", "uint32", "int64", "float16", BFLOAT16, "float32", "float64"]
for source in map(np.dtype, NUMBERS):
    case(
        f"cast_from_{source.name}",
        lambda tf, x: [tf.cast(x, tf.as_dtype(np.dtype(target))) for target in NUMBERS],
        (integers(37, low=0, high=400) / 4).astype(source),
        differentiable=False,
    )
case("cast_float64", lambda tf, x: tf.cast(x, tf.float64), normal(37))
case("cast_drops_fractions", lambda tf, x: tf.cast(x, tf.int32), 5 * normal(37))
case("cast_wraps", lambda tf, x: [tf.cast(x, tf.int8), tf.cast(x, tf.uint16)], integers(37) * 9999)
case("cast_special", lambda tf, x: [tf.cast(x, tf.bool), tf.cast(x, tf.bfloat16)], SPECIAL)
case("cast_complex", lambda tf, x: [tf.cast(x, tf.float32), tf.cast(x, tf.complex128)], complexes(3))
case(
    "through_complex_numbers",
    lambda tf, x, y: tf.abs(
        tf.exp(tf.cast(x, tf.complex64) * (1 + 2j)) / (tf.cast(y, tf.complex64) + 1j) + 1
    ),
    normal(5),
    normal(5, seed=1),
)
case(
    "through_complex_roots",
    lambda tf, x: [
        tf.cast(f(tf.cast(x, tf.complex128) * (1 + 2j) + 3j) * (2 - 1j), x.dtype)
        for f in (tf.sqrt, tf.math.rsqrt, tf.math.reciprocal, tf.tanh, tf.sigmoid, lambda z: z**z)
    ],
    uniform(5),
)
for source, target in [("float32", "bfloat16"), ("float32", "float16"), ("float64", "float32")]:
    truncating = raw("Cast", DstT=target, Truncate=True)
    case(
        f"Cast_truncates_to_{target}",
        truncating,
        normal(37, dtype=source),
        rtol=0,
        atol=0,
        differentiable=False,
    )
bad("cast_strings", lambda tf, x: tf.cast(x, tf.float32), WORDS)

# Logic and selection

for name in ["logical_and", "logical_or", "logical_xor"]:
    case(name, public(name), booleans(3, 37), booleans(37, seed=1))
case("logical_not", public("logical_not"), booleans(37))
bad("logical_and_of_integers", public("logical_and"), integers(3), integers(3))

case("where", public("where"), booleans(3, 1), normal(37), normal(2, 1, 37))
case("where_numbers", lambda tf, x: [tf.where(x > 0, x, 0), tf.where(x > 0, 1, -1)], normal(37))
case("where_hides_nan", public("where"), ~np.isnan(SPECIAL), SPECIAL, np.float32(0))
case("where_bfloat16", public("where"), booleans(37), normal(37, dtype=BFLOAT16), normal(dtype=BFLOAT16))
case("where_strings", public("where"), booleans(2, 3), WORDS, WORDS[::-1])
case("where_empty", public("where"), booleans(3), EMPTY, normal(1))
case("where_large", public("where"), booleans(LARGE), normal(LARGE), normal())
case("where_indices", public("where"), booleans(3, 4, 5))
case("where_indices_of_floats", public("where"), SPECIAL)
case("where_no_indices", public("where"), np.zeros((2, 3), bool))
bad("where_bad_shapes", public("where"), booleans(2), normal(3), normal(3))
bad("where_without_y", public("where"), booleans(2), normal(2))

SELECT = raw("Select", "condition x y")
for name, shape in {"whole": (), "rows": (3,), "elements": (3, 5)}.items():
    case(f"Select_{name}", SELECT, booleans(*shape), normal(3, 5), normal(3, 5, seed=1))
bad("Select_columns", SELECT, booleans(5), normal(3, 5), normal(3, 5))
bad("Select_does_not_broadcast", SELECT, booleans(3, 5), normal(3, 5), normal(5))

# Biases

for layout, shape in [
    ("NHWC", (5, 37)),
    ("NHWC", (2, 3, 4, 37)),
    ("NCHW", (2, 37, 5)),
    ("NCHW", (2, 37, 3, 4)),
]:
    name = f"{layout}_rank_{len(shape)}"
    case(f"BiasAdd_{name}", raw("BiasAdd", "value bias", data_format=layout), normal(*shape), normal(37))
    case(f"BiasAddGrad_{name}", raw("BiasAddGrad", "out_backprop", data_format=layout), normal(*shape))
case("BiasAdd_empty", raw("BiasAdd", "value bias"), EMPTY, normal(3))
case("BiasAdd_int32", raw("BiasAdd", "value bias"), integers(2, 3), integers(3))
bad("BiasAdd_does_not_broadcast", raw("BiasAdd", "value bias"), normal(2, 3), normal(1))
bad("BiasAdd_matrix_bias", raw("BiasAdd", "value bias"), normal(2, 3), normal(1, 3))
bad("BiasAddGrad_of_vector", raw("BiasAddGrad", "out_backprop"), normal(3))

# Operators

case(
    "operators",
    lambda tf, x, y: [x + y, x - y, x * y, x / y, x // y, x % y, -x, abs(x)],
    normal(5),
    uniform(5),
)
case(
    "operators_reflected",
    lambda tf, x: [2 + x, 2 - x, 2 * x, 2 / x, 2 // x, 2 % x, 2**x],
    uniform(5, low=0.3),
)
case("operators_compare", lambda tf, x: [x < 1, x <= 1, x > 1, x >= 1, x == 1, x != 1], integers(37))
case(
    "operators_bitwise", lambda tf, x, y: [x & y, x | y, x ^ y, ~x, 6 & x], integers(37), integers(37, seed=1)
)
case(
    "operators_logical",
    lambda tf, x, y: [x & y, x | y, x ^ y, ~x, True ^ x],
    booleans(9),
    booleans(9, seed=1),
)
case("operators_with_arrays", lambda tf, x: [np.arange(3.0) * x, x - [1, 2, 3], np.float64(2) / x], normal(3))
case("operators_keep_float64", lambda tf, x: x * 0.1, normal(3, dtype=np.float64), rtol=1e-15)
case("operators_unequal_shapes", lambda tf, x, y: [x == y, x != y], normal(2), normal(3))
bad("operators_float_for_integer", lambda tf, x: x * 0.5, integers(3))


def shape_arithmetic(tf, x):
    rows, columns = tf.shape(x)[0], tf.shape(x)[1]
    width = tf.maximum(tf.minimum(columns // 2, 100), 1) + (columns % 2) * -rows
    return tf.reshape(x, [tf.cast(tf.cast(rows, tf.int64) * 2, tf.int32), width - 0])


case("shape_arithmetic", shape_arithmetic, normal(3, 8))
