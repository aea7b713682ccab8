"""Frozen graphs."""

from typing import TYPE_CHECKING

from rillet._src.namespace import export_lazily

if TYPE_CHECKING:
    from rillet._src.formats.graph_import import import_graph_def
else:
    export_lazily(globals())
