"""Seeded random graphs. Each holds every kind of layer in a random order, so that few kernels cover many cases."""

import numpy as np

from qlstm import model as m
from qlstm.model import Graph, Signal
from qlstm.model.rnn import CELL_GATES, RNN_ACTIVATIONS
from random_models import random_matrix, random_vector


def random_rnn(rng, cell, inputs, cells, rows=1, length=1, precision="fp32", **options):
    gates, state = len(CELL_GATES[cell]) * cells, cells * (2 if cell == "lstm" else 1)
    carried = options.get("carried", True)
    tensors = {
        "input_weights": random_matrix(rng, (gates, inputs), precision),
        "recurrent_weights": random_matrix(rng, (gates, cells), precision),
        "bias": random_vector(rng, gates),
    }
    tensors |= {"recurrent_bias": random_vector(rng, cells)} if cell == "gru" else {}
    tensors |= {"peepholes": random_vector(rng, 3 * cells)} if cell == "lstm" else {}
    tensors |= {"fresh": random_vector(rng, rows * state)} if carried else {}
    reads = rows * (length * (inputs + options.get("masked", False)) + (0 if carried else state))
    gives = rows * ((length - 1) * cells + state)
    return m.Rnn(input=Signal(reads), output=Signal(gives), tensors=tensors, cell=cell, length=length, **options)


