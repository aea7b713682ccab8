"""Shapes, creation, views, slicing, joining, padding and gathering."""

import numpy as np

from op_table.cases import Case, booleans, integers, normal

CASES = []


def case(name, function, *inputs, **options):
    CASES.append(Case(name, function, inputs, **options))


def bad(name, function, *inputs):
    CASES.append(Case(f"bad_{name}", function, inputs, error=True))


def ints(values, dtype=np.int32):
    return np.array(values, dtype)


SCALAR, VECTOR, MATRIX, CUBE, EMPTY = normal(), normal(37), normal(5, 37), normal(3, 4, 5), normal(3, 0, 2)
WORDS = np.array([[b"a", b"", b"ccc"], [b"d\x00", b"ee", b"f"]], object)
OF_EACH_DTYPE = {
    "float16": normal(2, 3, dtype=np.float16),
    "float64": normal(2, 3, dtype=np.float64),
    "uint8": integers(2, 3, low=0, dtype=np.uint8),
    "int64": integers(2, 3, dtype=np.int64),
    "bool": booleans(2, 3),
    "complex64": normal(2, 3).astype(np.complex64) * 1j,
    "string": WORDS,
    "nan": np.array([[np.nan, np.inf, -0.0], [1, -np.inf, 2]], np.float32),
}

for label, sample in OF_EACH_DTYPE.items():
    case(
        f"views_{label}",
        lambda tf, x: [
            tf.identity(x),
            tf.reshape(x, [-1]),
            tf.transpose(x),
            tf.tile(x, [2, 2]),
            tf.reverse(x, [1]),
            tf.broadcast_to(x, [2, 2, 3]),
            x[1, 2],
            x[:, ::2],
            tf.slice(x, [0, 1], [1, 2]),
        ],
        sample,
    )
    case(
        f"copies_{label}",
        lambda tf, x: [
            tf.concat([x, x], 1),
            tf.stack([x, x], 2),
            tf.stack([x[0, 0], x[1, 0]]),
            tf.unstack(x[0], num=3),
            tf.split(x, 3, 1),
            tf.gather(x, [2, 0], axis=1),
            tf.gather(x[1], 0),
            tf.pad(x, [[1, 0], [0, 2]]),
            tf.zeros_like(x),
            tf.raw_ops.ZerosLike(x=x),
            tf.fill([2], x[1, 0]),
        ],
        sample,
    )

# Shapes
for label, sample in {"scalar": SCALAR, "cube": CUBE, "empty": EMPTY}.items():
    case(
        f"shape_{label}",
        lambda tf, x: [
            *(tf.shape(x), tf.size(x), tf.rank(x), tf.shape(x, tf.int64), tf.size(x, tf.int64)),
            *(tf.raw_ops.Shape(input=x), tf.raw_ops.ShapeN(input=[x, x[None]])),
        ],
        sample,
    )
# With symbolic extents, an axis that is 1 in both shapes may go unlisted: summing it changes nothing.
for first, second in [((2, 3), (2, 3)), ((1, 3), (4, 2, 1)), ((), (2, 1)), ((0, 1), (1, 5)), ((1,), (1,))]:
    case(
        f"broadcast_args_{first}_{second}",
        lambda tf, x, y: [
            *tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(x), s1=tf.shape(y)),
            tf.raw_ops.BroadcastArgs(s0=tf.shape(x), s1=tf.shape(y)),
        ],
        normal(*first),
        normal(*second),
    )
bad("broadcast_args", lambda tf, a, b: tf.raw_ops.BroadcastGradientArgs(s0=a, s1=b), ints([2]), ints([3]))
case("ensure_shape", lambda tf, x: tf.ensure_shape(x, [None, 37]), MATRIX)
case("default", lambda tf, x: tf.raw_ops.PlaceholderWithDefault(input=x, shape=[None, 37]) * 2, MATRIX)
case("default_any_shape", lambda tf, x: tf.raw_ops.PlaceholderWithDefault(input=x, shape=None), SCALAR)
bad("ensure_shape", lambda tf, x: tf.ensure_shape(x, [None, 36]), MATRIX)
bad("ensure_shape_rank", lambda tf, x: tf.ensure_shape(x, [None]), MATRIX)
case("chain_pack", lambda tf, x: tf.reshape(x, [tf.shape(x)[0] * tf.shape(x)[1], -1]), CUBE)
case("chain_concat", lambda tf, x: tf.reshape(x, tf.concat([tf.shape(x)[:-1], [1, 5]], 0)), CUBE)
case("chain_gather", lambda tf, x: tf.reshape(x, tf.gather(tf.shape(x), [2, 0, 1])), CUBE)
case("chain_unstack", lambda tf, x: tf.reshape(x, tf.unstack(tf.shape(x), num=3)[::-1]), CUBE)
case("chain_split", lambda tf, x: tf.fill(tf.split(tf.shape(x), [1, 2])[1], x[0, 0, 0]), CUBE)

