"""The TensorFlow 1 names that model files need."""

from typing import TYPE_CHECKING

from rillet._src.namespace import export_lazily

if TYPE_CHECKING:
    from rillet._src.formats.graph_import import import_graph_def
    from rillet._src.formats.wrap_function import wrap_function
    from rillet._src.graph.schemas import AttrValue, GraphDef, NodeDef
else:
    export_lazily(globals())