def random_conv2d(rng, size, shape, groups=1, rows=1, precision="fp32", stride=(1, 1), dilation=(1, 1), **options):
    axes = zip(size, shape[1:3], stride, dilation, strict=True)
    height, width = ((length - gap * (taps - 1) - 1) // step + 1 for length, taps, step, gap in axes)
    return m.Conv2d(
        input=Signal(rows * size[0] * size[1] * groups * shape[3]),
        output=Signal(rows * height * width * shape[0]),
        tensors={"weights": random_matrix(rng, shape, precision), "bias": random_vector(rng, shape[0])},
        **{"size": size, "stride": stride, "dilation": dilation, "groups": groups, **options},
    )


class _Grower:
    def __init__(self, rng):
        self.rng, self.graph = rng, Graph()
        self.values = [self.graph.input("a", 23), self.graph.input("b", 4, 5).reshape(-1)]

    def number(self, low, high):
        return int(self.rng.integers(low, high, endpoint=True))

    def choice(self, *options):
        return options[self.number(0, len(options) - 1)]

    def precision(self):
        return self.choice("fp32", "fp16", "int8-weights")

    def wire(self, size):
        """`size` of the values so far: a slice, a transposition, a shuffle, or a join with constants."""
        value = self.choice(self.values[-1], self.choice(*self.values))
        places = np.arange(size) % value.shape[0]
        match self.number(0, 4):
            case 0 if size > 2:
                first = self.number(1, size - 2)
                parts = [self.wire(first), self.rng.normal(size=1), self.wire(size - first - 1)]
                return self.graph.concatenate(parts)
            case 1:
                places = self.rng.permutation(places)
            case 2:
                places = places.reshape(next((n for n in (4, 3, 2) if size % n == 0), 1), -1).T.ravel()[::-1]
        return value[places]

    def apply(self, layer):
        return self.graph.apply(layer, self.wire(layer.input.size))

    def operator(self):
        rows, size = self.number(1, 4), self.number(1, 40)
        x, y = self.wire(rows * size).reshape(rows, size), self.wire(rows).reshape(rows, 1)
        joined = self.graph.map(
            self.choice("Add", "Mul", "Max", "PRelu"), x, self.choice(y, self.rng.normal(size=size))
        )
        return self.graph.map(self.choice("Tanh", "Elu", "Sin", "Softsign"), joined)

    def reduction(self):
        rows, size = self.number(1, 3), self.choice(1, 7, 33, 150)
        total = self.graph.reduce(self.choice("Add", "Max", "Min"), self.wire(rows * size).reshape(rows, size))
        return total * size**-0.5

    def convolution(self):
        groups, channels, outputs = self.choice((1, 3, 19), (2, 3, 5), (18, 1, 1), (3, 1, 2))
        shape = (groups * outputs, self.number(1, 2), self.number(1, 3), channels)
        steps = {name: (self.number(1, 2), self.number(1, 2)) for name in ("stride", "dilation")}
        rows, activation = self.number(1, 2), self.choice("none", "relu", "tanh")
        return self.apply(
            random_conv2d(self.rng, (3, 6), shape, groups, rows, self.precision(), activation=activation, **steps)
        )

    def recurrence(self, cell):
        rows, length, inputs, cells = self.number(1, 3), self.number(1, 4), self.number(1, 6), self.choice(3, 16, 21)
        options = {name: self.choice(False, True) for name in ("carried", "reverse", "masked")}
        options |= {"activation": self.choice(*RNN_ACTIVATIONS), "gate_slope": self.choice(0.0, 0.2)}
        layer = random_rnn(self.rng, cell, inputs, cells, rows, length, self.precision(), **options)
        parts = [self.wire(rows * length * inputs).reshape(rows, length, inputs)]
        if layer.masked:
            parts.append(self.graph.map("Greater", self.values[0][: rows * length], 0).reshape(rows, length, 1))
        parts = [self.graph.concatenate(parts).reshape(rows, -1)]
        if not layer.carried:
            parts.append(self.wire(rows * layer.state_size).reshape(rows, -1))
        return self.graph.map("Softsign", self.graph.apply(layer, self.graph.concatenate(parts)))

    def context(self):
        size, kept = self.number(1, 9), self.number(1, 30)
        fresh = {"fresh": random_vector(self.rng, kept)}
        return self.apply(m.Context(input=Signal(size), output=Signal(size + kept), tensors=fresh))

    def delay(self):
        state = self.graph.state(self.rng.normal(size=self.number(1, 20)))
        self.graph.keep(state, self.wire(state.shape[0]))
        return state

    def spectrum(self):
        points = self.choice(9, 16)
        spectrum = self.graph.rfft(self.wire(2 * points).reshape(2, points)) * self.rng.normal(
            size=(points // 2 + 1, 2)
        )
        return self.graph.overlap_add(self.graph.irfft(spectrum, points), self.number(2, 12))


def random_graph(seed, feeds_back):
    """Every value is an output, so that no mistake is hidden by a later layer."""
    grower = _Grower(np.random.default_rng(seed))
    graph, values = grower.graph, grower.values
    if feeds_back:
        values.append(loop := graph.state(grower.rng.normal(size=11)))
    makers = [grower.operator, grower.reduction, grower.convolution] * 2
    makers += [grower.context, grower.delay, grower.spectrum]
    makers += [lambda cell=cell: grower.recurrence(cell) for cell in CELL_GATES]
    for index in grower.rng.permutation(len(makers)):
        values.append(makers[index]().reshape(-1))
    if feeds_back:
        graph.keep(loop, graph.map("Tanh", grower.wire(11) + loop[::-1]))
    for index, value in enumerate(values[1:]):
        graph.output(f"value {index}", value)
    return graph.model()


def random_loops(seed):
    """States that pack delay lines, states of states and true loops in a random order. Every state is an output."""
    grower = _Grower(rng := np.random.default_rng(seed))
    graph, values, number = grower.graph, grower.values, grower.number
    states = [graph.state(rng.normal(size=size)) for size in (40, 17)]
    packed, free, feeds = graph.concatenate(states), list(rng.permutation(57)), {}

    def take(count):
        return np.array([free.pop() for _ in range(count)])

    def feed(places, value):
        feeds.update({place: value[index : index + 1] for index, place in enumerate(places)})

    def line(places, value):
        feed(places, graph.concatenate([packed[places[value.shape[0] :]], value]))

    def delays():
        width, depth = number(1, 3), number(2, 5)
        line(places := take(width * depth), graph.map("Tanh", grower.wire(width)))
        feed(branch := take(2), packed[rng.choice(places, 2)])  # These have fresh values of their own.
        return packed[np.append(places, branch)]

    def circle():
        places = take(4)
        feed(places, packed[places[[1, 2, 0, 0]]])
        return packed[places]

    def loop():
        width, depth = number(1, 3), number(1, 3)
        places = take(width * depth)
        mixed = graph.window(graph.map("Sin", packed[places] + grower.wire(width * depth)), width * depth + 4)
        mixed = graph.overlap_add(mixed, 3)
        mixed = graph.apply(random_rnn(rng, grower.choice(*CELL_GATES), 3, 5), mixed)
        line(places, mixed[:width])
        return mixed

    def recurrence():
        return graph.apply(random_rnn(rng, grower.choice(*CELL_GATES), 2, 3, rows=2, length=2), grower.wire(8))

    makers = [delays, circle, loop, recurrence]
    for index in rng.permutation(len(makers)):
        values.append(makers[index]().reshape(-1))
    feed(take(3), graph.concatenate([values[0][:2], [0.5]]))
    feed(rest := take(len(free)), values[-1][np.arange(len(rest)) % values[-1].shape[0]])
    following = graph.concatenate([feeds[place] for place in range(57)])
    graph.keep(states[0], following[:40])
    graph.keep(states[1], following[40:])
    for index, value in enumerate([packed, *values[2:]]):
        graph.output(f"value {index}", value)
    return graph.model()
