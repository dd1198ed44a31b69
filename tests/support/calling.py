"""Calls to /v1/audio, and models whose right answers are plain."""

import json
from contextlib import contextmanager
from urllib.parse import urlencode

import numpy as np
from websockets.sync.client import connect

from qlstm.model import Dequantize, Graph, Map, Model, Quantize, Signal

RATE, HOP, LAG, WINDOW = 16000, 128, 384, 512


def gain(factor):
    """It has DTLN's step and lag."""
    graph = Graph()
    graph.output("y", graph.window(graph.input("x", HOP), HOP + LAG)[:HOP] * factor)
    return graph.model(RATE, LAG)


def loudness():
    """Its probability is ten times the mean power of 32 ms."""
    graph = Graph()
    samples = graph.input("x", WINDOW)
    graph.output("y", graph.reduce("Add", samples * samples).reshape(1) * (10 / WINDOW))
    return graph.model(RATE)


def limiter(*, on_device):
    """A filter in codes, which clips at about 0.5."""
    real, codes = Signal(HOP), Signal(HOP, "int8", 1 / 255)
    front = [Map(input=real, output=real, function="Neg"), Quantize(input=real, output=codes)] if on_device else []
    return Model([*front, Dequantize(input=codes, output=real)], sample_rate=RATE)


def tone(hertz, rate, seconds=0.5, level=0.4):
    return (level * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


class Call:
    def __init__(self, connection):
        self.connection, self.events, self.replies = connection, [], []
        self.ready = json.loads(connection.recv(60))

    def receive(self):
        """The next reply with audio, or event."""
        message = self.connection.recv(60)
        (self.events if isinstance(message, str) else self.replies).append(
            message := json.loads(message) if isinstance(message, str) else message
        )
        return message

    def tell(self, **fields):
        self.connection.send(json.dumps(fields))

    def send(self, data, cuts):
        """Gives the sizes of the messages."""
        pieces = [data[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(data)], strict=True)]
        for piece in pieces:
            self.connection.send(piece)
        return [len(piece) for piece in pieces]

    def finish(self):
        self.tell(type="end")
        while not (self.events and self.events[-1]["type"] == "done"):
            self.receive()
        return b"".join(self.replies)

    def run(self, samples, size=320):
        """What comes back for these samples, lined up with them."""
        data, width = samples.tobytes(), samples[0].nbytes
        self.send(data, range(size * width, len(data), size * width))
        return np.frombuffer(self.finish()[self.ready["delay"] * width :], samples.dtype).reshape(
            -1, *samples.shape[1:]
        )


@contextmanager
def call_to(server, options=None, **query):
    url = f"{server.url.replace('http', 'ws')}/v1/audio?{urlencode(query)}"
    with connect(url, proxy=None, max_queue=None, max_size=None, close_timeout=0.2, **options or {}) as connection:
        yield Call(connection)
