"""A converted function computes what the same function does eagerly."""

import collections
import contextlib
import functools
import importlib
import itertools
import linecache
import runpy
import sys
import traceback

import numpy as np
import pytest

import rillet as tf

NUMBERS = [-3, 0, 1, 4, 7]
PROGRAMS = []
TOTAL = 0
START = tf.Variable(5)


def program(function):
    """It takes an integer, which is once a tensor and once a Python value."""
    PROGRAMS.append(function)
    return function


def plain(result):
    return tf.nest.map_structure(lambda leaf: None if leaf is None else np.asarray(leaf).tolist(), result)


@program
def branches(n):
    if n > 3:
        y, z = n * 2, [n, {"a": 1}]
    elif n:
        y, z = -n, [0, {"a": n}]
    else:
        y: int = 5
        z = [1, {"a": 2}]
    return y, z


@program
def dead_temporaries(n):
    if n > 0:
        t = tf.cast(n, tf.float32)
        only_here = t * 2
        n = tf.cast(only_here, tf.int32)
    else:
        t = "text"
    return n


@program
def early_returns(n):
    if n < 0:
        return -1
    scale = 3
    if n > 2:
        if n > 5:
            return 100
        extra = n
    else:
        extra = 1
    return extra * [1, 2, 3, 4][scale]


@program
def dtype_changes_after_a_return(n):
    if n > -5:
        if n > 3:
            return 0.5
        n = tf.cast(n, tf.float32)
    else:
        n = 1.0
    return n + 1


@program
def collatz(n):
    n, steps = abs(n) + 1, 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@program
def break_and_continue(n):
    total = 0
    for i in range(n + 3):
        if i % 2:
            continue
        square = i * i
        if square > 20:
            break
        total += square
    return total


@program
def return_from_nested_loops(n):
    for i in range(n):
        for j in range(i):
            if i * j == 6:
                return i, j
            if j > 3:
                break
    return -1, -1


@program
def loop_else(n):
    for i in range(2, n):
        if n % i == 0:
            divisor = i
            break
    else:
        divisor = -1
    while n > 0:
        n -= 2
        if n == 1:
            break
    else:
        divisor *= 10
    return divisor


@program
def while_true(n):
    while True:
        doubled = n * 2
        n += 1
        if doubled > 6:
            break
    while True:
        if n > 9:
            return doubled + n
        n += 3


@program
def python_loop_that_a_tensor_ends(n):
    total = 0
    for weight in [1, 2, 3, 4]:
        if weight == n:
            break
        if weight * 3 < n:
            continue
        total += weight
    for weight in (5, 6):
        if total == weight:
            return -weight
    return total


@program
def defined_in_the_loop(n):
    for i in range(abs(n) + 1):
        last = tf.range(i + 1) * 2
    return last, i


@program
def starts_as_none(n):
    best = None
    for i in range(abs(n) + 1):
        best = i + 10 if best is None else best * 2
    return best


@program
def boolean_operators(n):
    safe = n != 0 and 12 // n > 2
    return safe, not n > 0 or n == 4, 0 < n <= 4, n or 9, n and 9, not n, (n > 0 or None is None) and n < 5