# Creation
case("fill", lambda tf, x: [tf.fill([3, 37], x), tf.fill([], x), tf.fill([2, 0], x)], SCALAR)
case("fill_fed", lambda tf, dims, x: tf.fill(dims, x), ints([2, 3], np.int64), SCALAR)
bad("fill_negative", lambda tf, x: tf.fill([2, -1], x), SCALAR)
bad("fill_vector", lambda tf, x: tf.fill([2], x), VECTOR)
case(
    "zeros",
    lambda tf: [tf.zeros([2, 3]), tf.zeros(4, tf.int8), tf.zeros([], tf.bool), tf.zeros([2], "string")],
)
case("ones", lambda tf: [tf.ones([2, 0]), tf.ones((3,), tf.bool), tf.ones(tf.TensorShape([2]), tf.bfloat16)])
case("like", lambda tf, x: [tf.ones_like(x), tf.zeros_like(x, tf.int32), tf.raw_ops.OnesLike(x=x)], CUBE)
bad("zeros_negative", lambda tf: tf.zeros([-1, 2]))
bad("zeros_overflow", lambda tf: tf.zeros([2**30] * 4))
case("constant_shaped", lambda tf: [tf.constant(7, shape=[2, 3]), tf.constant([1.0, 2, 3, 4], shape=[2, 2])])
bad("constant_shaped", lambda tf: tf.constant([1, 2, 3], shape=[2, 2]))
case("range", lambda tf: [tf.range(37), tf.range(3, 18, 4), tf.range(5, -6, -3), tf.range(2, 2)])
case("range_real", lambda tf: [tf.range(0, 1, 0.1), tf.range(3.0, 1, -0.3), tf.range(5, dtype=tf.float64)])
case("range_long_real", lambda tf: tf.range(0.5, 900, 0.3))
case(
    "range_half",
    lambda tf: tf.range(0, 9, 0.5, dtype=tf.float16),
    reference=lambda tf: tf.cast(tf.range(0, 9, 0.5), tf.float16),  # its graphs have no half Range
)
case("range_wide", lambda tf: tf.range(2**40, 2**40 + 9, 2, dtype=tf.int64))
case("range_fed", lambda tf, a, b, c: tf.range(a, b, c), ints(2), ints(40, np.int64), ints(3))
case("range_fed_real", lambda tf, x: tf.range(x), np.float32(4.5), differentiable=False)
case(
    "range_of_extent",
    lambda tf, x: [tf.range(tf.shape(x)[0]), x * tf.range(tf.shape(x)[0], dtype=tf.float32)],
    VECTOR,
)
bad("range_zero_delta", lambda tf: tf.range(0, 5, 0))
bad("range_backwards", lambda tf: tf.range(5, 0))
bad("range_infinite", lambda tf: tf.range(0.0, np.inf))
case("one_hot", lambda tf, i: [tf.one_hot(i, 37), tf.one_hot(i, 0)], integers(4, 3, low=-2, high=40))
case("one_hot_axis", lambda tf, i: [tf.one_hot(i, 4, 5, -1, axis) for axis in (0, 1, 2)], integers(4, 3))
case("one_hot_scalar", lambda tf, i: tf.one_hot(i, 300, True, False), ints(200, np.uint8))
case("one_hot_extent", lambda tf, i: tf.one_hot(i, tf.size(i), dtype=tf.int8), integers(7, dtype=np.int64))
bad("one_hot_depth", lambda tf, i: tf.one_hot(i, -1), integers(3))
bad("one_hot_axis", lambda tf, i: tf.one_hot(i, 3, axis=2), integers(3))
bad("one_hot_mixed", lambda tf, i: tf.one_hot(i, 3, 1.0, 0), integers(3))
case("eye", lambda tf: [tf.eye(3), tf.eye(0), tf.eye(2, 4, [2, 1], tf.int32), tf.eye(3, 2, dtype=tf.bool)])
case("eye_of_extent", lambda tf, x: tf.eye(tf.shape(x)[0], batch_shape=tf.shape(x)[2:]), integers(3, 4, 5))

