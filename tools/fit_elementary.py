"""Fits the polynomials of the elementary functions and rewrites their coefficients module.

Run `python tools/fit_elementary.py`. It needs mpmath and SciPy, and prints each fit's weighted error in
units of its dtype's epsilon, before any rounding in the evaluation.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from mpmath import mp, mpf
from scipy.optimize import linprog

mp.dps = 60
OUTPUT = Path(__file__).parents[1] / "src/rillet/_src/core/elementary/coefficients.py"
POINTS = 240
HEADER = '''"""Polynomial coefficients, lowest power first. Written by tools/fit_elementary.py."""

from rillet._src.core.dtypes import DType, float32, float64

Table = dict[DType, tuple[float, ...]]
'''


@dataclass
class Fit:
    """The polynomial P that minimises the largest `weight * (P - target)` on an interval."""

    name: str
    meaning: str
    target: Callable[[mpf], mpf]
    interval: tuple[float, float]
    degrees: dict[str, int]
    weight: Callable[[mpf], mpf] | None = None  # Relative error, if None.
    first: float | None = None  # The constant term, where it must be exact.


def minimax(basis: mp.matrix, values: mp.matrix) -> mp.matrix:
    """The combination of orthonormal columns that is nearest to `values` in the maximum norm."""
    # Least squares in high precision leaves a correction for which float64 is enough.
    start = basis.T * values
    residual = np.array(list(values - basis * start), float)
    scale = np.abs(residual).max()
    columns, ones = np.array(basis.tolist(), float), np.ones((basis.rows, 1))
    solution = linprog(
        [0] * basis.cols + [1],
        A_ub=np.block([[columns, -ones], [-columns, -ones]]),
        b_ub=np.concatenate([residual, -residual]) / scale,
        bounds=(None, None),
    )
    return start + mp.matrix((solution.x[:-1] * scale).tolist())


def solve(fit: Fit, dtype: str) -> tuple[list[float], float]:
    """Rounds one coefficient at a time, lowest first, so that the others make up for its rounding."""
    low, high = map(mpf, fit.interval)
    points = [low + (high - low) * (1 - mp.cospi((i + mpf(0.5)) / POINTS)) / 2 for i in range(POINTS)]
    weights = [fit.weight(v) if fit.weight else 1 / fit.target(v) for v in points]
    residual = mp.matrix([w * fit.target(v) for v, w in zip(points, weights, strict=True)])
    powers = range(fit.degrees[dtype], -1, -1)
    terms = mp.matrix([[w * v**k for k in powers] for v, w in zip(points, weights, strict=True)])
    basis, triangle = mp.qr(terms, mode="skinny")
    coefficients: list[float] = []
    for last in powers:
        if not coefficients and fit.first is not None:
            value = fit.first
        else:
            value = minimax(basis[:, : last + 1], residual)[last] / triangle[last, last]
        coefficients.append(float(np.dtype(dtype).type(float(value))))
        residual -= terms[:, last] * coefficients[-1]
    return coefficients, float(mp.norm(residual, mp.inf)) / float(np.finfo(dtype).eps)


def of_square(function: Callable[[mpf], mpf]) -> Callable[[mpf], mpf]:
    """An odd function divided by its argument, as a function of the argument's square."""
    return lambda z: function(mp.sqrt(z)) / mp.sqrt(z)


def past_linear(function: Callable[[mpf], mpf]) -> Callable[[mpf], mpf]:
    """P such that an odd function is x + x^3 P(x^2)."""
    return lambda z: (of_square(function)(z) - 1) / z


def scaled_erfc(v: mpf) -> mpf:
    a = 3 * (1 + v) / (1 - v)
    return (a + 0.5) * mp.exp(a * a) * mp.erfc(a)


def erf_odds_root(a: mpf) -> tuple[mpf, mpf]:
    """The w that three steps of w += w^2 take to the scaled odds, and erf's relative change per unit of w."""
    w = ERF_ODDS_SCALE * mp.erf(a) / mp.erfc(a)
    slope = mp.erfc(a) / w
    for _ in range(3):
        w = 2 * w / (1 + mp.sqrt(1 + 4 * w))
        slope *= 1 + 2 * w
    return w, slope