@program
def walrus(n):
    total = 0
    while (n := n - 2) > 0:
        if (half := n // 2) > 0:
            total += half
    return total, n


@program
def match_statement(n):
    for kind in ("a", (1, 2), {"k": 3}):
        match kind:
            case "a":
                if n > 5:
                    return 0
            case (first, *_):
                n += first
            case {"k": value} if value:
                while n < value:
                    n += 2
    return n


@program
def try_and_with(n):
    after = 0
    try:
        with contextlib.nullcontext(2) as two:
            after += two
            {}["missing"]
    except KeyError:
        with contextlib.nullcontext(3) as three:
            if n > three:
                return n * two
        after += 1
    return after


@program
def variable_replaced_by_a_tensor(n):
    state, same = START, START
    for i in range(n):
        state, same = state + i, same.assign_add(0)
    return state + 0, same.assign_add(0) + 0


@program
def finally_and_else(n):
    box = {"count": 0}
    for i in range(n):
        try:
            if i == 2:
                continue
        except ValueError:
            pass
        else:
            box["count"] += 10
        finally:
            box["count"] += 1
    return box["count"]


@program
def closures(n):
    count = 0

    def bump(by):
        nonlocal count
        if by > 1:
            count += by

    def read():
        return shown

    if n > 0:
        bump(n)
        shown = 1
    else:
        shown = 2
    for i in range(n):
        bump(i)
    return count, read(), [k if n > k else -k for k in range(3)], (lambda k: k if k > 0 else 0)(n)


@program
def global_variable(n):
    global TOTAL
    TOTAL = 1
    for i in range(n):
        TOTAL += i
    return TOTAL


@program
def list_grown_in_place(n):
    items = [n]
    if n > 0:
        items += [1]
    else:
        items += [2]
    return items


@program
def generator(n):
    def signs():
        for k in range(3):
            if n > k:  # noqa: SIM108
                sign = 1
            else:
                sign = -1
            yield sign

    return list(signs())


@program
def builtins(n):
    rows = tf.range(abs(n) + 1) * 3
    total = 0
    for i, (a, b) in enumerate(zip(rows, tf.range(2, 9)), 1):  # noqa: B905
        total += i * a * b
    for k in range(n, -4, -3):
        total += k
    return total, len(rows), int(float(n) / 2), max(n, 2), min([n, 3, 5]), max(rows), bool(n)


@program
def real_range_and_rows(n):
    total = 0.0
    for t in tf.range(0.5, abs(float(n)) + 1, 0.75):
        total += t
    for row in tf.constant([[1.0, 2.0], [3.0, 4.0]]):
        total += row[0] * row[1]
    return total


@program
def tensor_array(n):
    squares = tf.TensorArray(tf.int32, size=0, dynamic_size=True, element_shape=[])
    for i in tf.range(abs(n) + 1):
        if i != 2:
            squares = squares.write(squares.size(), i * i)
    return squares.stack()


def relu(x):
    return x if x > 0 else 0


def add_positive(total, x):
    return total + x if x > 0 else total


@program
def callbacks(n):
    rows = tf.stack([n, -n, 2])
    looped = tf.while_loop(relu, lambda k: [k - 2], [n])
    return tf.map_fn(relu, rows), tf.scan(add_positive, rows), tf.foldl(add_positive, rows), looped


class Base:
    def act(self, n):
        return n if n > 0 else -n


class Derived(Base):
    def __init__(self):
        self.__calls = 0

    def act(self, n):
        __own = 1
        if n != 1:
            self.__calls += 1
            __own = super().act(n)
        return __own + self.__calls

    def __call__(self, n, scale=1, *, shift=0):
        return self.act(n) * scale + shift if n < 7 else 0

    @staticmethod
    def clipped(n):
        return 3 if n > 3 else n


@program
def methods(n):
    return Derived().act(n), functools.partial(Derived(), scale=2)(n), Derived.clipped(n)


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_converted_code_agrees_with_python(function):
    traced = tf.function(function)
    for n in NUMBERS:
        expected = plain(function(n))
        assert plain(traced(tf.constant(n))) == expected, n
        assert plain(traced(n)) == expected, n


def test_python_conditions_keep_their_exact_meaning():
    class Noisy:
        def __init__(self, name, value):
            self.name, self.value = name, value

        def __bool__(self):
            log.append(self.name)
            return self.value

    @contextlib.contextmanager
    def failing_exit():
        yield
        raise KeyError

    def cancelled_return():
        try:
            with failing_exit():
                return "lost"
        except KeyError:
            log.append("handled")
        return "kept"

    def overridden():
        for _ in range(2):
            try:
                return 1
            finally:
                continue  # noqa: B012
        return sorted(locals())

    def recursive(n):
        return 1 if n < 2 else n * recursive(n - 1)

    def run():
        if (Noisy("a", True) and Noisy("b", False)) or not Noisy("c", False):
            log.append((Noisy("d", False) and 1).name)
        numbers = iter(range(9))
        for number in numbers:
            if number == 2:
                break
        log.extend(
            [next(numbers), 1 < 2 > 3 < Noisy("e", True), cancelled_return(), overridden(), recursive(5)]
        )
        if log:
            del number
        with pytest.raises(UnboundLocalError):
            log.append(number)
        log.extend([recursive.__name__, Noisy("f", True).__bool__.__name__])

    log = []
    run()
    expected, log = log, []
    tf.function(run)()
    assert log == expected


def test_a_loop_over_a_range_makes_no_range_tensor():
    @tf.function
    def count(n):
        total = tf.constant(0, tf.int64)
        for i in tf.range(n):
            if i == 3:
                break
            total += i
        return total

    assert int(count(tf.constant(2**60))) == 3


def test_gradients_flow_through_converted_loops_and_branches():
    def f(rows):
        y = 1.0
        for row in rows:
            if row[0] < 0:
                continue
            y = y * row[0] + row[1]
            if y > 50:
                return y * y
        return y

    def gradient(function, rows):
        with tf.GradientTape() as tape:
            tape.watch(rows)
            y = function(rows)
        return tf.convert_to_tensor(tape.gradient(y, rows))

    for last in 2.0, 20.0:
        rows = tf.constant([[2.0, 1.0], [-1.0, 5.0], [last, 3.0], [0.5, 0.5]])
        np.testing.assert_allclose(gradient(tf.function(f), rows), gradient(f, rows))
        np.testing.assert_allclose(tf.function(gradient)(f, rows), gradient(f, rows))


def test_variables_are_made_and_updated_inside_control_flow():
    class Counter(tf.Module):
        count = None

        @tf.function
        @tf.Module.with_name_scope
        def add_odd(self, n):
            for i in tf.range(n):
                if self.count is None:
                    self.count = tf.Variable(0, name="count")
                if i % 2 == 1:
                    self.count.assign_add(i)

    counter = Counter()
    counter.add_odd(tf.constant(6))
    counter.add_odd(tf.constant(2))
    assert (int(counter.count), counter.count.name) == (10, "counter/count:0")


def test_loop_options():
    @tf.function
    def doubled(x, n):
        for _ in tf.range(n):
            tf.autograph.experimental.set_loop_options(
                shape_invariants=[(x, tf.TensorShape([None]))], maximum_iterations=3
            )
            x = tf.concat([x, x], 0)
        return x

    assert [len(doubled(tf.ones([1]), tf.constant(n))) for n in (0, 2, 9)] == [1, 4, 8]


def test_assert_is_checked_when_the_graph_runs():
    @tf.function
    def checked(x):
        assert x > 0, "x must be positive"
        return x

    assert int(checked(tf.constant(1))) == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="x must be positive"):
        checked(tf.constant(0))
    with pytest.raises(AssertionError, match="x must be positive"):
        checked(0)