# Views
case("identity_n", lambda tf, x, y: tf.identity_n([x, y]), CUBE, integers(2))
case("snapshot", lambda tf, x: tf.raw_ops.Snapshot(input=x), CUBE, differentiable=False)
case("stop_gradient", lambda tf, x, y: tf.stop_gradient(x) * y, VECTOR, VECTOR)
for shape in ([60], [-1, 5], [2, -1, 3], [1, 60, 1], [5, 4, 3]):
    case(f"reshape_{shape}", lambda tf, x, shape=shape: tf.reshape(x, shape), CUBE)
for shape in ([-1], [0, -1], [7, 0], [-1, 2]):
    case(f"reshape_empty_{shape}", lambda tf, x, shape=shape: tf.reshape(x, shape), EMPTY)
case("reshape_scalar", lambda tf, x: [tf.reshape(x, []), tf.reshape(tf.reshape(x, []), [-1])], normal(1, 1))
case("reshape_fed", lambda tf, x, shape: tf.reshape(x, shape), CUBE, ints([-1, 6], np.int64))
case("reshape_transposed", lambda tf, x: tf.reshape(tf.transpose(x, [1, 0, 2]), [6, 10]) + 1, CUBE)
for shape in ([7, -1], [-1, -1], [-2, 30], [61], [0, -1], [[6, 10]]):
    bad(f"reshape_{shape}", lambda tf, x, shape=shape: tf.reshape(x, shape), CUBE)
case("expand_dims", lambda tf, x: [tf.expand_dims(x, axis) for axis in (0, 2, -1, -3, [1])], MATRIX)
case("expand_dims_scalar", lambda tf, x: tf.expand_dims(x, -1), SCALAR)
bad("expand_dims", lambda tf, x: tf.expand_dims(x, 3), MATRIX)
case("squeeze", lambda tf, x: [tf.squeeze(x, axis) for axis in (None, 0, [-2, 0], [])], normal(1, 3, 1, 2))
bad("squeeze", lambda tf, x: tf.squeeze(x, 1), MATRIX)
bad("squeeze_axis", lambda tf, x: tf.squeeze(x, 2), MATRIX)
for perm in (None, [0, 1, 2], [1, 2, 0], [0, 2, 1]):
    case(f"transpose_{perm}", lambda tf, x, perm=perm: tf.transpose(x, perm), CUBE)
case("transpose_odd", lambda tf, x, y, z: [*map(tf.transpose, (x, y, z))], normal(37, 67), SCALAR, EMPTY)
case("transpose_fed", lambda tf, x, perm: tf.transpose(x, perm), CUBE, ints([2, 0, 1]))
case("invert_permutation", lambda tf, x: tf.raw_ops.InvertPermutation(x=x), ints([2, 0, 3, 1]))
bad("invert_permutation", lambda tf, x: tf.raw_ops.InvertPermutation(x=x), ints([2, 0, 0]))
for perm in ([0, 0, 1], [0, 1], [0, 1, 3]):
    bad(f"transpose_{perm}", lambda tf, x, perm=perm: tf.transpose(x, perm), CUBE)
for source, target in [((), [2, 37]), ((3, 1), [2, 3, 37]), ((1, 4), [0, 4]), ((2, 3), [2, 3])]:
    case(f"broadcast_to_{source}", lambda tf, x, target=target: tf.broadcast_to(x, target), normal(*source))
case("broadcast_to_shape", lambda tf, x, y: tf.broadcast_to(x, tf.shape(y)), normal(4, 1), CUBE)
bad("broadcast_to", lambda tf, x: tf.broadcast_to(x, [4, 37]), MATRIX)
bad("broadcast_to_rank", lambda tf, x: tf.broadcast_to(x, [37]), MATRIX)
for multiples in ([1, 1, 1], [2, 1, 3], [1, 0, 2]):
    case(f"tile_{multiples}", lambda tf, x, multiples=multiples: tf.tile(x, multiples), CUBE)
