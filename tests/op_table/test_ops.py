"""Every case of every table, in every mode, against TensorFlow."""

import functools
import re

import numpy as np
import pytest

import rillet
from op_table import catalogue
from op_table.cases import generator
from op_table.derivatives import Plane
from rillet._src.core.table import all_ops

TOLERANCES = {  # relative, absolute
    "float16": (4e-3, 4e-3),
    "bfloat16": (3e-2, 3e-2),
    "float32": (2e-5, 2e-6),
    "complex64": (2e-5, 2e-6),
    "float64": (1e-10, 1e-12),
    "complex128": (1e-10, 1e-12),
}
# These need a variable, a function, a feed or an output stream, and are tested with those.
NOT_IN_TABLES = re.compile(
    r"Const|Placeholder|Var[A-Z]\w*|\w*Variable\w*|\w*Resource\w+|\w*PartitionedCall"
    r"|\w*PyFunc\w*|PrintV2|StringFormat"
)
SELECTIONS = {
    "case": lambda case: not case.error,
    "bad_case": lambda case: case.error,
    "gradient_case": catalogue.has_gradient,
    "sliced_gradient_case": catalogue.has_gradient,  # too slow for more than the quick slice
}


def pytest_generate_tests(metafunc):
    for argument, wanted in SELECTIONS.items():
        if argument in metafunc.fixturenames:
            cases = catalogue.all_cases()
            whole = metafunc.config.getoption("--full") and not argument.startswith("sliced")
            names = cases if whole else sorted(catalogue.quick_slice())
            metafunc.parametrize(argument, [pytest.param(cases[n], id=n) for n in names if wanted(cases[n])])


@pytest.fixture
def symbolic(monkeypatch):
    """Makes the compiler treat extents as symbols from the first call."""
    monkeypatch.setattr("rillet._src.compiler.executable.STATIC_SHAPES", 0)


def tensors(tf, arrays):
    return [tf.constant(array) for array in arrays]


def arrays_of(tf, results):
    return [None if result is None else np.asarray(result.numpy()) for result in tf.nest.flatten(results)]


def forward(tf, case):
    """The case as a function from tensors to a flat list of them."""
    function = case.function if tf is rillet else case.reference or case.function
    return lambda *inputs: [tf.convert_to_tensor(y) for y in tf.nest.flatten(function(tf, *inputs))]


def floating(values):
    return [value for value in values if "float" in value.dtype.name]


def backward(tf, case):
    """From the inputs, then one upstream per floating output, to the gradients of the floating inputs."""

    def gradients(*arguments):
        inputs, upstream = arguments[: len(case.inputs)], arguments[len(case.inputs) :]
        with tf.GradientTape() as tape:
            tape.watch(floating(inputs))
            outputs = floating(forward(tf, case)(*inputs))
        if not outputs:
            return []
        found = tape.gradient(outputs, floating(inputs), output_gradients=list(upstream))
        return [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in found]

    return gradients


def run(tf, function, arrays):
    return arrays_of(tf, function(*tensors(tf, arrays)))


def noise_like(arrays, *key):
    source = generator(*key)
    return [np.asarray(source.standard_normal(array.shape)).astype(array.dtype) for array in arrays]


@functools.cache
def expected_values(real_tf, case):
    return run(real_tf, forward(real_tf, case), case.inputs)


@functools.cache
def expected_gradients(real_tf, case):
    """The arguments for `backward`, and TensorFlow's answer."""
    arguments = [*case.inputs, *noise_like(floating(expected_values(real_tf, case)), case.name)]
    return arguments, run(real_tf, backward(real_tf, case), arguments)


def assert_same(case, results, expected):
    assert [result is None for result in results] == [wanted is None for wanted in expected]
    for position, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        if wanted is None:
            continue
        where = f"result {position}"
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), where
        if wanted.dtype.name in TOLERANCES:
            rtol, atol = TOLERANCES[wanted.dtype.name]
            wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(
                result.astype(wide),
                wanted.astype(wide),
                rtol=rtol if case.rtol is None else case.rtol,
                atol=atol if case.atol is None else case.atol,
                err_msg=where,
            )
        else:
            np.testing.assert_array_equal(result, wanted, err_msg=where)


def known_dimensions(shape):
    return shape


def unknown_dimensions(shape):
    return [None] * len(shape)


def unknown_rank(shape):
    return None


def trace(tf, function, arrays, blur):
    specs = [tf.TensorSpec(blur(tensor.shape), tensor.dtype) for tensor in tensors(tf, arrays)]
    compiled = tf.function(function, autograph=False)
    return compiled.get_concrete_function(*specs)


