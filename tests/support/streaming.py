"""A bare stream client, and small models to serve it."""

import socket
import struct
import uuid
from contextlib import contextmanager

import msgpack
import numpy as np
from websockets.sync.client import connect

from qlstm import reference, wire
from qlstm.model import Context, Embedding, FloatDense, Model, Signal, Tensor
from random_models import random_codes, random_integer_dense, random_integer_lstm, random_matrix

RNG = np.random.default_rng(0)
LSTM = random_integer_lstm(RNG, 6, 20)
SMALL = Model([LSTM, random_integer_dense(RNG, LSTM.output, 5)])
GAIN = FloatDense(input=Signal(8), output=Signal(8), tensors={"weights": Tensor(4 * np.eye(8, dtype=np.float32))})
MODELS = {
    "small": SMALL,
    "audio": Model([Context(input=Signal(8), output=Signal(11))], sample_rate=8000),
    "gain": Model([GAIN]),
    "tokens": Model(
        [Embedding(input=Signal(1, "int32"), output=Signal(3), tensors={"weights": random_matrix(RNG, (300, 3))})]
    ),
}
CODES = random_codes(RNG, (40, 30, 6))
EXPECTED = reference.run(SMALL, CODES)


class Stream:
    def __init__(self, connection):
        self.connection = connection

    def send(self, op, **fields):
        self.connection.send(wire.encode_body({"op": op, **fields}, wire.MSGPACK))

    def receive(self):
        """The next reply. Its fields about checkpoints, which depend on timing, go to `progress`."""
        fields = msgpack.unpackb(self.connection.recv(60))
        self.progress = {name: fields.pop(name) for name in list(fields) if name.startswith("durable")}
        return {name: wire.unpack_tensor(value) if type(value) is dict else value for name, value in fields.items()}

    def call(self, op, **fields):
        self.send(op, **fields)
        return self.receive()

    def open(self, count):
        self.ids = [uuid.uuid4().hex for _ in range(count)]
        reply = self.call("open", ids=self.ids)
        assert not reply["status"].any()
        return reply["handles"]

    def drop(self):
        """Resets the TCP connection, as a crashed peer does."""
        self.connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.socket.shutdown(socket.SHUT_RDWR)
        self.connection.socket.close()


@contextmanager
def stream_to(server):
    """A Stream, with the key that the server's HTTP client has."""
    key = {name: value for name, value in server.http.headers.items() if name == "authorization"}
    with connect(server.url.replace("http", "ws") + "/v1/stream", additional_headers=key, proxy=None) as connection:
        yield Stream(connection)