def test_a_loop_that_gives_a_variable_its_value_must_run():
    def unset(n):
        for i in tf.range(n):
            last = i
        return last

    def none(n):
        last = None
        for i in tf.range(n):
            last = i
        return last

    for function in map(tf.function, (unset, none)):
        assert int(function(tf.constant(3))) == 2
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"at least once .* `last`"):
            function(tf.constant(0))


def one_branch(x):
    if x > 0:
        y = x
    return y


def one_return(x):
    if x > 0:
        return x


def two_dtypes(x):
    if x > 0:
        x = tf.cast(x, tf.float32)
    return x


def two_structures(x):
    return [x] if x > 0 else [x, x]


def loop_dtype(x):
    for _ in tf.range(3):
        x = tf.cast(x, tf.float32)
    return x


def loop_shape(x):
    while tf.reduce_sum(x) < 9:
        x = tf.stack([x, x])
    return x


def vector_condition(x):
    return 1 if tf.stack([x, x]) > 0 else 0


def appends(x):
    found = []
    for i in tf.range(x):
        found.append(i + 1)
    return found


def endless(x):
    for i in itertools.count():
        if x == i:
            break


def catches(x):
    try:
        if x > 5:
            raise KeyError
    except KeyError:
        return 0
    return x


def late_options(x):
    for _ in tf.range(x):
        x += 1
        tf.autograph.experimental.set_loop_options(maximum_iterations=1)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (one_branch, ValueError, "`y` is a tensor .* and unset if not"),
        (one_return, ValueError, "Return a value on every path"),
        (two_dtypes, TypeError, "`x` .* same dtype, got float32 and int32"),
        (two_structures, TypeError, "same structure"),
        (loop_dtype, TypeError, "`x` .* dtype must stay int32"),
        (loop_shape, ValueError, "`x` .* shape must stay .*shape_invariants"),
        (vector_condition, ValueError, "one element"),
        (appends, TypeError, r"(?s)TensorArray.*found.append\(i \+ 1\)"),
        (endless, ValueError, "more than 1000"),
        (catches, TypeError, "cannot catch exceptions"),
        (late_options, ValueError, "first statement"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_errors_name_their_cause(function, error, message):
    with pytest.raises(error, match=message):
        tf.function(function)(tf.constant(1))


def test_tracebacks_show_the_real_lines():
    def faulty(x):
        for _ in tf.range(2):
            if x > 0:
                x = tf.reshape(x, [3])

    with pytest.raises(ValueError, match="Reshape") as caught:
        tf.function(faulty)(tf.constant(1))
    frames = [frame for frame in traceback.extract_tb(caught.tb)[1:] if frame.filename == __file__]
    assert [frame.line for frame in frames] == [
        "for _ in tf.range(2):",
        "if x > 0:",
        "x = tf.reshape(x, [3])",
    ]
    assert {frame.name for frame in frames} == {"faulty"}


def test_conversion_can_be_turned_off():
    def sign(x):
        return 1 if x > 0 else -1

    unconverted = tf.autograph.experimental.do_not_convert(sign)
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError, match="autograph=False"):
        tf.function(sign, autograph=False)(tf.constant(1))
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        tf.function(lambda x: unconverted(x))(tf.constant(1))
    assert int(tf.function(lambda: unconverted(3))()) == 1
    assert int(tf.function(lambda x: tf.function(sign)(x), autograph=False)(tf.constant(-1))) == -1