def check_traced(real_tf, case, build, arrays, expected, blur):
    try:
        concrete = trace(rillet, build(rillet, case), arrays, blur)
        results = run(rillet, concrete, arrays)
    except (ValueError, TypeError, rillet.errors.OpError) as refusal:
        if case.reference:
            raise  # what the reference needs says nothing about the function
        # Some functions need a static shape. That is no fault if they need one in TensorFlow too.
        try:
            run(real_tf, trace(real_tf, build(real_tf, case), arrays, blur), arrays)
        except (ValueError, TypeError, real_tf.errors.OpError):
            return
        raise refusal
    assert_same(case, results, expected)
    present = [wanted for wanted in expected if wanted is not None]
    for output, wanted in zip(concrete.graph.outputs, present, strict=True):
        assert output.shape.is_compatible_with(wanted.shape)


def check_graph_def(real_tf, case, function, arrays, expected):
    if case.reference:
        pytest.skip("TensorFlow cannot run this graph on a CPU")
    graph = trace(rillet, function, arrays, known_dimensions).graph
    v1 = real_tf.compat.v1
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # run it as we wrote it
    values = arrays_of(rillet, [*tensors(rillet, arrays), *graph.captured])
    with real_tf.Graph().as_default(), v1.Session(config=config) as session:
        v1.import_graph_def(v1.GraphDef.FromString(graph.as_graph_def().SerializeToString()), name="")
        feeds = {tensor.name: value for tensor, value in zip(graph.inputs, values, strict=True)}
        results = session.run([tensor.name for tensor in graph.outputs], feeds)
    assert_same(case, [*map(np.asarray, results)], [wanted for wanted in expected if wanted is not None])


def test_eager(real_tf, case):
    assert_same(case, run(rillet, forward(rillet, case), case.inputs), expected_values(real_tf, case))


def test_compiled(real_tf, case):
    compiled = rillet.function(forward(rillet, case))
    assert_same(case, run(rillet, compiled, case.inputs), expected_values(real_tf, case))


@pytest.mark.parametrize("blur", [unknown_dimensions, pytest.param(unknown_rank, marks=pytest.mark.full)])
def test_symbolic(real_tf, case, blur, symbolic):
    check_traced(real_tf, case, forward, case.inputs, expected_values(real_tf, case), blur)


def test_graph_def(real_tf, case):
    check_graph_def(real_tf, case, forward(rillet, case), case.inputs, expected_values(real_tf, case))


def test_gradient_eager(real_tf, gradient_case):
    arguments, expected = expected_gradients(real_tf, gradient_case)
    assert_same(gradient_case, run(rillet, backward(rillet, gradient_case), arguments), expected)


def test_gradient_compiled(real_tf, gradient_case):
    arguments, expected = expected_gradients(real_tf, gradient_case)
    compiled = rillet.function(backward(rillet, gradient_case))
    assert_same(gradient_case, run(rillet, compiled, arguments), expected)


def test_gradient_symbolic(real_tf, gradient_case, symbolic):
    arguments, expected = expected_gradients(real_tf, gradient_case)
    check_traced(real_tf, gradient_case, backward, arguments, expected, unknown_dimensions)


def test_gradient_graph_def(real_tf, gradient_case):
    arguments, expected = expected_gradients(real_tf, gradient_case)
    check_graph_def(real_tf, gradient_case, backward(rillet, gradient_case), arguments, expected)


class SecondOrder:
    """A random projection of a case's gradient, along a random line through its inputs and upstream."""

    STEP = 1e-6

    def __init__(self, case, arguments):
        self.case = case
        arrays = arrays_of(rillet, tensors(rillet, arguments))
        self.point = [a.astype(np.float64) if floating([a]) else a for a in arrays]
        self.direction = noise_like(floating(self.point), case.name, "direction")
        self.weights = noise_like(floating(self.point[: len(case.inputs)]), case.name, "weights")

    def value(self, distance):
        steps = iter(self.direction)
        moved = [a + distance * next(steps) if floating([a]) else a for a in self.point]
        return self._dot(run(rillet, backward(rillet, self.case), moved), self.weights)

    def slope(self, tf):
        arguments = tensors(tf, self.point)
        with tf.GradientTape() as tape:
            tape.watch(floating(arguments))
            gradients = backward(tf, self.case)(*arguments)
        pairs = [(g, tf.constant(w)) for g, w in zip(gradients, self.weights, strict=False) if g is not None]
        if not pairs:
            return 0.0
        targets, weights = map(list, zip(*pairs, strict=True))
        found = tape.gradient(targets, floating(arguments), output_gradients=weights)
        dense = [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in found]
        return self._dot(arrays_of(tf, dense), self.direction)

    @staticmethod
    def _dot(arrays, weights):
        return sum(float(np.sum(a * w)) for a, w in zip(arrays, weights, strict=False) if a is not None)


