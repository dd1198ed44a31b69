"""Input in the forms that other libraries hand over."""
# ruff: noqa: F811

import io

import numpy as np
import pytest
import soundfile

from either_client import client, connect  # noqa: F401
from qlstm.client import InvalidInput
from qlstm.model import Model, write_bundle
from random_models import random_integer_lstm
from serving import serve

RNG = np.random.default_rng(0)
MODELS = {
    "one": Model([random_integer_lstm(RNG, 1, 4)], columns=["temp"]),
    "detector": Model([random_integer_lstm(RNG, 16, 4)], sample_rate=16000),
}
TONE = (np.sin(np.arange(3200) / 8) * 16000).astype(np.int16)
either_way = pytest.mark.parametrize("way", ["session", "stream"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in MODELS.items():
        write_bundle(model, folder / f"{name}.safetensors")
    with serve(folder) as server:
        yield server


@either_way
def test_a_bare_number_is_a_step_and_a_masked_one_is_nan(client, way):
    expected = client.infer("one", [[0.5], [1], [-0.25], [0.75]])
    session = getattr(client, way)("one")
    found = [*map(session.step, (0.5, 1, np.float32(-0.25))), session.step({"input": 0.75})["output"]]
    np.testing.assert_array_equal(found, expected)
    for masked in np.ma.array([0.5], mask=True), np.ma.masked, {"input": np.ma.array([3], mask=True)}:
        with pytest.raises(InvalidInput, match="NaN"):
            session.step(masked)
    with pytest.raises(InvalidInput, match="NaN"):
        client.infer("one", list(np.ma.array([[0.5], [1]], mask=[[False], [True]])))
    session.close()


@either_way
def test_empty_packets_and_a_mono_column_are_audio(client, way):
    session = getattr(client, way)("detector")
    parts = [session.chunk(packet) for packet in (TONE[:0], TONE[:50, None], TONE[:0, None], TONE[50:160, None])]
    np.testing.assert_array_equal(np.concatenate(parts), client.infer("detector", TONE[:160].reshape(-1, 16)))
    session.close()


@either_way
def test_a_files_header_and_channels_that_cancel_are_refused(client, way):
    session = getattr(client, way)("detector", channels=2)
    for kind in "WAV", "FLAC", "OGG", "AIFF":
        soundfile.write(file := io.BytesIO(), TONE, 16000, format=kind)
        with pytest.raises(InvalidInput, match="file's header"):
            session.chunk(file.getvalue()[:4096])
    with pytest.raises(InvalidInput, match="2 channels cancel"):
        for packet in np.stack([TONE, -TONE], 1).reshape(-1, 320, 2):
            session.chunk(packet)
    session.reset()
    assert len(session.chunk(np.stack([TONE, 0 * TONE], 1))) == 200
    session.close()


def test_the_csv_route_reads_names_and_times(server):
    reply = server.http.post("/v1/models/one/csv", content="time,rh,temp\n08:01,50,2\n08:00,51,1\n").json()
    assert reply["input"] == [[1], [2]] and reply["newest_first"]
