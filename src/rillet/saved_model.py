"""SavedModels."""

from typing import TYPE_CHECKING

from rillet._src.namespace import export_lazily

if TYPE_CHECKING:
    from rillet._src.formats.saved_model import DEFAULT_SERVING_SIGNATURE_DEF_KEY, SERVING, load
else:
    export_lazily(globals())
