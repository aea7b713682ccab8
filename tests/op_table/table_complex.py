"""Making complex numbers and taking them apart."""

import numpy as np

from op_table.cases import Case, integers, normal

CASES = [
    Case("broadcast", lambda tf, x, y: tf.complex(x, y), [normal(2, 3), normal(3)]),
    Case("infinite", lambda tf, x: tf.math.real(tf.complex(x, np.float32(np.inf))), [normal(2)]),
    Case("empty", lambda tf, x: tf.math.imag(tf.complex(x, x)), [normal(0, 3)]),
    Case("of_integers", lambda tf, x: tf.complex(x, x), [integers(2)], error=True),
    Case("mismatch", lambda tf, x, y: tf.complex(x, y), [normal(2), normal(3)], error=True),
    Case("angle_of_integers", lambda tf, x: tf.math.angle(x), [integers(2)], error=True),
]

for name in "real", "imag", "angle", "conj":

    def part(tf, z, name=name):
        return getattr(tf.math, name)(z)

    def through(tf, x, y, part=part):
        z = tf.complex(x, y)
        return tf.abs(part(tf, z * z + z))

    CASES += [
        Case(f"{name}_of_complex", part, [normal(37) + 1j * normal(37, seed=1)]),
        Case(f"{name}_of_real", part, [normal(5)]),
        Case(f"{name}_between_reals", through, [normal(2, 3, dtype=np.float64), normal(3, dtype=np.float64)]),
    ]
