"""Nested structures of tensors."""

from typing import TYPE_CHECKING

from rillet._src.namespace import export_lazily

if TYPE_CHECKING:
    from rillet._src.core.nest import (
        assert_same_structure,
        flatten,
        is_nested,
        map_structure,
        pack_sequence_as,
    )
else:
    export_lazily(globals())
