"""Python control flow on tensors, inside `tf.function`."""

from typing import TYPE_CHECKING

from rillet._src.namespace import export_lazily

if TYPE_CHECKING:
    from rillet.autograph import experimental
else:
    export_lazily(globals())
