"""Compiled code as a good citizen of its process: forks, signals, threads, memory and exit."""

import sys
import textwrap

import pytest

from rillet._src.compiler.target import current_target

MODEL = """
w = tf.Variable(np.random.default_rng(0).normal(size=(130, 70)).astype("float32"))
body = lambda x: tf.reduce_sum(tf.nn.softmax(tf.tanh(x @ w)), 0)
model = tf.function(body, input_signature=[tf.TensorSpec([None, 130])])

def check(rows):
    x = np.random.default_rng(rows).normal(size=(rows, 130)).astype("float32")
    y = np.exp(np.tanh(x.astype("float64") @ w.numpy()))
    np.testing.assert_allclose(model(x), (y / y.sum(1, keepdims=True)).sum(0), rtol=1e-4)

def megabytes():
    import gc, mmap
    gc.collect()
    with open("/proc/self/statm") as status:
        return int(status.read().split()[1]) * mmap.PAGESIZE / 2**20
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or forks")


@pytest.fixture
def run(run_python):
    return lambda script, **environment: run_python(MODEL + textwrap.dedent(script), **environment)


def test_an_addition_is_silent_and_imports_nothing_heavy(run_python):
    script = """
        import sys
        assert float(tf.constant(1.0) + 2) == 3
        print(*{"llvmlite", "google.protobuf", "ml_dtypes"} & sys.modules.keys())
    """
    assert run_python(script) == ""


@pytest.mark.parametrize("threads", [1, 5])
def test_thread_counts(run, threads):
    script = f"""
        tf.config.threading.set_intra_op_parallelism_threads({threads})
        for rows in 1000, 3, 4, 1, 701:
            check(rows)
        print(max(kernel.threads for kernel in tf.explain(model, tf.ones([1000, 130])).kernels))
    """
    assert run(script) == str(threads)


@pytest.mark.parametrize("target", ["avx2", "sse4"])
def test_lower_targets(run, target):
    if not current_target().has("avx2"):
        pytest.skip("needs a processor with AVX2")
    script = """
        from rillet._src.compiler.target import current_target
        for rows in 1000, 3, 4, 1, 701:
            check(rows)
        print(current_target().vector_bytes)
    """
    assert run(script, RILLET_TARGET=target) == {"avx2": "32", "sse4": "16"}[target]


def test_sixteen_threads_make_the_first_calls(run):
    script = """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        gate = threading.Barrier(16)

        def work(number):
            gate.wait()
            for rows in 500, *range(number + 1, 600, 37):
                check(rows)
            return 1

        with ThreadPoolExecutor(16) as pool:
            print(sum(pool.map(work, range(16))))
    """
    assert run(script) == "16"


def test_threads_that_start_the_driver_together_share_one(run):
    script = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        from rillet._src.compiler import driver
        made, Driver = [], driver.Driver
        driver.Driver = lambda: made.append(1) or threading.Event().wait(0.3) or Driver()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(check, [500] * 4))
        print(len(made))
    """
    assert run(script) == "1"


@pytest.mark.parametrize("ending", ["", "raise SystemExit"])
def test_exit_while_other_threads_compute(run, ending):
    script = f"""
        import threading
        check(900)
        running = threading.Semaphore(0)

        def work():
            x = tf.ones([900, 130])
            while True:
                model(x)
                running.release()

        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        for _ in range(50):
            running.acquire()
        {ending}
    """
    assert run(script) == ""


@linux_only
@pytest.mark.parametrize("busy", ["None", "model(x)", "train(x)"])
def test_fork_after_use(run, busy):
    script = f"""
        import os, signal, threading
        x, stop = tf.ones([20_000, 130]), threading.Event()
        train = tf.function(lambda x: w.assign_add(0 * body(x) * w))
        check(2000), train(x)

        def work():
            while not stop.is_set():
                {busy}

        (thread := threading.Thread(target=work)).start()
        codes = set()
        for _ in range(4):
            stop.wait(0.005)
            if not (child := os.fork()):
                signal.alarm(1)
                check(2000), train(x), check(333)
                os._exit(0)
            codes.add(os.waitpid(child, 0)[1])
        stop.set(), thread.join(), check(2000)
        print(codes)
    """
    assert run(script, PYTHONWARNINGS="ignore::DeprecationWarning") == "{0}"


