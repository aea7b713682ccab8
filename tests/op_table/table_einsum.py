"""Einstein summation and matrix bands."""

import numpy as np

from op_table.cases import Case, integers, normal

CASES = []


def einsum(equation, *shapes, sample=normal, **options):
    inputs = [sample(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    name = f"{equation} {' '.join('x'.join(map(str, shape)) for shape in shapes)} {inputs[0].dtype}"
    function = lambda tf, *xs: tf.raw_ops.Einsum(inputs=list(xs), equation=equation)
    CASES.append(Case(name, function, inputs, atol=1e-4, **options))


einsum("ij,jk->ik", (3, 37), (37, 5))
einsum("ij,jk->ki", (3, 4), (4, 5), sample=integers)
einsum("ij,jk->ik", (3, 0), (0, 5))
einsum("abc,cde->abde", (2, 3, 4), (4, 2, 5))
einsum("aecd,abcd->acbe", (2, 5, 3, 4), (2, 7, 3, 4))
einsum("abcd,cde->abe", (2, 3, 4, 5), (4, 5, 7))
einsum("i,i->", (37,), (37,))
einsum("i,j->ji", (3,), (4,))
einsum(",->", (), ())
einsum("ij,ij->ij", (3, 4), (3, 4))
einsum("ab,cd->c", (2, 3), (4, 5))
einsum("...ij,...jk->...ik", (2, 1, 3, 4), (5, 4, 2))
einsum("i...j,j->...i", (2, 3, 4, 5), (5,))
einsum("ijk->ki", (2, 3, 4))
einsum("ii->", (5, 5))
einsum("iji,jk->ik", (3, 2, 3), (2, 4))
einsum("ij->iji", (3, 2))
einsum("ij,jk->ik", (3, 4), (5, 6), error=True)
einsum("ij,ij->ij", (3, 4), (1, 4), error=True)
einsum("ij->i", (3, 4, 5), error=True)
einsum("ij", (3, 4), error=True)
einsum("ij,jk->ik", (3, 4), error=True)
einsum("ii->i", (3, 4), error=True)
einsum("...i->i", (3, 4), error=True)
einsum("...i,...i->...", (3, 4), (2, 4), error=True)


def band(x, lower, upper, **options):
    function = lambda tf, x: tf.raw_ops.MatrixBandPart(input=x, num_lower=lower, num_upper=upper)
    CASES.append(Case(f"band {x.shape} {x.dtype} {lower} {upper}", function, [x], **options))


band(normal(2, 5, 37), -1, 0)
band(normal(7, 4), 1, 2)
band(normal(3, 4), 3, -1)
band(normal(2, 0, 4), 0, 0)
band(np.full((3, 3), np.nan), 0, 0)
band(np.ones((4, 4), bool), 0, -1)
band(integers(4, 5), -2, 1)
band(normal(4), 0, 0, error=True)
band(normal(3, 4), 4, 0, error=True)
band(normal(3, 4), 0, [1], error=True)
