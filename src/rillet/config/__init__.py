"""Settings of the runtime."""

from typing import TYPE_CHECKING

from rillet._src.namespace import export_lazily

if TYPE_CHECKING:
    from rillet._src.transforms.function import functions_run_eagerly, run_functions_eagerly
    from rillet.config import threading
else:
    export_lazily(globals())