LONG_CALLS = {
    "many_kernels": "for _ in range(40): x = tf.tanh(tf.transpose(x) @ x)",
    "one_kernel": "x = tf.reduce_sum(tf.sin(tf.reshape(x, [-1, 1]) * tf.reshape(x, [-1])), 1)",
}


@linux_only
@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_stops_a_long_call(run, name):
    """Either call would outlast the test's time limit."""
    script = f"""
        import signal
        count = tf.Variable(0.0)

        @tf.function(input_signature=[tf.TensorSpec([None, None])])
        def slow(x):
            {LONG_CALLS[name]}
            count.assign_add(1 + 0 * tf.reduce_max(x))

        x = tf.ones([5000, 5000] if {name == "many_kernels"} else [2500, 2500])
        tf.explain(slow, x)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            slow(x)
        except KeyboardInterrupt:
            slow(tf.ones([2, 2])), check(900)
            print(float(count))
    """
    assert run(script) == "1.0"


@linux_only
def test_ctrl_c_in_a_training_loop_leaves_no_variable_locked(run):
    script = """
        import signal, threading
        variables = [tf.Variable(0.0) for _ in range(8)]
        step = tf.function(lambda: [v.assign_add(1.0) for v in variables] and None)
        step()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 2e-4)
                while True:
                    step()
            except KeyboardInterrupt:
                pass
        (other := threading.Thread(target=step, daemon=True)).start()
        other.join(2)
        print(other.is_alive())
    """
    assert run(script) == "False"


ROUNDS = {
    "calls": (20_000, "model(x)"),
    "updates": (5000, "w.assign(w + 0), model(x)"),
    "shapes": (3000, "model(tf.ones([n % 1500 + 1, 130]))"),
    "traces": (70, "tf.function(lambda x, v=tf.Variable(tf.ones([130, 2000 + n])): x @ v + float(n))(x)"),
    "variable_arguments": (200, "product(x, tf.Variable(tf.ones([130, 2000])))"),
}


@linux_only
@pytest.mark.full
@pytest.mark.parametrize("name", ROUNDS)
def test_memory_stays_flat(run, name):
    rounds, statement = ROUNDS[name]
    script = f"""
        x, product, used = tf.ones([40, 130]), tf.function(lambda x, v: x @ v), []
        for start in 0, {rounds}:
            for n in range(start, start + {rounds}):
                {statement}
            used.append(megabytes())
        print(used[1] - used[0])
    """
    assert float(run(script)) < 20


@linux_only
def test_memory_of_one_large_call_is_given_back(run):
    script = """
        def spread(x):
            y = tf.exp(x[:, None] * x)
            return tf.reduce_sum(y / tf.reduce_sum(y) + tf.transpose(y) @ y[:, :1])

        function = tf.function(spread)
        function(tf.zeros(10)), check(900)
        before = megabytes()
        function(tf.zeros(12_000))
        del function
        for _ in range(200):
            check(900)
        print(megabytes() - before)
    """
    assert float(run(script)) < 300


ABSURD = [
    "tf.zeros([n, n])",
    "tf.fill([n, n], 1.0)",
    "tf.ones([n, 1]) * tf.ones([n])",
    "tf.matmul(tf.ones([n, 1]), tf.ones([1, n]))",
    "tf.tile([[1.0]], [n, n])",
    "tf.pad([[1.0]], [[n, n], [n, n]])",
    "tf.one_hot(tf.range(n), n)",
    "tf.range(tf.cast(n, tf.int64) ** 2)",
    "tf.broadcast_to(1.0, [n, n])",
]


def test_absurd_sizes_are_refused_and_the_process_carries_on(run):
    script = f"""
        for source in {ABSURD}:
            make = eval("lambda n: " + source)
            for mode, function in [("eager", make), ("compiled", tf.function(make))]:
                try:
                    function(tf.constant(1 << 20))
                    print(mode, source, "ran")
                except tf.errors.ResourceExhaustedError:
                    pass
                except Exception as error:
                    print(mode, source, repr(error))
        check(900)
    """
    assert run(script) == ""
