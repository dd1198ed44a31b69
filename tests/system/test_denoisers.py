"""Noisy audio in and clean audio out, from a file and served: the ready-made denoisers, and a graph of our own."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import pytest
import soundfile

import qlstm
from port_models import LAG, RATE, doubler
from qlstm.cli import main
from qlstm.model import write_bundle
from serving import reserved_port, serve

pytestmark = pytest.mark.exactness
NEIGHBOURS = 3
PUBLISHED = [pytest.param(name, marks=pytest.mark.slow) for name in ("dtln", "gtcrn", "deepfilternet3")]


class Case(NamedTuple):
    bundle: object
    recording: object
    expected: np.ndarray  # as it is served, with the lag
    lag: int


def snr(found, expected):
    expected = expected.astype(np.float64)
    return 10 * np.log10(np.sum(expected**2) / max(np.sum((found - expected) ** 2), 1e-30))


@pytest.fixture(scope="module", params=["doubler", *PUBLISHED])
def case(request, tmp_path_factory):
    name = request.param
    folder = tmp_path_factory.mktemp(name)
    bundle = folder / f"{name}.safetensors"
    if name == "doubler":
        write_bundle(doubler(), bundle)
        noise = np.random.default_rng(0).integers(-8000, 8000, RATE + 77, np.int16)
        soundfile.write(folder / "noisy.wav", noise, RATE)
        return Case(bundle, folder / "noisy.wav", np.pad(noise / 16384, (LAG, 0))[: len(noise) // 32 * 32], LAG)
    models = request.getfixturevalue("shared") / "models"
    assert main(["pull", name, "--from", str(models / name), "-o", str(folder)]) == 0
    lag = {"dtln": 384, "gtcrn": 256, "deepfilternet3": 1440}[name]
    recording = "deepfilternet3/noisy_48k.wav" if name == "deepfilternet3" else "gtcrn/noisy.wav"
    return Case(bundle, models / recording, np.load(models / name / "denoised.npy"), lag)


def test_run_writes_clean_audio_of_the_same_length_without_the_lag(case, device, tmp_path):
    clean = tmp_path / "clean.wav"
    assert main(["run", str(case.bundle), str(case.recording), "-o", str(clean), "--kernels", device.kernels]) == 0
    samples, rate = soundfile.read(clean)
    noisy = soundfile.info(case.recording)
    assert (len(samples), rate) == (noisy.frames, noisy.samplerate)
    aligned = case.expected[case.lag :]
    print(f"{case.bundle.stem} as 16-bit WAV: {(found := snr(samples[: len(aligned)], aligned)):.1f} dB")
    assert found >= 60


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "least"), [("fp32", 60), ("fp16", 60), ("int8-weights", 40)])
def test_deepfilternet3_in_each_precision(shared, device, tmp_path, precision, least):
    folder = shared / "models/deepfilternet3"
    assert main(["pull", "deepfilternet3", "--from", str(folder), "--precision", precision, "-o", str(tmp_path)]) == 0
    bundle, clean = tmp_path / "deepfilternet3.safetensors", tmp_path / "clean.npy"
    assert main(["run", str(bundle), str(folder / "noisy_48k.wav"), "-o", str(clean), "--kernels", device.kernels]) == 0
    found = snr(np.load(clean).ravel(), np.load(folder / "denoised.npy"))
    print(f"deepfilternet3 in {precision}: {found:.1f} dB")
    assert found >= least


def test_20_ms_chunks_come_back_clean_among_busy_sessions_across_a_kill(case, tmp_path):
    name, (pcm, rate) = case.bundle.stem, soundfile.read(case.recording, dtype="int16")
    chunk_size, other_size = rate // 50, rate // 32
    chunks = np.split(pcm, range(chunk_size, len(pcm), chunk_size))
    turns, done = threading.Semaphore(0), threading.Event()

    def neighbours(url):
        """They keep pace with the chunks. Row 0 has the recording too, in other cuts."""
        outputs = []
        with qlstm.Client(url, patience=600) as client, client.packed(name, output_dtype="int16") as packed:
            handles = packed.open(NEIGHBOURS).check().handles
            recordings = np.stack([np.roll(pcm, 5000 * row) for row in range(NEIGHBOURS)])
            for start in range(0, len(pcm), other_size):
                if not turns.acquire(timeout=600) or done.is_set():
                    break
                rows = packed.chunk(handles, recordings[:, start : start + other_size]).check()
                outputs.append(rows.output[0, : rows.counts[0]].ravel())
            return np.concatenate(outputs), packed.reconnects

    with reserved_port() as port, ExitStack() as servers, ThreadPoolExecutor(1) as pool:

        def start():
            options = ("--state", tmp_path / "state.db", "--max-sessions", 32)
            return servers.enter_context(serve(case.bundle.parent, *options, port=port))

        server = start()
        busy, outputs = pool.submit(neighbours, server.url), []
        try:
            with qlstm.Client(server.url, patience=600) as client, client.stream(name) as stream:
                assert stream.lag == case.lag
                for index, chunk in enumerate(chunks):
                    if index % 3 < 2:
                        turns.release()
                    stream.send_chunk(chunk)
                    if index == len(chunks) // 3:
                        stream.sync()  # So that the replay starts from stored state, and not from a fresh one
                    if index == len(chunks) // 2:
                        server.process.kill()
                        server.process.wait()
                        assert "Traceback" not in server.log
                        server = start()
                    outputs.append(stream.receive().ravel())
                assert stream.reconnects == 1
                assert stream.replayed > 0
            beside, reconnects = busy.result()
        finally:
            done.set()
            turns.release()
        assert "Traceback" not in server.log
    served = np.concatenate(outputs)
    print(f"{name} served: {snr(served, case.expected):.1f} dB; as PCM: {snr(beside / 32768, case.expected):.1f} dB")
    assert snr(served, case.expected) >= 60
    assert snr(beside / 32768, case.expected) >= 60
    assert reconnects == 1