def test_second_order(real_tf, gradient_case):
    line = SecondOrder(gradient_case, expected_gradients(real_tf, gradient_case)[0])
    if not all(np.isfinite(array).all() for array in floating(line.point)):
        pytest.skip("there are no finite differences at infinity or NaN")
    try:
        run(real_tf, backward(real_tf, gradient_case), line.point)
    except (TypeError, ValueError, real_tf.errors.OpError):
        pytest.skip("TensorFlow does not run this case in float64")
    close = functools.partial(np.isclose, rtol=1e-4, atol=1e-5)
    with np.errstate(all="ignore"):
        slope = line.slope(rillet)
        before, here, after = (line.value(distance) for distance in (-line.STEP, 0.0, line.STEP))
        difference = (after - before) / (2 * line.STEP)
        if close(slope, difference):
            return
        if not close((after - here) / line.STEP, (here - before) / line.STEP, rtol=1e-2):
            pytest.skip("the gradient jumps at these inputs")
        # Where a gradient is stopped or rounded on purpose, only TensorFlow can say what is right.
        assert close(slope, line.slope(real_tf)), f"{slope} by the tape, {difference} by finite differences"


@functools.cache
def plane_of(case):
    return Plane(case, forward(rillet, case))


def test_every_mode_eager(gradient_case):
    plane = plane_of(gradient_case)
    plane.check(plane.derivatives(*plane.origin))


def test_every_mode_compiled(gradient_case):
    plane = plane_of(gradient_case)
    plane.check(rillet.function(plane.derivatives, autograph=False)(*plane.origin))


@pytest.mark.full
def test_every_mode_around_a_call(sliced_gradient_case):
    plane = Plane(
        sliced_gradient_case, rillet.function(forward(rillet, sliced_gradient_case), autograph=False)
    )
    plane.check(plane.derivatives(*plane.origin))


def raised_by(function, *arguments):
    with pytest.raises(Exception) as caught:
        function(*arguments)
    return caught.value


def expected_error(real_tf, case):
    """Our class for the error that TensorFlow raises eagerly."""
    error = raised_by(run, real_tf, forward(real_tf, case), case.inputs)
    is_op_error = isinstance(error, real_tf.errors.OpError)
    return getattr(rillet.errors, type(error).__name__) if is_op_error else type(error)


def check_error(error, classes):
    if not isinstance(error, classes):
        raise AssertionError(f"expected {classes}, got {error!r}") from error
    if isinstance(error, rillet.errors.OpError):
        assert set(re.findall(r"\w+", error.message)) & set(all_ops()), f"no op is named in: {error.message}"


def test_error_eager(real_tf, bad_case):
    error = raised_by(run, rillet, forward(rillet, bad_case), bad_case.inputs)
    check_error(error, expected_error(real_tf, bad_case))


@pytest.mark.parametrize("blur", [known_dimensions, unknown_dimensions])
def test_error_compiled(real_tf, bad_case, blur, symbolic):
    try:
        concrete = trace(rillet, forward(rillet, bad_case), bad_case.inputs, blur)
    except Exception as error:
        check_error(error, (ValueError, TypeError, expected_error(real_tf, bad_case)))
    else:
        error = raised_by(run, rillet, concrete, bad_case.inputs)
        # A check that Python makes eagerly falls to an op when the shapes come late.
        check_error(error, (rillet.errors.InvalidArgumentError, expected_error(real_tf, bad_case)))


@pytest.mark.parametrize("family", catalogue.FAMILIES)
def test_table_loads_with_distinct_names(family):
    names = [case.name for case in catalogue.table(family)]
    assert names
    assert sorted({name for name in names if names.count(name) > 1}) == []


def test_the_quick_slice_touches_every_op():
    cases = catalogue.all_cases()
    touched = set().union(*(catalogue.touched_ops(cases[name]) for name in catalogue.quick_slice()))
    ours = {name for name in all_ops() if not NOT_IN_TABLES.fullmatch(name)}
    assert sorted(ours - touched) == []
