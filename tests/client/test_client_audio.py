"""Audio as it really arrives: at any rate, in any encoding, and cut anywhere."""
# ruff: noqa: F811

import io

import numpy as np
import pytest
import soundfile
import soxr

import qlstm
from either_client import client, connect  # noqa: F401
from port_models import HOP, LAG, MIXER, RATE, doubler
from qlstm.cli import main
from qlstm.client import Conflict, ConnectionFailed, InvalidInput, TooLarge
from qlstm.client.encodings import BYTES, AudioFormat
from qlstm.client.resampler import Resampler
from qlstm.model import Model, write_bundle
from random_models import random_integer_dense, random_integer_lstm
from serving import reserved_port, serve

RNG = np.random.default_rng(0)
LSTM = random_integer_lstm(RNG, 16, 20)
INTEGER = Model([LSTM, random_integer_dense(RNG, LSTM.output, 16)], sample_rate=16000)
DETECTOR = Model([LSTM], sample_rate=16000)
either_way = pytest.mark.parametrize("way", ["session", "stream"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in {"doubler": doubler(), "integer": INTEGER, "detector": DETECTOR, "mixer": MIXER}.items():
        write_bundle(model, folder / f"{name}.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--max-steps", 1000) as server:
        yield server
        assert server.metric("qlstm_sessions") == 0 and "Traceback" not in server.log


def tones(rate, seconds=0.25):
    time = np.arange(int(rate * seconds) + 1) / rate
    waves = np.sin(2 * np.pi * 310 * time) + np.sin(2 * np.pi * 730 * time) / 2
    return (waves * np.hanning(len(time)) / 4).astype(np.float32)


def written(samples, encoding="pcm", channels=1):
    subtype = {"pcm": "PCM_16", "mulaw": "ULAW", "alaw": "ALAW"}[encoding]
    soundfile.write(file := io.BytesIO(), np.tile(samples[:, None], channels), 8000, subtype, format="RAW")
    return file.getvalue()


def packets(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def snr(found, expected):
    return 10 * np.log10(np.sum(expected**2) / np.sum((found - expected) ** 2))


@pytest.mark.parametrize("rate, most_ms", [(8000, 32), (22050, 20), (24000, 20), (44100, 16), (48000, 16)])
@pytest.mark.parametrize("outward", [False, True])
def test_the_resampler_is_prompt_lined_up_and_blind_to_cuts(rate, most_ms, outward):
    rates = (16000, rate) if outward else (rate, 16000)
    x, resampler, twin, parts = tones(rates[0], 1), Resampler(*rates), Resampler(*rates), []
    for part in np.split(x, np.sort(np.random.default_rng(rate).integers(0, len(x) // 2, 200)))[:-1]:
        parts.append(resampler.feed(part))
        assert resampler.mark.taken / rates[0] - resampler.mark.given / rates[1] <= most_ms / 1000
    twin.go_to(mark := resampler.mark)
    rest = resampler.feed(x[mark.taken :], last=True)
    np.testing.assert_allclose(twin.feed(x[mark.taken :], last=True), rest, atol=1e-4)
    np.testing.assert_array_equal(whole := np.concatenate([*parts, rest]), resampler.feed(x, last=True))
    assert snr(whole, soxr.resample(x, *rates)) > 25


@pytest.mark.parametrize("law, codes, pcm", [("mulaw", b"\0\x80\xff", 32124), ("alaw", b"\x2a\xaa\xd5", 32256)])
def test_g711_has_the_standard_s_ends(law, codes, pcm):
    audio_format = AudioFormat(encoding=law)
    assert (audio_format.decode(audio_format.split(codes)[0]).ravel() * 32768).tolist() == [
        -pcm,
        pcm,
        8 * (law == "alaw"),
    ]
    assert audio_format.encode(np.float32([-2, 2, 0]), BYTES) == codes


@either_way
@pytest.mark.parametrize(
    "rate, channels, encoding", [(48000, 2, "pcm"), (44100, 1, "pcm"), (8000, 1, "mulaw"), (RATE, 3, "alaw")]
)
def test_audio_comes_back_in_the_caller_s_format_however_it_is_cut(client, way, rate, channels, encoding):
    audio_format, x = AudioFormat(rate, channels, encoding), tones(rate)
    data, answers = written(x, encoding, channels), []
    with getattr(client, way)("doubler", **vars(audio_format)) as opened:
        for parts in ([data], [b"", data[:1], *packets(data[1:], 1001)]):
            answers.append(b"".join([*map(opened.chunk, parts), opened.flush()]))
            opened.chunk(data[:999])
            opened.reset()
    whole, cut = (
        audio_format.decode(audio_format.split(each)[0]).mean(axis=1)[round(LAG * rate / RATE) :] for each in answers
    )
    assert len(whole) == len(x) and snr(whole, 2 * x) > 20
    np.testing.assert_allclose(cut, whole, rtol=0, atol=1 / 32768)  # Float layers round by the batch.


@either_way
def test_arrays_keep_their_type_and_other_outputs_come_by_the_step(client, way):
    stereo = np.int16(tones(48000)[:, None] * [30000, 10000])
    with getattr(client, way)("doubler", sample_rate=48000, channels=2) as opened:
        found = np.concatenate([opened.step(stereo), opened.flush()])[3 * LAG :]
    assert found.dtype == np.int16 and found.shape == stereo.shape and snr(found[:, 1] / 4e4, tones(48000)) > 20
    with getattr(client, way)("detector") as opened:
        data = written(tones(16000))
        found = np.concatenate([*map(opened.chunk, packets(data, 333)), opened.flush()])
    padded = np.pad(np.frombuffer(data, np.int16), (0, 15)).reshape(-1, 16)
    np.testing.assert_array_equal(found, client.infer("detector", padded))


@either_way
def test_a_refused_packet_leaves_no_trace(client, way):
    x, answers = tones(48000), []
    bad = [x * np.nan, x * 1000, np.int32(x), x[:-1].reshape(2, -1), {"input": x}, np.tile(x, 20)]
    for refused in ([], bad):
        with getattr(client, way)("doubler", sample_rate=48000) as opened:
            first = opened.chunk(x[:7000])
            for values in refused:
                with pytest.raises((InvalidInput, TooLarge)):
                    opened.chunk(values)
            answers.append(np.concatenate([first, opened.chunk(x[7000:]), opened.flush()]))
    np.testing.assert_allclose(*answers, atol=1e-4)


def test_a_fork_goes_on_from_the_same_sample(client):
    data = written(tones(44100), channels=2)
    with client.session("doubler", sample_rate=44100, channels=2) as parent:
        parent.chunk(data[:20001])
        with parent.fork() as child:
            ends = [np.frombuffer(each.chunk(data[20001:]) + each.flush(), np.int16) for each in (child, parent)]
    np.testing.assert_allclose(*ends, atol=2)


@either_way
def test_a_format_that_cannot_be_served_opens_nothing(client, way):
    for model, options, message in [
        ("mixer", {"sample_rate": 8000}, "takes no audio"),
        ("doubler", {"encoding": "opus"}, "expected 'pcm'"),
        ("doubler", {"channels": 0}, "channels is 0"),
        ("doubler", {"sample_rate": 44.1}, "whole number"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            getattr(client, way)(model, **options)
    assert client.sessions() == []
    with getattr(client, way)("doubler", sample_rate=RATE) as opened:
        assert opened.step(np.zeros(HOP)).shape == (HOP,)
        opened.chunk(np.zeros(3))
        with pytest.raises(Conflict):
            opened.step(np.zeros(HOP))


def test_infer_and_packed_streams_state_their_rate(client):
    with pytest.raises(InvalidInput, match="takes 16000 Hz"):
        client.infer("doubler", np.zeros((1, HOP)), sample_rate=8000)
    with pytest.raises(InvalidInput, match="takes 16000 Hz"):
        client.packed("doubler", sample_rate=8000)


def test_clipped_values_are_counted_for_the_caller(client):
    loud = np.zeros((2, 16))
    loud[1, :3] = 7.9
    client.infer("detector", loud)
    assert client.clipped == 3
    with client.session("detector") as session, client.stream("detector") as stream:
        session.sequence(loud), session.step(loud[1]), stream.chunk(loud[1, 1:])
        assert (session.clipped, stream.clipped) == (6, 2)
    with client.packed("detector", sample_rate=16000) as packed:
        handles = packed.open(2).handles
        assert packed.step(handles, loud).clipped.tolist() == [0, 3]
        assert packed.step(handles, 0 * loud).clipped.tolist() == [0, 0] and packed.clipped == 3


def test_a_kill_changes_no_byte(connect, server, folder, tmp_path):
    (tmp_path / "integer.safetensors").write_bytes((folder / "integer.safetensors").read_bytes())
    parts, options = packets(written(tones(44100), "mulaw"), 882), {"sample_rate": 44100, "encoding": "mulaw"}
    with connect(server.url).stream("integer", **options) as stream:
        expected = [*map(stream.chunk, parts), stream.flush()]
    with reserved_port() as port:
        with serve(tmp_path, "--state", tmp_path / "state.db", port=port) as first:
            stream = connect(first.url).stream("integer", **options)
            session = connect(first.url, retries=0).session("integer", **options)
            found = {each: [each.chunk(part) for part in parts[:5]] for each in (stream, session)}
            first.process.kill()
        with pytest.raises(ConnectionFailed):
            session.chunk(parts[5])
        with serve(tmp_path, "--state", tmp_path / "state.db", port=port), stream, session:
            for each, outputs in found.items():
                assert [*outputs, *map(each.chunk, parts[5:]), each.flush()] == expected
            assert stream.reconnects == 1 and len(set(b"".join(expected))) > 10


@pytest.mark.slow
def test_speech_gets_the_decisions_of_qlstm_run(shared, tmp_path):
    if main(["pull", "silero-vad", "-o", str(models := tmp_path / "models")]):
        pytest.skip("Silero cannot be downloaded")
    speech = soundfile.read(shared / "models/speech/speech_16k.wav", dtype="float32")[0]
    with serve(models) as server, qlstm.Client(server.url) as client:
        for rate, gains, encoding, subtype in [(48000, [1, 0.6], "pcm", "PCM_16"), (8000, [1], "mulaw", "ULAW")]:
            audio, wav = soxr.resample(speech, 16000, rate).clip(-0.999, 0.999)[:, None] * gains, tmp_path / "in.wav"
            soundfile.write(wav, audio, rate, subtype)
            assert main(["run", str(models / "silero-vad.safetensors"), str(wav), "-o", str(tmp_path / "y.npy")]) == 0
            expected, data = np.load(tmp_path / "y.npy") > 0.5, wav.read_bytes().partition(b"data")[2][4:]
            with client.stream("silero-vad", sample_rate=rate, channels=len(gains), encoding=encoding) as stream:
                for packet in packets(data, len(data) // len(audio) * rate // 50):
                    stream.send_chunk(packet)
                found = np.concatenate([*(stream.receive() for _ in range(stream.pending)), stream.flush()]) > 0.5
            print(f"{rate} Hz {encoding}: the same decision on {np.sum(found == expected)} of {len(expected)} steps")
            assert found.shape == expected.shape and np.mean(found == expected) >= 0.99 and 0.2 < expected.mean() < 0.9
