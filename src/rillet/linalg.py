"""Matrix products."""

from typing import TYPE_CHECKING

from rillet._src.namespace import export_lazily

if TYPE_CHECKING:
    from rillet._src.api.creation import eye
    from rillet._src.api.linalg import matmul, matrix_transpose, matvec
    from rillet._src.api.norms import norm
else:
    export_lazily(globals())
