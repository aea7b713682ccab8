"""The code for other processors. Those that this one can stand in for are run too."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rillet._src.compiler.target import current_target

COMPILE_FOR_ARM = """
import rillet as tf
from compiler.random_programs import input_dims, program
from rillet._src.compiler import driver, jit, target

arm = target.Target("aarch64-unknown-linux-gnu", "generic", "+neon")
driver.driver()
for module in "contraction", "driver", "schedule":
    __import__(f"rillet._src.compiler.{module}", fromlist=["_"]).current_target = lambda: arm


class Assembled:
    def __init__(self, module):
        assert jit.machine_code(module.text(), arm)[18] == 183  # ELF's number for AArch64
        self.addresses = dict.fromkeys(module.names.values(), 0)


Assembled(driver.module())
jit.load = Assembled
for seed in range(6):
    assert tf.explain(tf.function(program(tf, seed)[0]), tf.ones([9, *input_dims(seed)[1:]])).kernels
"""
TESTS = Path(__file__).parents[1]


def run(*arguments, **environment):
    environment = {**os.environ, "PYTHONPATH": str(TESTS), **environment}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def test_it_compiles_for_aarch64():
    run("-c", COMPILE_FOR_ARM)


@pytest.mark.full
@pytest.mark.skipif(not current_target().has("avx2"), reason="needs an x86 processor with AVX2")
@pytest.mark.parametrize("target", ["avx2", "sse4"])
def test_random_programs_on_a_lower_target(target):
    run("-m", "pytest", "-q", TESTS / "compiler" / "test_random_programs.py", RILLET_TARGET=target)