def test_lambdas_on_one_line_are_told_apart():
    pair = (lambda x: 1 if x > 0 else 2), (lambda x: 3 if x > 0 else 4)
    nested = lambda k: lambda x: k if x > 0 else -k
    assert [int(tf.function(f)(tf.constant(0))) for f in (*pair, nested(5))] == [2, 4, -5]


SOURCE = "import rillet as tf\ndef f(x, flag=True):\n    return tf.abs(x) + 1 if flag else x\n"


def test_code_without_source_still_traces():
    namespace = {}
    exec(SOURCE, namespace)
    f = tf.function(namespace["f"])
    assert int(f(tf.constant(1))) == 2
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError, match="source is not available"):
        f(tf.constant(1), tf.constant(True))


def test_a_notebook_cell_is_converted(monkeypatch):
    lines = SOURCE.splitlines(keepends=True)
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(SOURCE), None, lines, "<cell 1>"))
    namespace = {"tf": tf}
    exec(compile("\n" + "".join(lines[1:]), "<cell 1>", "exec"), namespace)  # a statement at a time
    assert int(tf.function(namespace["f"])(tf.constant(1), tf.constant(True))) == 2


def test_a_file_edited_after_import_is_not_believed(tmp_path, monkeypatch):
    (tmp_path / "edited_later.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("edited_later")
    (tmp_path / "edited_later.py").write_text(SOURCE.replace("+ 1", "- 10"))
    assert int(tf.function(module.f)(tf.constant(1))) == 2
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError, match="no longer matches"):
        tf.function(module.f)(tf.constant(1), tf.constant(True))
    importlib.reload(module)
    assert int(tf.function(module.f)(tf.constant(1), tf.constant(True))) == -9


def test_named_tuples_keep_their_class_in_a_loop():
    Point = collections.namedtuple("Point", "x y")

    @tf.function
    def walk(n):
        point = Point(0, 1)
        for _ in tf.range(n):
            point = Point(point.y, point.x + point.y)
        return point

    assert plain(walk(tf.constant(6))) == Point(8, 13)


NEWER_SYNTAX = """
class Box[T]:
    def magnitude[U](self, x: U) -> U:
        type Pair = tuple[T, U]

        def same[V](value: V) -> V:
            return value

        if x < 0:
            x = same(-x)
            assert f"{"nested" if Pair else ""}" == "nested"
        return x
"""


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs type parameters")
def test_newer_syntax(tmp_path):
    (tmp_path / "newer.py").write_text(NEWER_SYNTAX)
    box = runpy.run_path(str(tmp_path / "newer.py"))["Box"]()
    assert int(tf.function(box.magnitude)(tf.constant(-2))) == 2


def test_builtins_and_loops_give_what_tensorflow_gives(real_tf):
    def results(tf):
        @tf.function(input_signature=[tf.TensorSpec([None]), tf.TensorSpec([], tf.int32)])
        def f(x, n):
            count = 0
            for i in range(n):
                count += i
            for k in tf.range(abs(n)):
                last = x[0] + float(k)
            return len(x), int(x), float(n), abs(n), not x > 0, count, last, 1 if n > 0 and x[0] < 0 else 2

        return [[(t.dtype.name, t.numpy().tolist()) for t in f([-1.5, 2.5], n)] for n in (-1, 3)]

    assert results(tf) == results(real_tf)