case("tile_by_extent", lambda tf, x, y: tf.tile(x, [tf.shape(y)[0], 2]), normal(1, 37), CUBE)
case("tile_scalar", lambda tf, x: tf.tile(x, ints([])), SCALAR, differentiable=False)
bad("tile_negative", lambda tf, x: tf.tile(x, [-1]), VECTOR)
bad("tile_rank", lambda tf, x: tf.tile(x, [2]), MATRIX)
case("reverse", lambda tf, x: [tf.reverse(x, axes) for axes in ([0], [-1], [1, 0], ints([]))], MATRIX)
bad("reverse_twice", lambda tf, x: tf.reverse(x, [1, -1]), MATRIX)
bad("reverse_axis", lambda tf, x: tf.reverse(x, [2]), MATRIX)
case("depth_to_space", lambda tf, x: [tf.nn.depth_to_space(x, b) for b in (2, 3, 6)], normal(2, 3, 5, 36))
case("space_to_depth", lambda tf, x: [tf.nn.space_to_depth(x, b) for b in (2, 3)], normal(2, 6, 12, 3))
for name in ("depth_to_space", "space_to_depth"):
    case(
        f"{name}_nchw",
        lambda tf, x, name=name: getattr(tf.nn, name)(x, 2, "NCHW"),
        normal(2, 8, 4, 6),
        reference=lambda tf, x, name=name: tf.transpose(
            getattr(tf.nn, name)(tf.transpose(x, [0, 2, 3, 1]), 2), [0, 3, 1, 2]
        ),
    )
    bad(name, lambda tf, x, name=name: getattr(tf.nn, name)(x, 2), normal(1, 3, 4, 6))

# Slicing
KEYS = {
    "int": np.s_[1],
    "ints": np.s_[-1, 2, -5],
    "range": np.s_[1:, :-1, 1:4],
    "clamped": np.s_[-9:9, 2:99, -99:2],
    "empty": np.s_[2:1],
    "beyond": np.s_[:, 7:],
    "step": np.s_[::2, 1::3, :-1:2],
    "backwards": np.s_[::-1, 2::-1, :1:-1],
    "backwards_step": np.s_[9::-2, -1:-9:-3, -2:0:-2],
    "backwards_empty": np.s_[-9::-1],
    "ellipsis": np.s_[..., 1],
    "new_axes": np.s_[None, 1, ..., None, 2:],
    "whole": np.s_[...],
    "nothing": (),
}
for label, key in KEYS.items():
    case(f"index_{label}", lambda tf, x, key=key: x[key], CUBE)
case("index_long", lambda tf, x: [x[:, 1:], x[:, ::-1], x[1:4, 3::2]], MATRIX)
case("index_scalar", lambda tf, x: [x[None], x[...]], SCALAR)
case("index_fed", lambda tf, x, i: [x[i], x[i:, :i], x[::i]], CUBE, ints(-2))
case("index_by_extent", lambda tf, x, y: [x[: tf.shape(y)[0]], x[-tf.shape(y)[0] :]], VECTOR, CUBE)
case("index_mask", lambda tf, x, m, n: [x[m], x[n]], CUBE, np.array([True, False, True]), booleans(3, 4))
bad("index_range", lambda tf, x: x[3], CUBE)
bad("index_count", lambda tf, x: x[0, 0], VECTOR)
bad("index_zero_step", lambda tf, x: x[::0], VECTOR)
bad("index_ellipses", lambda tf, x: x[..., 0, ...], CUBE)
bad("index_vector", lambda tf, x, i: x[tf.reshape(i, [2])], CUBE, ints([0, 1]))
case("strided_slice", lambda tf, x: tf.strided_slice(x, [1, 3], [3, 0], [1, -1], end_mask=2), CUBE)
case("strided_slice_unit", lambda tf, x: tf.strided_slice(x, [1, 0], [2, 2], shrink_axis_mask=1), CUBE)
case(
    "strided_slice_grad",
    lambda tf, dy: tf.raw_ops.StridedSliceGrad(
        shape=[4, 9], begin=[1, 7], end=[3, 0], strides=[1, -3], dy=dy
    ),
    normal(2, 3),
)
bad("strided_slice_lengths", lambda tf, x: tf.strided_slice(x, [1, 0], [2], [1]), CUBE)
case("slice", lambda tf, x: [tf.slice(x, [1, 0, 2], [2, -1, 3]), tf.slice(x, [3, 0, 0], [0, 1, -1])], CUBE)
case("slice_fed", lambda tf, x, b, s: tf.slice(x, b, s), MATRIX, *ints([[1, 2], [-1, 33]], np.int64))
case("slice_by_extent", lambda tf, x: tf.slice(x, [0, 1], tf.shape(x) - [1, 2]), MATRIX)
for begin, size in [([30], [8]), ([-1], [2]), ([0], [-2]), ([38], [-1]), ([0, 0], [1, 1])]:
    bad(f"slice_{begin}_{size}", lambda tf, x, begin=begin, size=size: tf.slice(x, begin, size), VECTOR)

