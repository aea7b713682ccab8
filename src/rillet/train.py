"""Checkpoints."""

from typing import TYPE_CHECKING

from rillet._src.namespace import export_lazily

if TYPE_CHECKING:
    from rillet._src.formats.checkpoint_reader import (
        latest_checkpoint,
        list_variables,
        load_checkpoint,
        load_variable,
    )
else:
    export_lazily(globals())
