"""The ops, one file per family."""

from rillet._src.ops import operators as operators  # tensors have Python's operators from here on