# Fits are best near 0.2. With this value the constant term loses almost nothing to rounding.
ERF_ODDS_SCALE = 0.2000003457069397
LN2 = float(mp.ln2)
# The quotient that picks the quadrant is inexact, so large angles overshoot an eighth of a turn.
OCTANT = (0, 0.8**2)
ATANH_RANGE = (0, 0.1716**2)

FITS = [
    Fit(
        "EXP",
        "exp(r) = P(r)",
        mp.exp,
        (0, LN2),
        {"float32": 5, "float64": 11},
        # Small negative arguments land at the upper end. A bias there would build up in a repeated decay.
        weight=lambda r: mp.exp(-r) + 4 * (r / LN2) ** 100,
        first=1,
    ),
    Fit(
        "EXPM1",
        "expm1(r) = r + r^2 P(r)",
        lambda r: (mp.expm1(r) - r) / r**2,
        (-LN2 / 2, LN2 / 2),
        {"float32": 4, "float64": 10},
        weight=lambda r: r**2 / mp.expm1(r),
    ),
    Fit(
        "TANH",
        "tanh(r) = r P(r^2)",
        of_square(mp.tanh),
        (0, (LN2 / 4) ** 2),
        {"float32": 2, "float64": 6},
        first=1,
    ),
    Fit(
        "LOG1P",
        "log1p(f) = f P(f)",
        lambda f: mp.log1p(f) / f,
        (0.5**0.5 - 1, 2**0.5 - 1),
        {"float32": 8},
        first=1,
    ),
    Fit(
        "ATANH",
        "2 atanh(s) = 2 s + s^3 P(s^2)",
        lambda z: 2 * past_linear(mp.atanh)(z),
        ATANH_RANGE,
        {"float64": 6},
        weight=lambda z: z / 2,
    ),
    Fit(
        "ATANH_TAIL",
        "2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2)",
        lambda z: 2 * (past_linear(mp.atanh)(z) - mpf(1) / 3) / z,
        ATANH_RANGE,
        {"float64": 7},
        weight=lambda z: z * z / 2,
    ),
    Fit(
        "ERF",
        "erf(x) = x + x P(x^2)",
        lambda z: of_square(mp.erf)(z) - 1,
        (0, 1),
        {"float32": 5, "float64": 12},
        weight=lambda z: 1,
    ),
    Fit(
        "ERF_ODDS",
        "three steps of w += w^2 take a P(a) to ERF_ODDS_SCALE erf(a) / erfc(a)",
        lambda a: erf_odds_root(a)[0] / a,
        (0, 4),
        {"float32": 8},
        # Rounding in the evaluation takes most of the error allowed for small arguments.
        weight=lambda a: a * erf_odds_root(a)[1] * (1 + 4 * mp.exp(-4 * a * a)),
    ),
    Fit(
        "ERFC",
        "erfc(a) = exp(-a^2) P((a - 3) / (a + 3)) / (a + 1/2)",
        scaled_erfc,
        (-2.5 / 3.5, 24 / 30),
        {"float32": 9, "float64": 21},
    ),
    Fit("SIN", "sin(r) = r P(r^2)", of_square(mp.sin), OCTANT, {"float32": 3, "float64": 6}, first=1),
    Fit(
        "COS", "cos(r) = P(r^2)", lambda z: mp.cos(mp.sqrt(z)), OCTANT, {"float32": 3, "float64": 7}, first=1
    ),
    Fit(
        "ASIN",
        "asin(s) = s + s^3 P(s^2)",
        past_linear(mp.asin),
        (0, 0.25),
        {"float32": 4, "float64": 11},
        weight=lambda z: z,
    ),
    Fit(
        "ATAN",
        "atan(t) = t + t^3 P(t^2)",
        past_linear(mp.atan),
        (0, 1),
        {"float32": 7, "float64": 19},
        weight=lambda z: z,
    ),
]


def main() -> None:
    lines = [HEADER, f"ERF_ODDS_SCALE = {ERF_ODDS_SCALE!r}", ""]
    for fit in FITS:
        lines += [f"# {fit.meaning}", f"{fit.name}: Table = {{"]
        for dtype in fit.degrees:
            coefficients, error = solve(fit, dtype)
            print(f"{fit.name:12}{dtype:9}{error:.2g}")
            lines += [f"    {dtype}: (", *(f"        {c!r}," for c in coefficients), "    ),"]
        lines += ["}", ""]
    OUTPUT.write_text("\n".join(lines).replace("e+", "e"))


if __name__ == "__main__":
    main()
