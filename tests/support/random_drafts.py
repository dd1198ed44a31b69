"""Seeded models in the primitives that the importer records, for the passes that rewrite them."""

from functools import reduce

import numpy as np

from qlstm.model import Conv2d, FloatDense, Graph, Signal, Tensor

GATE_SPELLINGS = ("sigmoid", "hard", "clip", "relu6")


class Speller:
    """Writes arithmetic on a `Graph`, each time in a random one of its spellings."""

    def __init__(self, seed, dtype="float32"):
        self.rng, self.graph, self.dtype = np.random.default_rng(seed), Graph(), dtype
        self.gate_spelling = self.choose(*GATE_SPELLINGS)

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def normal(self, *shape):
        return self.rng.normal(0, 0.5, shape).astype(np.float32)

    def weights(self, *shape):
        if self.dtype == "int8":
            return Tensor(self.rng.integers(-127, 128, shape, np.int8), 0.005)
        return Tensor(self.normal(*shape).astype(self.dtype))

    def dense(self, x, outputs, bias=True):
        """On each row of `x`, with its bias inside, after it, or left out."""
        place = self.choose("inside", "after", "none") if bias else "none"
        tensors = {"weights": self.weights(outputs, x.shape[-1])}
        tensors |= {"bias": Tensor(self.normal(outputs))} if place == "inside" else {}
        layer = FloatDense(input=Signal(x.shape[-1]), output=Signal(outputs), tensors=tensors)
        y = self.graph.apply(layer.for_rows(x.labels.size // x.shape[-1]), x).reshape(*x.shape[:-1], outputs)
        return self.either("Add", y, self.normal(outputs)) if place == "after" else y

    def convolution(self, x, outputs, kernel, groups=1, stride=(1, 1), dilation=(1, 1)):
        """On [height, width, channels]."""
        axes = zip(x.shape[:2], kernel, stride, dilation, strict=True)
        shape = [(size - gap * (taps - 1) - 1) // step + 1 for size, taps, step, gap in axes] + [outputs]
        tensors = {
            "weights": self.weights(outputs, *kernel, x.shape[2] // groups),
            "bias": Tensor(self.normal(outputs)),
        }
        signals = {"input": Signal(x.labels.size), "output": Signal(int(np.prod(shape)))}
        layer = Conv2d(**signals, size=x.shape[:2], stride=stride, dilation=dilation, groups=groups, tensors=tensors)
        return self.graph.apply(layer, x).reshape(*shape)

    def either(self, function, *values):
        values = [values[index] for index in self.rng.permutation(len(values))]
        return reduce(lambda one, other: self.graph.map(function, one, other), values)

    def gate(self, x):
        if self.gate_spelling == "clip":
            return self.graph.map("Clip", x * 0.2 + 0.5, 0, 1)
        if self.gate_spelling == "relu6":
            return self.graph.map("Clip", x + 3, 0, 6) / 6
        return self.graph.map("Sigmoid" if self.gate_spelling == "sigmoid" else "HardSigmoid", x)

    def sums(self, x, h, cells, count):
        """`count` sums of `x` and `h`, from one product, two, or two for each."""
        way = self.choose("one", "two", "each")
        if way == "each":
            return [self.either("Add", self.dense(x, cells), self.dense(h, cells)) for _ in range(count)]
        if way == "one":
            whole = self.dense(self.graph.concatenate(self.choose([x, h], [h, x])), count * cells)
        else:
            whole = self.either("Add", self.dense(x, count * cells), self.dense(h, count * cells))
        return [whole[..., index * cells : (index + 1) * cells] for index in self.rng.permutation(count)]

    def lstm(self, x, h, c, peepholes=False, cifg=False):
        cells = c.shape[-1]
        i, f, g, o = self.sums(x, h, cells, 4)

        def peeping(total, at):
            return self.gate(total + at * self.normal(cells) if peepholes else total)

        forget = peeping(f, c)
        new = self.either("Mul", 1 - forget if cifg else peeping(i, c), self.graph.map("Tanh", g))
        c = self.either("Add", self.either("Mul", forget, c), new)
        return self.either("Mul", peeping(o, c), self.graph.map("Tanh", c)), c

    def gru(self, x, h, reset_before):
        cells = h.shape[-1]
        z, r = (self.gate(each) for each in self.sums(x, h, cells, 2))
        if reset_before:
            inner = self.dense(self.either("Mul", r, h), cells)
        else:
            inner = self.either("Mul", r, self.dense(h, cells))
        n = self.graph.map("Tanh", self.either("Add", self.dense(x, cells), inner))
        return self.choose(lambda: z * h + (1 - z) * n, lambda: (h - n) * z + n, lambda: h + z * (n - h))()

    def any_layer(self, x, earlier):
        """One random operation on [height, width, channels]."""
        graph, (height, width, channels) = self.graph, x.shape
        alike = [each for each in earlier if each.shape == x.shape]
        constant = self.normal(*self.choose((), (channels,), (channels,), x.shape)) + 2
        pad = np.zeros((height, self.choose(1, 2), channels)) + self.choose(0, 0, 1)
        kernel = self.choose(1, height), min(self.choose(1, 2, 3), width)
        gap = 2 if 2 * kernel[1] <= width and self.choose(0, 1) else 1
        groups = self.choose(1, 1, channels)
        return self.choose(
            lambda: self.dense(x, self.choose(1, 3, 4)),
            lambda: self.dense(x.reshape(1, 1, -1), 6).reshape(1, 3, 2),
            lambda: self.convolution(x, 2 * groups, kernel, groups, (1, self.choose(1, 2)), (1, gap)),
            lambda: self.convolution(x, 3, (min(2, height), width)),
            lambda: graph.map(self.choose("Add", "Sub", "Mul", "Div"), x, constant),
            lambda: graph.map(self.choose("Add", "Sub", "Mul"), constant, x),
            lambda: graph.map(self.choose("Relu", "Tanh", "Sigmoid", "Neg", "Elu"), x),
            lambda: graph.map("Clip", x, 0, self.choose(6, 1)),
            lambda: self.either(self.choose("Add", "Mul"), x, self.choose(*alike)),
            lambda: graph.concatenate(self.choose([pad, x], [x, pad], [pad, x, pad]), axis=1),
            lambda: x.transpose(*self.rng.permutation(3)),
            lambda: self.choose(x[:, width // 2 :], x[:, :, : (channels + 1) // 2], x[:, ::-1]),
            lambda: x - graph.reduce("Max", x, self.choose(0, 1, 2)) * 0.5,
            lambda: graph.window(x, 2 * x.labels.size).reshape(2 * height, width, channels) if height < 4 else x,
        )()


def random_model(seed):
    speller = Speller(seed, ("float32", "float32", "float16", "int8")[seed % 4])
    values = [speller.graph.input("x", speller.choose(1, 2), 6, 2)]
    for _ in range(12):
        values.append(speller.any_layer(values[-1], values))
    speller.graph.output("y", values[-1])
    if speller.choose(0, 0, 1):
        speller.graph.output("other", speller.choose(*values))
    return speller.graph.model()
