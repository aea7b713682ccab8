import os

# TensorFlow's own kernels are the oracle. The oneDNN ones that it prefers on some processors skip checks,
# raise other errors, and can return uninitialised memory.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
