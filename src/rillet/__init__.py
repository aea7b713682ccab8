"""Run TensorFlow programs and saved models without TensorFlow: `import rillet as tf`."""

from typing import TYPE_CHECKING

from rillet._src.namespace import export_lazily

__version__ = "0.1.0"
newaxis = None

if TYPE_CHECKING:
    from rillet import (
        autodiff,
        autograph,
        compat,
        config,
        debugging,
        dtypes,
        errors,
        graph_util,
        linalg,
        math,
        nest,
        nn,
        raw_ops,
        saved_model,
        test,
        train,
    )
    from rillet._src.api.arrays import (
        boolean_mask,
        broadcast_to,
        concat,
        ensure_shape,
        expand_dims,
        gather,
        identity,
        identity_n,
        pad,
        rank,
        reshape,
        reverse,
        shape,
        shape_n,
        size,
        slice,
        split,
        squeeze,
        stack,
        stop_gradient,
        strided_slice,
        tile,
        transpose,
        unstack,
    )
    from rillet._src.api.complex_numbers import complex
    from rillet._src.api.control_flow import case, cond, foldl, foldr, map_fn, scan, switch_case, while_loop
    from rillet._src.api.creation import (
        constant,
        convert_to_tensor,
        eye,
        fill,
        get_static_value,
        is_tensor,
        one_hot,
        ones,
        ones_like,
        range,
        zeros,
        zeros_like,
    )
    from rillet._src.api.debugging import Assert, no_op
    from rillet._src.api.effects import control_dependencies, print
    from rillet._src.api.explain import explain
    from rillet._src.api.linalg import matmul
    from rillet._src.api.module import Module
    from rillet._src.api.norms import norm
    from rillet._src.api.pointwise import (
        abs,
        acos,
        acosh,
        add,
        add_n,
        asin,
        asinh,
        atan,
        atan2,
        atanh,
        cast,
        clip_by_value,
        cos,
        cosh,
        divide,
        equal,
        exp,
        floor,
        greater,
        greater_equal,
        less,
        less_equal,
        logical_and,
        logical_not,
        logical_or,
        maximum,
        minimum,
        multiply,
        negative,
        not_equal,
        pow,
        realdiv,
        round,
        sigmoid,
        sign,
        sin,
        sinh,
        sqrt,
        square,
        subtract,
        tan,
        tanh,
        truediv,
        truncatediv,
        truncatemod,
        where,
    )
    from rillet._src.api.reductions import (
        argmax,
        argmin,
        cumsum,
        reduce_all,
        reduce_any,
        reduce_logsumexp,
        reduce_max,
        reduce_mean,
        reduce_min,
        reduce_prod,
        reduce_sum,
    )
    from rillet._src.api.tensor_array import TensorArray, TensorArraySpec
    from rillet._src.api.vectorizing import vectorized_map
    from rillet._src.core.convert import register_tensor_conversion_function
    from rillet._src.core.dtypes import (
        DType,
        as_dtype,
        bfloat16,
        complex64,
        complex128,
        float16,
        float32,
        float64,
        int8,
        int16,
        int32,
        int64,
        resource,
        string,
        uint8,
        uint16,
        uint32,
        uint64,
        variant,
    )
    from rillet._src.core.dtypes import bool_ as bool
    from rillet._src.core.dtypes import float16 as half
    from rillet._src.core.dtypes import float64 as double
    from rillet._src.core.names import get_current_name_scope, name_scope
    from rillet._src.core.scope import executing_eagerly, init_scope
    from rillet._src.core.shape import TensorShape
    from rillet._src.core.tensor import Tensor
    from rillet._src.core.tensor_spec import TensorSpec, TypeSpec
    from rillet._src.formats.graph_import import import_graph_def
    from rillet._src.graph.graph import Graph
    from rillet._src.graph.graph import Node as Operation
    from rillet._src.ops.indexed_slices import IndexedSlices, IndexedSlicesSpec
    from rillet._src.ops.variable import (
        Variable,
        VariableAggregation,
        VariableSynchronization,
        variable_creator_scope,
    )
    from rillet._src.transforms.custom_gradient import custom_gradient, grad_pass_through, recompute_grad
    from rillet._src.transforms.function import function
    from rillet._src.transforms.graph_gradients import gradients, hessians
    from rillet._src.transforms.python_calls import numpy_function, py_function
    from rillet._src.transforms.registry import RegisterGradient, no_gradient
    from rillet._src.transforms.tape import GradientTape, UnconnectedGradients
else:
    export_lazily(globals())
