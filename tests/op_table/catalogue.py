"""Finds the tables, the ops that each case touches, and the slice that the default run covers."""

import contextlib
import functools
import importlib
from pathlib import Path

import numpy as np

import rillet
from op_table.cases import generator
from rillet._src.core.scope import tracing
from rillet._src.core.spec import Spec
from rillet._src.graph.graph import Graph

FAMILIES = sorted(path.stem.removeprefix("table_") for path in Path(__file__).parent.glob("table_*.py"))
EXTRA_PER_FAMILY = 12
"""How many cases the slice takes from each table beyond those that it needs to touch every op."""


def table(family):
    return importlib.import_module(f"op_table.table_{family}").CASES


@functools.cache
def all_cases():
    """Every case by its id. A table that fails to import has a test of its own to say so."""
    cases = {}
    for family in FAMILIES:
        with contextlib.suppress(Exception):
            cases |= {f"{family}-{case.name}": case for case in table(family)}
    return cases


def has_gradient(case):
    kinds = [np.asarray(value).dtype.name for value in case.inputs]
    return case.differentiable and not case.error and any("float" in kind for kind in kinds)


@functools.cache
def touched_ops(case):
    """The names of the ops in a trace of the case and of its gradient."""
    graph = Graph("survey")
    # The generic tests report a case that fails. Here it only touches fewer ops.
    with contextlib.suppress(Exception):
        values = [rillet.constant(value) for value in case.inputs]
        with tracing(graph):
            inputs = [graph.add_argument(Spec.of(value.dtype, value.shape)) for value in values]
            case.function(rillet, *inputs)
            if has_gradient(case):
                sources = [x for x in inputs if x.dtype.is_floating]
                with rillet.GradientTape() as tape:
                    tape.watch(sources)
                    outputs = rillet.nest.flatten(case.function(rillet, *inputs))
                tape.gradient([y for y in outputs if y.dtype.is_floating], sources)
    return {node.op.name for node in graph.nodes}


@functools.cache
def quick_slice():
    """The ids of a seeded choice of cases that touches every op."""
    cases = all_cases()
    chosen, covered = set(), set()
    extras = dict.fromkeys(FAMILIES, EXTRA_PER_FAMILY)
    for name in sorted(cases, key=lambda name: generator(name).random()):
        family = name.partition("-")[0]
        ops = set() if cases[name].error else touched_ops(cases[name])
        if ops - covered:
            covered |= ops
            chosen.add(name)
        elif extras[family]:
            extras[family] -= 1
            chosen.add(name)
    return chosen