# Joining
case("concat", lambda tf, x, y: [tf.concat([x, y, x], axis) for axis in (1, -1)], MATRIX, normal(5, 3))
case("concat_rows", lambda tf, x, y, z: tf.concat([x, y, z], 0), MATRIX, normal(0, 37), normal(1, 37))
case("concat_one", lambda tf, x: [tf.concat([x], 0), tf.concat([x, [1, 2]], 0)], VECTOR)
case("concat_empty", lambda tf, x: tf.concat([x, x], 2), EMPTY)
case("concat_fed", lambda tf, x, y, axis: tf.concat([x, y], axis), CUBE, normal(3, 2, 5), ints(-2))
bad("concat_shapes", lambda tf, x, y: tf.concat([x, y], 0), MATRIX, normal(5, 3))
bad("concat_ranks", lambda tf, x, y: tf.concat([x, y], 0), MATRIX, VECTOR)
bad("concat_axis", lambda tf, x: tf.concat([x, x], 2), MATRIX)
bad("concat_scalars", lambda tf, x: tf.concat([x, x], 0), SCALAR)
bad("concat_dtypes", lambda tf, x, y: tf.concat([x, y], 0), VECTOR, integers(3))
case("stack", lambda tf, x, y: [tf.stack([x, y, x], axis) for axis in (0, 1, -1)], MATRIX, -MATRIX)
case("stack_scalars", lambda tf, x: [tf.stack([x]), tf.stack([[x, 1], [2, x]]), tf.stack([1, 2])], SCALAR)
bad("stack_shapes", lambda tf, x, y: tf.stack([x, y]), MATRIX, VECTOR)
bad("stack_axis", lambda tf, x: tf.stack([x, x], 2), VECTOR)
case("unstack", lambda tf, x: [tf.unstack(x, 3), tf.unstack(x, 5, -1), tf.unstack(x, 4, 1)[2]], CUBE)
case("unstack_inferred", lambda tf, x: tf.unstack(x), EMPTY)
bad("unstack_num", lambda tf, x: tf.unstack(x, 2), CUBE)
bad("unstack_axis", lambda tf, x: tf.unstack(x, axis=3), CUBE)
case("split", lambda tf, x: [tf.split(x, 2, 1), tf.split(x, 1), tf.split(x, 5, -1)[3]], CUBE)
case("split_sizes", lambda tf, x: [tf.split(x, [30, 0, 7], 1), tf.split(x, [1, -1, 2], -2)[1:]], MATRIX)
case("split_fed", lambda tf, x, s, a: tf.split(x, s, a, num=2), MATRIX, ints([-1, 4], np.int64), ints(1))
case("split_by_extent", lambda tf, x: tf.split(x, [tf.shape(x)[0] - 3, 3]), VECTOR)
bad("split_uneven", lambda tf, x: tf.split(x, 2), VECTOR)
for sizes in ([30, 8], [-1, -1], [-1, 38]):
    bad(f"split_{sizes}", lambda tf, x, sizes=sizes: tf.split(x, sizes), VECTOR)

# Padding
for mode in ("CONSTANT", "REFLECT", "SYMMETRIC"):
    for widths in ([[1, 2], [3, 20]], [[0, 0], [0, 36]], [[4, 0], [0, 0]], [[0, 0], [0, 0]]):
        case(f"pad_{mode}_{widths}", lambda tf, x, w=widths, mode=mode: tf.pad(x, w, mode), MATRIX)
    case(f"pad_{mode}_fed", lambda tf, x, w, mode=mode: tf.pad(x, w, mode), VECTOR, ints([[2, 5]], np.int64))
    bad(f"pad_{mode}_negative", lambda tf, x, mode=mode: tf.pad(x, [[-1, 0]], mode), VECTOR)
    bad(f"pad_{mode}_rank", lambda tf, x, mode=mode: tf.pad(x, [[1, 0]], mode), MATRIX)
