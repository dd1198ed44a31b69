"""Seeded graphs of elementwise operators, in which comparisons and choices feed each other."""

import numpy as np

from qlstm.model import OPERATORS, Graph

TESTS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "Not", "And", "Or", "Xor")
# These round nothing on small multiples of a quarter, so a comparison of their results is the same on every device.
EXACT = ("Add", "Sub", "Max", "Min", "Clip", "Neg", "Abs", "Sign", "Relu", "ThresholdedRelu", "Floor", "Round")
CURVES = ("Mul", "PRelu", "LeakyRelu", "Elu", "Selu", "HardSigmoid", "HardSwish", "Sigmoid", "Tanh", "Softplus")


def quarters(rng, *shape):
    return rng.integers(-8, 9, shape).astype(np.float32) / 4


def random_elementwise(seed, rounds=6):
    rng, graph = np.random.default_rng(seed), Graph()
    size = (64, 257, 16, 100, 7, 32)[seed % 6]
    x = graph.input("x", 2, size)
    values, results = [x[0] + 1, x[1] * 0.5], []

    def pick(options):
        return options[rng.integers(len(options))]

    def operand():
        return pick([pick(values), pick(values), values[-1], pick(values)[::-1], quarters(rng, size), quarters(rng)])

    def apply(name):
        return graph.map(name, pick(values), *(operand() for _ in list(OPERATORS[name].operands)[1:]))

    for _ in range(rounds):
        values.append(apply(pick(EXACT)))
        test = apply(pick(TESTS))
        values += [test, graph.map("Where", test, pick(values), operand())]
        results.append(graph.map("Where", test, apply(pick(CURVES)), values[-1]) + 1)
    graph.output("y", graph.concatenate(results))
    return graph.model()
