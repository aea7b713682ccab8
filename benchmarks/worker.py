"""One contender on one workload. Reports its start, then obeys "time" and "check" lines."""

import importlib
import json
import os
import resource
import statistics
import sys
import time
from pathlib import Path

started = time.perf_counter()

import numpy as np  # noqa: E402  (counted in the start-up time)

import workloads  # noqa: E402

TIMED_SETS = workloads.INPUT_SETS - 1
ROUND_SECONDS = 0.25


def report(**fields):
    print("RESULT", json.dumps(fields), flush=True)


def seconds_per_call(entry):
    entry.reset()
    step, times, calls, end = entry.step, [], TIMED_SETS, time.perf_counter() + ROUND_SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        order = list(range(TIMED_SETS)) * (calls // TIMED_SETS)
        begin = time.perf_counter()
        for i in order:
            step(i)
        elapsed = time.perf_counter() - begin
        times.append(elapsed / calls)
        calls *= 2 if elapsed < 1e-3 else 1
    return statistics.median(times)


def samples(entry):
    """Results and every parameter's gradient over a few steps, one of them on unseen input."""
    entry.reset()
    results = [np.array(entry.step(i)) for i in (0, TIMED_SETS, 0, 1)]
    thin = [np.ravel(a)[:: (a.size // 500) | 1].tolist() for a in (np.stack(results), *entry.momentum())]
    return dict(results=thin[0], gradients=thin[1:])


def build(engine, mode, model, size, folder):
    if engine == "tf" and os.environ["RUNTIME"] == "tensorflow":
        sys.modules.update(jax=None, scipy=None, tf_keras=None)  # optional imports that would slow its start
    if folder:
        return importlib.import_module("serve").build(engine, mode, Path(folder))
    draws = [workloads.DATA[model](**size) for _ in range(workloads.INPUT_SETS)]
    return importlib.import_module(f"on_{engine}").build(mode, model, draws[0][0], [d[1] for d in draws])


def main(job):
    try:
        entry = build(**job)
    except NotImplementedError as reason:
        if job["engine"] == "tf":
            raise
        return report(excused=str(reason))
    entry.reset()
    entry.step(0)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    report(first=time.perf_counter() - started, megabytes=megabytes)
    for line in sys.stdin:
        report(**samples(entry) if line.strip() == "check" else dict(seconds=seconds_per_call(entry)))


main(json.loads(sys.argv[1]))
