"""How many threads compiled code uses."""

from typing import TYPE_CHECKING

from rillet._src.namespace import export_lazily

if TYPE_CHECKING:
    from rillet._src.core.threads import get_intra_op_parallelism_threads, set_intra_op_parallelism_threads
else:
    export_lazily(globals())
