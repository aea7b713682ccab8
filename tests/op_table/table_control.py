"""Branches, loops, tensor lists and slices at computed positions."""

import numpy as np

from op_table.cases import Case, normal

X, ROW, I32 = normal(5, 3), normal(3, seed=1), np.int32


def traced(function):
    """Eagerly these functions are plain Python, so the ops appear only in a graph."""
    return lambda tf, *inputs: tf.function(lambda *x: function(tf, *x), autograph=False)(*inputs)


def rows(tf, x):
    return tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=[3])


def stack(tf, handle, like, shape=(3,)):
    return tf.raw_ops.TensorListStack(input_handle=handle, element_shape=shape, element_dtype=like.dtype)


def get(tf, handle, index, like):
    return tf.raw_ops.TensorListGetItem(
        input_handle=handle, index=index, element_shape=[3], element_dtype=like.dtype
    )


def pop(tf, handle, like):
    return tf.raw_ops.TensorListPopBack(input_handle=handle, element_shape=[3], element_dtype=like.dtype)


def empty(tf, like, limit=-1):
    return tf.raw_ops.EmptyTensorList(element_shape=[3], max_num_elements=limit, element_dtype=like.dtype)


def push(tf, handle, item):
    return tf.raw_ops.TensorListPushBack(input_handle=handle, tensor=item)


def set_item(tf, index, item):
    handle = tf.raw_ops.TensorListReserve(element_shape=[3], num_elements=37, element_dtype=item.dtype)
    return stack(tf, tf.raw_ops.TensorListSetItem(input_handle=handle, index=index, item=item), item)


def push_and_pop(tf, x, row):
    rest, item = pop(tf, push(tf, push(tf, push(tf, empty(tf, x), x[0]), row), x[1]), x)
    return stack(tf, rest, x), item


def asserting(tf, x):
    tf.Assert(tf.size(x) > 0, [x])
    return x * x


def concat(tf, x):
    handle = tf.raw_ops.TensorListSplit(tensor=x, element_shape=[-1, 3], lengths=np.array([2, 0, 3]))
    return tf.raw_ops.TensorListConcatV2(
        input_handle=handle, element_shape=[-1, 3], leading_dims=np.zeros(0, np.int64), element_dtype=x.dtype
    )


def loop(tf, step, x, n):
    return tf.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, step(i, y)), (0, x))[1]


def over_rows(index):
    """Sums something of `x[index(i)]` over a loop's counter."""
    return traced(
        lambda tf, x: loop(tf, lambda i, y: y * 0.5 + tf.reduce_sum(tf.sin(index(tf, x, i))), x[0, 0], 3)
    )


