"""Every way into a real server gives an integer model's same bytes, which are the reference's."""
# ruff: noqa: F811

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype

import qlstm
from client_models import CODES, EXPECTED, MODEL, server, started  # noqa: F401


def by_infer(client, url, inputs):
    return client.infer("small", inputs)


def by_http(client, url, inputs):
    for sequence in inputs:
        with client.session("small") as session:
            yield [*map(session.step, sequence[:7]), *session.sequence(sequence[7:])]


def by_stream(client, url, inputs):
    for sequence in inputs:
        with client.stream("small") as stream:
            for step in sequence:
                stream.send(step)
            yield [stream.receive() for _ in sequence]


def by_chunks(client, url, inputs):
    for sequence in inputs:
        with client.stream("small") as stream:
            yield np.concatenate([stream.chunk(part) for part in np.array_split(sequence.reshape(-1), 27)])


def by_packed_frames(client, url, inputs):
    with client.packed("small") as packed:
        handles = packed.open(len(inputs)).handles
        for step in inputs.swapaxes(0, 1):
            packed.send(handles, step)
        return np.stack([packed.receive().check().output for _ in inputs[0]], axis=1)


def by_tritons_client(client, url, inputs):
    with triton.InferenceServerClient(url.removeprefix("http://")) as peer:
        for number, sequence in enumerate(inputs, start=1):
            outputs = []
            for index, step in enumerate(sequence):
                tensor = triton.InferInput("input", [1, len(step)], np_to_triton_dtype(step.dtype))
                tensor.set_data_from_numpy(step[None])
                ends = {"sequence_start": index == 0, "sequence_end": index == len(sequence) - 1}
                outputs.append(peer.infer("small", [tensor], sequence_id=number, **ends).as_numpy("output")[0])
            yield outputs


@pytest.mark.parametrize("way", [by_infer, by_http, by_stream, by_chunks, by_packed_frames, by_tritons_client])
@pytest.mark.parametrize("real", [False, True], ids=["codes", "real"])
def test_same_bytes(server, way, real):
    inputs, expected = (MODEL.input.dequantize(CODES), MODEL.output.dequantize(EXPECTED)) if real else (CODES, EXPECTED)
    with qlstm.Client(server.url) as client:
        found = np.array(list(way(client, server.url, inputs)))
    assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