case("pad_value", lambda tf, x: tf.pad(x, [[1, 0], [0, 0], [2, 2]], constant_values=-1.5), CUBE)
case("pad_empty", lambda tf, x: tf.pad(x, [[0, 0], [1, 1], [0, 1]], constant_values=2), EMPTY)
case("pad_by_extent", lambda tf, x: tf.pad(x, [[0, 40 - tf.shape(x)[0]]]), VECTOR)
case("pad_whole_mirror", lambda tf, x: tf.pad(x, [[3, 3]], "symmetric"), normal(3))
case(
    "mirror_pad_grad",
    lambda tf, x: tf.raw_ops.MirrorPadGrad(input=x, paddings=[[1, 1], [9, 2]], mode="REFLECT"),
    MATRIX,
)
bad("pad_reflect_wide", lambda tf, x: tf.pad(x, [[37, 0]], "REFLECT"), VECTOR)
bad("pad_mode", lambda tf, x: tf.pad(x, [[1, 0]], "WRAP"), VECTOR)

# Gathering
for label, positions in {
    "scalar": ints(2),
    "matrix": ints([[2, 0], [2, 1]], np.int64),
    "none": ints([]),
}.items():
    for axis in (0, 1, -1):
        case(
            f"gather_{label}_{axis}", lambda tf, x, i, axis=axis: tf.gather(x, i, axis=axis), CUBE, positions
        )
case("gather_rows", lambda tf, x, i: tf.gather(x, i), MATRIX, integers(19, low=0, high=5))
case("gather_elements", lambda tf, x, i: tf.gather(x, i), VECTOR, integers(3, 21, low=0, high=37))
case("gather_fed_axis", lambda tf, x, axis: tf.gather(x, [1, 1, 0], axis=axis), CUBE, ints(1))
case("gather_first_version", lambda tf, x: tf.raw_ops.Gather(params=x, indices=[1, 1, 0]), CUBE)
for axis, batch_dims, shape in [(None, 1, (3, 2)), (2, 1, (3, 6)), (2, 2, (3, 4)), (2, -1, (3, 4, 2))]:
    case(
        f"gather_batch_{axis}_{batch_dims}",
        lambda tf, x, i, axis=axis, batch_dims=batch_dims: tf.gather(x, i, axis=axis, batch_dims=batch_dims),
        CUBE,
        integers(*shape, low=0, high=4),
    )
bad("gather_beyond", lambda tf, x, i: tf.gather(x, i), MATRIX, ints([[0, 5]]))
bad("gather_negative", lambda tf, x, i: tf.gather(x, i, axis=1), MATRIX, ints([-1]))
bad("gather_from_nothing", lambda tf, x, i: tf.gather(x, i, axis=1), EMPTY, ints([0]))
bad("gather_axis", lambda tf, x, i: tf.gather(x, i, axis=2), MATRIX, ints([0]))
bad("gather_batch", lambda tf, x, i: tf.gather(x, i, batch_dims=1), MATRIX, ints([[0], [1]]))
for label, (data, ids) in {
    "rows": (MATRIX, ints([3, 0, 3, -1, 1])),
    "elements": (MATRIX, integers(5, 37, low=-2, high=4, dtype=np.int64)),
    "scalar_id": (VECTOR, ints(2)),
    "integers": (integers(6, 2), integers(6, low=0, high=4)),
    "half": (normal(6, 2, dtype=np.float16), integers(6, low=0, high=4)),
    "nothing": (normal(0, 3), ints([])),
    "dropped_nan": (np.array([1, np.nan, 2], np.float32), ints([0, -1, 0])),
}.items():
    case(f"segment_sum_{label}", lambda tf, x, i: tf.math.unsorted_segment_sum(x, i, 4), data, ids)
bad("segment_sum_beyond", lambda tf, x, i: tf.math.unsorted_segment_sum(x, i, 4), normal(2), ints([0, 4]))
bad("segment_sum_shapes", lambda tf, x, i: tf.math.unsorted_segment_sum(x, i, 4), MATRIX, ints([0, 1]))
bad("segment_sum_count", lambda tf, x, i: tf.math.unsorted_segment_sum(x, i, -1), normal(2), ints([0, 1]))
