"""The generated code of each elementary function, against references of higher precision."""

import functools
import itertools
import math

import numpy as np
import pytest

import rillet as tf

# The largest error, in units in the last place, in float32 and float64.
BOUNDS = {
    "exp": (3, 2),
    "expm1": (2.5, 2.5),
    "log": (2, 1.5),
    "log1p": (2.5, 2),
    "tanh": (4, 4),
    "sigmoid": (4, 4),
    "erf": (4, 3),
    "erfc": (5, 5),
    "sin": (2.5, 2.5),
    "cos": (2.5, 2.5),
    "tan": (4, 4),
    "asin": (2.5, 2.5),
    "acos": (2, 2),
    "atan": (2, 2),
    "sinh": (3, 3),
    "cosh": (2, 2),
    "asinh": (3, 3),
    "acosh": (3.5, 3),
    "atanh": (3, 3),
    "atan2": (2.5, 2.5),
    "pow": (0.51, 1),
}
BINARY = ["atan2", "pow"]
UNARY = [name for name in BOUNDS if name not in BINARY]
ODD = ["tanh", "erf", "sin", "tan", "asin", "atan", "sinh", "asinh", "atanh"]

REFERENCES = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "erfc": np.vectorize(math.erfc, otypes=[float]),
}

each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@functools.cache
def compiled(name, dtype):
    signature = [tf.TensorSpec([None], dtype)] * (2 if name in BINARY else 1)
    function = getattr(tf.math, name)
    return tf.function(lambda *operands: function(*operands), input_signature=signature)


def run(name, *operands):
    return compiled(name, operands[0].dtype)(*operands).numpy()


def check(name, *operands):
    dtype = operands[0].dtype
    info = np.finfo(dtype)
    wide = np.float64 if dtype == np.float32 else np.longdouble
    exact = (REFERENCES.get(name) or getattr(np, name))(*(x.astype(wide) for x in operands))
    bound = BOUNDS[name][int(dtype == np.float64)]
    if np.finfo(exact.dtype).eps == info.eps:
        bound += 2  # The reference is no wider, and has an error of its own.
    expected, got = exact.astype(dtype), run(name, *operands)

    ulp = np.ldexp(wide(info.eps), np.frexp(exact)[1] - 1)
    right = np.abs(got - exact) <= bound * ulp
    right = np.where(np.isfinite(expected) & (exact != 0), right, got == expected)
    # In float32, erf passes through a value that is under a quarter of its result.
    underflow = info.tiny * (5 if name == "erf" and dtype == np.float32 else 1)
    right |= (np.abs(expected) <= underflow) & (np.abs(got) <= underflow)
    right &= np.signbit(got) == np.signbit(expected)
    right |= np.isnan(got) & np.isnan(expected)
    wrong = np.flatnonzero(~right)[:5]
    assert not wrong.size, f"{name}{[x[wrong] for x in operands]} gave {got[wrong]}, not {expected[wrong]}"


def samples(dtype, count, seed=0):
    """Normal numbers of both signs: of every size, of everyday sizes, and close to 1."""
    random, info = np.random.default_rng(seed), np.finfo(dtype)
    magnitudes = np.concatenate(
        [
            2 ** random.uniform(info.minexp, info.maxexp, count),
            2 ** random.uniform(-info.nmant - 4, 44, count),
            1 + random.choice([-1, 1], count) * 2 ** random.uniform(-info.nmant, 0, count),
            *(random.uniform(0, limit, count) for limit in (1, 4, 30, 0.75 * info.maxexp)),
        ]
    )
    return (magnitudes * random.choice([-1, 1], magnitudes.size)).astype(dtype)


def special_values(dtype):
    info = np.finfo(dtype)
    odd = 2.0 ** (info.nmant + 1) - 1
    values = np.array(
        [0, info.tiny, 1e-20, 0.5, 1, 1.5, 2, 3, odd, odd + 1, 1e30, info.max, np.inf, np.nan], dtype
    )
    nan_with_payload = np.array([-1], f"i{info.bits // 8}").view(dtype)
    return np.concatenate([values, -values, nan_with_payload])


def around(centres, dtype, reach):
    """The floats within `reach` steps of each positive centre, and their negatives."""
    bits = np.array(centres, dtype).view(f"i{np.dtype(dtype).itemsize}")
    values = (bits[:, None] + np.arange(-reach, reach + 1, dtype=bits.dtype)).view(dtype).ravel()
    return np.concatenate([values, -values])