CASES = [
    *(
        Case(f"cond_{flag}", traced(lambda tf, x, p: tf.cond(p, lambda: x * x, lambda: tf.sin(x))), [X, flag])
        for flag in (np.True_, np.False_)
    ),
    Case(
        "cond_stateful",
        traced(lambda tf, x, p: tf.cond(p, lambda: asserting(tf, x), lambda: x)),
        [X, np.True_],
    ),
    *(
        Case(
            f"switch_case_{index}",
            traced(lambda tf, x, i: tf.switch_case(i, [lambda: x * x, lambda: -x, lambda: tf.sin(x)])),
            [X, I32(index)],
        )
        for index in (-1, 1, 7)
    ),
    Case(
        "switch_case_stateful",
        traced(lambda tf, x, i: tf.switch_case(i, [lambda: asserting(tf, x), lambda: -x])),
        [X, I32(0)],
    ),
    *(
        Case(f"while_{n}", traced(lambda tf, x, n: loop(tf, lambda i, y: tf.sin(y) * x, x, n)), [X, I32(n)])
        for n in (0, 1, 4)
    ),
    Case("while_stateful", traced(lambda tf, x: loop(tf, lambda i, y: tf.sin(asserting(tf, y)), x, 2)), [X]),
    Case("counter_index", over_rows(lambda tf, x, i: x[i]), [X]),
    Case("counter_negative_index", over_rows(lambda tf, x, i: x[1:, None, -1 - i]), [X]),
    Case("counter_two_indices", over_rows(lambda tf, x, i: x[i + 1, ..., i]), [X]),
    Case("counter_slice", over_rows(lambda tf, x, i: tf.slice(x, [i, 1], [2, 2])), [X]),
    Case("counter_gather", over_rows(lambda tf, x, i: tf.gather(x, i)), [X]),
    Case("counter_too_large", over_rows(lambda tf, x, i: x[i * 3]), [X], error=True),
    Case("counter_too_small", over_rows(lambda tf, x, i: x[-3 * i]), [X], error=True),
    Case("counter_slice_outside", over_rows(lambda tf, x, i: tf.slice(x, [i, 0], [4, 1])), [X], error=True),
    Case("map_fn", lambda tf, x: tf.map_fn(lambda row: tf.sin(row) * row[0], x), [X]),
    Case("scan", lambda tf, x: tf.scan(lambda a, row: tf.sin(a) * row, x), [X]),
    Case("scan_reverse", lambda tf, x, a: tf.scan(lambda a, row: a * row, x, a, reverse=True), [X, ROW]),
    Case("foldl", lambda tf, x: tf.foldl(lambda a, row: tf.sin(a) * row, x), [X]),
    Case("foldr", lambda tf, x, a: tf.foldr(lambda a, row: tf.sin(a) * row, x, a), [X, ROW]),
    Case("list_push_pop", push_and_pop, [X, ROW]),
    Case("list_pop_empty", lambda tf, x: pop(tf, empty(tf, x), x)[1], [X], error=True),
    Case("list_push_full", lambda tf, x: stack(tf, push(tf, empty(tf, x, 0), x), x), [ROW], error=True),
    Case("list_get", lambda tf, x: get(tf, rows(tf, x), 3, x), [X]),
    Case("list_get_outside", lambda tf, x: get(tf, rows(tf, x), 5, x), [X], error=True),
    Case("list_set", lambda tf, x: set_item(tf, 20, x), [ROW]),
    Case("list_set_outside", lambda tf, x: set_item(tf, -1, x), [ROW], error=True),
    Case(
        "list_length",
        lambda tf, x: tf.raw_ops.TensorListLength(input_handle=rows(tf, x)),
        [X],
        differentiable=False,
    ),
    Case(
        "list_element_shape",
        lambda tf, x: tf.raw_ops.TensorListElementShape(input_handle=rows(tf, x), shape_type=tf.int32),
        [X],
        differentiable=False,
    ),
    *(
        Case(
            f"list_resize_{size}",
            lambda tf, x, size=size: stack(
                tf, tf.raw_ops.TensorListResize(input_handle=rows(tf, x), size=size), x
            ),
            [X],
        )
        for size in (2, 19)
    ),
    Case("list_add", lambda tf, x: stack(tf, tf.raw_ops.AddN(inputs=[rows(tf, x), rows(tf, x * x)]), x), [X]),
    Case("list_zeros", lambda tf, x: stack(tf, tf.raw_ops.ZerosLike(x=rows(tf, x)), x) + x, [X]),
    Case(
        "list_gather",
        lambda tf, x: tf.raw_ops.TensorListGather(
            input_handle=rows(tf, x), indices=[4, 0], element_shape=[3], element_dtype=x.dtype
        ),
        [X],
    ),
    Case(
        "list_scatter",
        lambda tf, x: stack(
            tf, tf.raw_ops.TensorListScatter(tensor=x, indices=[6, 0, 2, 1, 4], element_shape=[3]), x
        ),
        [X],
    ),
    Case(
        "list_scatter_v2",
        lambda tf, x: stack(
            tf,
            tf.raw_ops.TensorListScatterV2(
                tensor=x, indices=[6, 0, 2, 1, 4], element_shape=[3], num_elements=9
            ),
            x,
        ),
        [X],
    ),
    Case(
        "list_scatter_into",
        lambda tf, x: stack(
            tf,
            tf.raw_ops.TensorListScatterIntoExistingList(
                input_handle=rows(tf, x), tensor=x[:2] * 2, indices=[3, 1]
            ),
            x,
        ),
        [X],
    ),
    Case("list_split_concat", concat, [X]),
]
