"""Seeded random functions full of jumps give the same results converted as in plain Python."""

import random
import runpy

import pytest

import rillet as tf

NAMES = "a", "b", "c", "box[0]"


class Writer:
    def __init__(self, seed):
        self.random, self.loops = random.Random(seed), 0

    def value(self):
        pick = self.random.choice
        return f"({pick(NAMES)} {pick('+-*')} {pick([*NAMES, '1', '2', '3'])}) % 11"

    def condition(self):
        pick = self.random.choice
        simple = f"{pick(NAMES)} {pick(['<', '>', '==', '!='])} {self.random.randrange(8)}"
        if self.random.random() < 0.7:
            return simple
        return pick([f"not {simple}", f"{simple} {pick(['and', 'or'])} {self.condition()}", "flag"])

    def block(self, depth, in_loop):
        lines = []
        for _ in range(self.random.randint(1, 3)):
            lines += self.statement(depth, in_loop)
        if depth > 1 and self.random.random() < 0.4:
            lines.append(
                self.random.choice([f"return {self.value()}, box[0]", *["break", "continue"] * in_loop])
            )
        return ["    " + line for line in lines]

    def statement(self, depth, in_loop):
        kind, name = self.random.random() if depth < 4 else 1, self.random.choice(NAMES)
        otherwise = (
            ["else:", *self.block(depth + 1, in_loop)] if kind < 0.5 and self.random.random() < 0.4 else []
        )
        if kind < 0.3:
            return [f"if {self.condition()}:", *self.block(depth + 1, in_loop), *otherwise]
        if kind < 0.42:
            header = (
                f"for {self.random.choice('abi')} in {self.random.choice([f'range({name} % 4)', '(1, 5)'])}:"
            )
            return [header, *self.block(depth + 1, True), *otherwise]
        if kind < 0.5:
            self.loops += 1
            fuel = f"fuel{self.loops}"
            header = [f"{fuel} = 3", f"while {fuel} > 0 and ({self.condition()}):", f"    {fuel} -= 1"]
            return [*header, *self.block(depth + 1, True), *otherwise]
        if kind < 0.56:
            return ["try:", *self.block(depth + 1, in_loop), "finally:", f"    {name} = {self.value()}"]
        if kind < 0.66:
            return [f"t = {self.value()}", *self.statement(depth, in_loop), f"{name} = t + 1"]
        return [f"{name} = {self.value()}"]

    def source(self):
        body = [*self.block(1, False), *self.block(1, False)]
        return "\n".join(
            ["def f(a, b, flag):", "    c, box = 1, [2]", *body, "    return a + b + c, box[0]\n"]
        )


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 8)) for seed in range(200)]
)
def test_agrees_with_python(seed, tmp_path):
    (tmp_path / "program.py").write_text(source := Writer(seed).source())
    f = runpy.run_path(str(tmp_path / "program.py"))["f"]
    traced, flag = tf.function(f), seed % 2 == 0
    for a, b in (0, 3), (5, 1), (2, 7), (7, 6):
        assert tuple(map(int, traced(tf.constant(a), tf.constant(b), flag))) == f(a, b, flag), source
    assert tuple(map(int, traced(4, 2, flag))) == f(4, 2, flag), source