@each_dtype
@pytest.mark.parametrize("count", [3_000, pytest.param(300_000, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", UNARY)
def test_error_bound(name, dtype, count):
    check(name, samples(dtype, count))


@each_dtype
@pytest.mark.parametrize("count", [3_000, pytest.param(300_000, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", BINARY)
def test_error_bound_of_two_operands(name, dtype, count):
    x, y = samples(dtype, count), samples(dtype, count, seed=1)
    check(name, x, y)
    check(name, x, np.random.default_rng(2).permutation(y))


@each_dtype
@pytest.mark.parametrize("name", UNARY)
def test_special_values(name, dtype):
    check(name, special_values(dtype))


@each_dtype
@pytest.mark.parametrize("name", BINARY)
def test_pairs_of_special_values(name, dtype):
    x, y = np.array(list(itertools.product(special_values(dtype), repeat=2))).T.copy()
    check(name, x, y)


@each_dtype
@pytest.mark.parametrize("name", ["exp", "expm1", "sigmoid", "sinh", "cosh"])
def test_overflow_and_underflow_thresholds(name, dtype):
    info = np.finfo(dtype)
    exponents = np.array([-info.minexp, info.maxexp - 0.5, info.maxexp, info.maxexp + 1])
    check(name, around(exponents * math.log(2), dtype, 200))


@each_dtype
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_angles_next_to_quarter_turns(name, dtype):
    turns = np.concatenate([np.arange(1, 2000), np.geomspace(2000, 2.0**44, 4000).round()])
    check(name, around(turns * (math.pi / 2), dtype, 1))


@each_dtype
@pytest.mark.parametrize("name", UNARY)
def test_denormals_count_as_themselves_or_as_zero(name, dtype):
    info = np.finfo(dtype)
    x = np.array([info.smallest_subnormal, info.tiny / 3], dtype)
    np.testing.assert_allclose(run(name, x), run(name, np.zeros_like(x)), rtol=0, atol=2 * info.tiny)


@each_dtype
@pytest.mark.parametrize("name", ODD)
def test_odd_functions_are_exactly_odd(name, dtype):
    x = samples(dtype, 1000)
    np.testing.assert_array_equal(run(name, -x), -run(name, x))


@each_dtype
@pytest.mark.parametrize("name", ["tanh", "erf", "sigmoid", "sin", "cos"])
def test_never_exceeds_one(name, dtype):
    assert np.abs(run(name, np.linspace(-40, 40, 200_001, dtype=dtype))).max() <= 1


@each_dtype
def test_exp_stays_on_its_side_of_one(dtype):
    x = np.geomspace(1e-20, 1, 100_000, dtype=dtype)
    assert run("exp", -x).max() == 1 == run("exp", x).min()


@each_dtype
@pytest.mark.parametrize(
    ("name", "points", "value"),
    [
        ("exp", [0, 1e-20, -1e-20], 1),
        ("exp", [-1000, -np.inf], 0),
        ("expm1", [-50, -np.inf], -1),
        ("sigmoid", [0], 0.5),
        ("sigmoid", [40, np.inf], 1),
        ("sigmoid", [-1000, -np.inf], 0),
        ("tanh", [20, 1e30, np.inf], 1),
        ("erf", [6, 1e30, np.inf], 1),
        ("erfc", [0], 1),
        ("erfc", [-6, -np.inf], 2),
        ("erfc", [30, np.inf], 0),
        ("sin", [math.pi / 2], 1),
        ("cos", [0, 1e-10], 1),
        ("cosh", [0, 1e-10], 1),
    ],
)
def test_exact_values(name, points, value, dtype):
    np.testing.assert_array_equal(run(name, np.array(points, dtype)), value)


@each_dtype
def test_power_over_the_whole_range_of_results(dtype):
    x = np.abs(samples(dtype, 3000))
    logarithms = np.random.default_rng(1).uniform(-1.1, 1.1, x.size) * np.log(np.finfo(dtype).max)
    y = (logarithms / np.log(x)).astype(dtype)
    check("pow", x, y)
    check("pow", -x, y.round())


@each_dtype
def test_representable_powers_are_exact(dtype):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(x, y, x**y) for x in range(-300, 300) for y in range(54) if abs(x**y) <= limit]
    cases += [(x * x, 0.5, x) for x in range(1000)] + [(2, y, 2.0**y) for y in range(-126, 128)]
    x, y, expected = np.array(cases, dtype).T.copy()
    np.testing.assert_array_equal(run("pow", x, y), expected)
    x = samples(dtype, 1000)
    np.testing.assert_array_equal(run("pow", x, np.ones_like(x)), x)
