"""The functions of TensorFlow: argument handling over ops."""

import rillet._src.ops  # noqa: F401  (gives tensors their operators)
