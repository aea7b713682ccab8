"""What fuses, by counting kernels."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import rillet as tf


def layer_norm(x):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-5)


ONE_KERNEL = {
    "pointwise": lambda x: tf.tanh(x * x + 1) - tf.exp(x) * x,
    "two_outputs": lambda x: (y := tf.exp(x), y + tf.sin(y)),
    "views": lambda x: tf.reshape(tf.transpose(x)[::2], [-1])[5:] + 1,
    "softmax": tf.nn.softmax,
    "layer_norm": layer_norm,
    "dense_layer": lambda x: tf.nn.relu(x @ tf.fill([300, 500], 0.5) + tf.range(500.0)),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_it_is_one_kernel(name):
    plan = tf.explain(tf.function(ONE_KERNEL[name]), tf.ones([512, 300]))
    assert (len(plan.kernels), plan.host_steps) == (1, []), plan


def test_an_update_is_part_of_the_product_that_gives_its_gradient():
    w, velocity = tf.Variable(tf.ones([300, 512])), tf.Variable(tf.ones([300, 512]))

    @tf.function
    def update(x, upstream):
        velocity.assign(0.9 * velocity + tf.matmul(x, upstream, transpose_a=True))
        w.assign_sub(0.1 * velocity)

    plan = tf.explain(update, tf.ones([8, 300]), tf.ones([8, 512]))
    assert len(plan.kernels) == 1, plan
    assert plan.arena_bytes < 4096  # the gradient is never stored


def test_work_on_unchanged_variables_is_done_once():
    variance = tf.Variable(tf.ones([300]))
    plan = tf.explain(tf.function(lambda x: x * tf.math.rsqrt(variance + 1e-3)), tf.ones([512, 300]))
    assert [kernel.ops for kernel in plan.kernels] == [("Mul",)]
    assert [kernel.ops for kernel in plan.prepared] == [("AddV2", "Rsqrt")]


def test_temporaries_share_the_arena():
    def chain(x):
        for _ in range(20):
            x = tf.matmul(x, x)
        return x

    assert tf.explain(tf.function(chain), tf.ones([256, 256])).arena_bytes < 5 * 256 * 256 * 4


@pytest.fixture
def race(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setenv("RUNTIME", "rillet")
    return importlib.import_module("workloads"), importlib.import_module("on_tf")


@pytest.mark.parametrize("name", ["call", "mlp", "cnn", "pricing", "lstm", "transformer", "pinn", "ode"])
def test_the_race_runs_with_no_host_step_and_agrees_with_eager(race, monkeypatch, name):
    workloads, on_tf = race
    work = workloads.WORKLOADS[name]
    parameters, inputs = workloads.DATA[work.model](**work.size)
    functions, function = [], tf.function
    monkeypatch.setattr(tf, "function", lambda step: functions.append(function(step)) or functions[-1])
    compiled, eager = (on_tf.build(mode, work.model, parameters, [inputs]) for mode in ("graph", "eager"))
    assert not tf.explain(functions[0], *map(tf.constant, inputs)).host_steps
    for got, wanted in zip(*([entry.step(0), *entry.momentum()] for entry in (compiled, eager)), strict=True):
        assert np.linalg.norm(got - wanted) <= 2e-4 * np.linalg.norm(wanted)
