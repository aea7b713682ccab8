"""Neural network layers and losses."""

from typing import TYPE_CHECKING

from rillet._src.namespace import export_lazily

if TYPE_CHECKING:
    from rillet._src.api.arrays import depth_to_space, space_to_depth
    from rillet._src.api.convolution import (
        avg_pool2d,
        conv1d,
        conv2d,
        conv2d_transpose,
        depthwise_conv2d,
        max_pool2d,
    )
    from rillet._src.api.nn import (
        batch_normalization,
        bias_add,
        elu,
        gelu,
        l2_loss,
        leaky_relu,
        log_softmax,
        moments,
        relu,
        relu6,
        selu,
        sigmoid_cross_entropy_with_logits,
        silu,
        softmax,
        softmax_cross_entropy_with_logits,
        softsign,
        sparse_softmax_cross_entropy_with_logits,
    )
    from rillet._src.api.nn import silu as swish
    from rillet._src.api.pointwise import sigmoid, softplus, tanh
else:
    export_lazily(globals())
