"""A served recogniser gives the tokens of sherpa-onnx, at the same frames and as integers, through every interface."""
# ruff: noqa: F811

import json
import os
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import sherpa_onnx
import tritonclient.http as triton

import qlstm
from either_client import client, connect  # noqa: F401
from qlstm import wire
from qlstm.client import Conflict, InvalidInput, text_of
from qlstm.convert.transducer import read_transducer
from qlstm.model import write_bundle
from qlstm.sessions.durability.snapshot import Snapshot
from serving import reserved_port, serve, wait_until
from spoken_digits import RATE, TRAINING_VOICES, spoken_digits

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
STEP, LAG_STEPS, STEPS = 640, 2, 60
TORCH = os.environ.get("QLSTM_TEST_TORCH")
TINY = "--layers 1 --width 16 --cells 24 --feed-forward 16 --channels 2 4 4 --decoder 16 --joiner 16 --vocabulary 40"


def same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


class Recogniser:
    """Recordings as [streams, steps, samples], and the ids [streams, steps, 1] that sherpa-onnx finds in them."""

    def __init__(self, name, folder):
        self.name, self.model = name, read_transducer(folder)
        files = {part: str(next(folder.glob(f"{part}*.onnx"))) for part in ("encoder", "decoder", "joiner")}
        self._oracle = sherpa_onnx.OnlineRecognizer.from_transducer(tokens=str(folder / "tokens.txt"), **files)
        spoken = [spoken_digits(voice, seed, pause=0)[0] for seed, voice in enumerate(TRAINING_VOICES[::120])]
        self.audio = np.stack([np.resize(samples, (STEPS, STEP)) for samples in spoken])
        self.ids = np.stack([self.expected(samples)[0] for samples in self.audio])
        assert np.count_nonzero(self.ids, axis=1).min() >= 3

    def expected(self, samples):
        """The ids and the text of whole steps."""
        stream = self._oracle.create_stream()
        stream.accept_waveform(RATE, samples.ravel())
        while self._oracle.is_ready(stream):
            self._oracle.decode_stream(stream)
        ids, pieces = np.zeros((samples.size // STEP, 1), np.int32), [t.replace("▁", " ") for t in self.model.tokens]
        for token, time in zip(self._oracle.tokens(stream), self._oracle.timestamps(stream), strict=True):
            ids[LAG_STEPS + round(time * RATE / STEP)] = pieces.index(token.replace("▁", " "))
        return ids, " ".join(self._oracle.get_result(stream).split())


class Restartable:
    """A server that comes back at the same address, with the same store."""

    def __init__(self, folder, port, servers):
        self.folder, options = folder, ("--state", folder / "state.db", "--workers", 2)
        self._start = lambda: servers.enter_context(serve(folder, *options, port=port))
        self._server = self._start()

    def __getattr__(self, name):
        return getattr(self._server, name)

    def kill_and_start(self):
        self.process.kill()
        self.process.wait()
        assert "Traceback" not in self.log
        self._server = self._start()


@pytest.fixture(scope="module")
def recognisers(tmp_path_factory):
    folders = {"digits": ROOT / "tests/fixtures/digits"}
    if TORCH:
        folders["random"] = tmp_path_factory.mktemp("random")
        command = [TORCH, "-m", "benchmarks.transducer", folders["random"], *TINY.split()]
        subprocess.run(command, cwd=ROOT, check=True, timeout=300)
    return {name: Recogniser(name, folder) for name, folder in folders.items()}


@pytest.fixture(params=["digits", "random"] if TORCH else ["digits"])
def each(request, recognisers):
    return recognisers[request.param]


@pytest.fixture
def digits(recognisers):
    return recognisers["digits"]


@pytest.fixture(scope="module")
def server(recognisers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, recogniser in recognisers.items():
        write_bundle(recogniser.model, folder / f"{name}.safetensors")
    with reserved_port() as port, ExitStack() as servers:
        yield (server := Restartable(folder, port, servers))
        assert "Traceback" not in server.log


def random_chunks(samples, seed):
    return np.split(samples.ravel(), np.sort([1, *np.random.default_rng(seed).integers(samples.size, size=24)]))


def test_random_chunks_beside_other_sessions_give_the_oracles_tokens_and_text(each, client):
    tokens, chunks = client.model(each.name)["tokens"], random_chunks(each.audio[0].ravel()[:-100], 0)
    expected, text = each.expected(np.pad(np.concatenate(chunks), (0, 100 + LAG_STEPS * STEP)))
    with client.session(each.name) as session, client.stream(each.name) as stream, client.packed(each.name) as packed:
        handles, others = packed.open(len(each.audio)).check().handles, np.split(each.audio, STEPS // 2, axis=1)
        outputs, beside = {session: [], stream: []}, []
        for chunk, frames in zip(chunks, others, strict=False):
            packed.send_chunk(handles, frames.reshape(len(handles), -1))
            for caller, found in outputs.items():
                found.append(caller.chunk(chunk))
            beside.append(packed.receive().check().output)
        assert stream.lag == LAG_STEPS * STEP
        for caller, found in outputs.items():
            same(ids := np.concatenate([*found, caller.flush()]), expected)
            assert text_of(tokens, ids) == text
    same(np.concatenate(beside, axis=1), each.ids[:, : 2 * len(chunks)])


def test_retries_forks_and_snapshots_keep_the_search(each, server, client):
    audio, ids = each.audio[1], each.ids[1]
    with client.session(each.name) as session:
        for start, stop in ((0, 1), (1, 25), (25, 26)):  # The first copies are made while the look-ahead fills.
            fields = {"input": audio[start:stop], "step": start}
            for _ in range(2):
                same(server.call("POST", f"/v1/sessions/{session.id}/sequence", **fields)["output"], ids[start:stop])
            session.refresh()
            for copy in (session.fork(), client.restore(session.export_state())):
                same(copy.sequence(audio[stop:]), ids[stop:])
        session.reset()
        same(session.sequence(audio), ids)


@pytest.mark.parametrize("wanted", [None, "float16", "float32"])
def test_ids_are_integers_whatever_type_is_asked_for(digits, server, client, wanted):
    audio, ids, name = digits.audio[0], digits.ids[0], digits.name
    same(client.infer(name, digits.audio, output_dtype=wanted), digits.ids)
    with client.session(name, output_dtype=wanted) as session:
        same(np.stack([session.step(step) for step in audio[:30]]), ids[:30])
        same(session.chunk(audio[30:].ravel()), ids[30:])
    with client.stream(name, output_dtype=wanted) as stream:
        same(stream.chunk(audio[0, :5]), ids[:0])
        same(stream.chunk(audio[0, 5:]), ids[:1])
        same(stream.step({"input": audio[1:]})["tokens"], ids[1:])
    with client.packed(name, output_dtype=wanted) as packed:
        same(packed.step(packed.open(len(digits.audio)).handles, digits.audio).check().output, digits.ids)


def test_json_holds_whole_numbers_and_pcm_is_refused(digits, server, client):
    audio, ids, path = digits.audio[0], digits.ids[0], server.open("digits")
    for route, values, expected in (
        (f"{path}/step", audio[0], ids[0]),
        (f"{path}/sequence", audio[1:], ids[1:]),
        ("/v1/models/digits/infer", audio, ids),
    ):
        output = server.send("POST", route, wire.JSON, input=values).json()["output"]
        assert json.dumps(output) == json.dumps(expected.tolist())
    with pytest.raises(InvalidInput, match="gives no audio"):
        client.infer("digits", audio, output_dtype="int16")


def test_only_a_models_own_description_lists_its_tokens(digits, server):
    described, listed = server.http.get("/v1/models/digits").json(), server.http.get("/v1/models").json()["models"][0]
    assert described == listed | {"tokens": list(digits.model.tokens)} and "tokens" not in listed
    assert (listed["gives_tokens"], listed["lag"], listed["output"]["dtype"]) == (True, LAG_STEPS * STEP, "int32")


@pytest.mark.parametrize("binary", [True, False])
def test_tritons_client_gets_int32(digits, server, binary):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as peer:
        (output,) = peer.get_model_metadata("digits")["outputs"]
        assert output["datatype"] == "INT32"
        assert peer.get_model_config("digits")["parameters"]["lag"] == {"string_value": str(LAG_STEPS * STEP)}
        wanted = [triton.InferRequestedOutput(output["name"], binary)]
        for step, samples in enumerate(digits.audio[0]):
            tensor = triton.InferInput("input", [1, 1, STEP], "FP32").set_data_from_numpy(samples[None, None])
            reply = peer.infer("digits", [tensor], outputs=wanted, sequence_id=7, sequence_start=not step)
            same(reply.as_numpy(output["name"]), digits.ids[:1, step : step + 1])


@pytest.mark.parametrize(
    ("name", "value"), [("idle_steps", -1), ("idle_steps", 3), ("value", -1), ("value", 0.5), ("value", 1e9)]
)
def test_a_bad_idle_count_is_refused_and_a_bad_context_fails_its_own_step(digits, server, name, value):
    with qlstm.Client(server.url) as client, client.packed("digits") as packed:
        snapshot = Snapshot.parse(client.session("digits").export_state())
        layers = digits.model.split_state(np.frombuffer(snapshot.state, np.uint8)[None])
        next(layer for layer in layers if name in layer)[name][:] = value
        changed = replace(snapshot, state=b"".join(each.tobytes() for layer in layers for each in layer.values()))
        if name == "idle_steps":
            with pytest.raises(InvalidInput, match="idle_steps"):
                client.restore(changed.to_bytes())
            return
        handles = packed.open([client.restore(changed.to_bytes()).id, client.session("digits").id]).handles
        rows = packed.step(handles, digits.audio[:2])
        assert rows.status.tolist() == [qlstm.client.Status.NOT_FINITE, qlstm.client.Status.OK]
        same(rows.output[1], digits.ids[1])


def test_a_kill_changes_no_token(recognisers, server):
    with qlstm.Client(server.url) as client, ExitStack() as opened:
        runs = []
        for each in recognisers.values():
            session, stream = (opened.enter_context(start(each.name)) for start in (client.session, client.stream))
            cut, chunks = np.flatnonzero(each.ids[2])[1], random_chunks(each.audio[2], 1)
            same(session.sequence(each.audio[2, :cut]), each.ids[2, :cut])
            same(session.step(each.audio[2, cut]), each.ids[2, cut])
            runs.append((each, session, stream, cut, chunks[12:], [stream.chunk(chunk) for chunk in chunks[:12]]))
        server.kill_and_start()
        for each, session, stream, cut, chunks, found in runs:
            repeat = server.call("POST", f"/v1/sessions/{session.id}/step", input=each.audio[2, cut], step=int(cut))
            same(repeat["output"], each.ids[2, cut])
            same(session.sequence(each.audio[2, cut + 1 :]), each.ids[2, cut + 1 :])
            same(np.concatenate([*found, *map(stream.chunk, chunks)]), each.ids[2])
            assert stream.reconnects == 1


def test_sessions_move_only_to_a_version_with_the_same_tokens(digits, server):
    def publish(model):
        version = write_bundle(model, server.folder / "moved.safetensors").version
        wait_until(lambda: server.http.get("/v1/models/moved").json().get("version") == version)

    with qlstm.Client(server.url) as client:
        publish(digits.model)
        session = client.session("moved")
        session.sequence(digits.audio[0])
        publish(digits.model.changed(tokens=digits.model.tokens[::-1]))
        with pytest.raises(Conflict, match="same tokens"):
            client.move_sessions("moved")
        publish(digits.model.with_columns([str(index) for index in range(STEP)]))
        client.move_sessions("moved")
        same(session.sequence(digits.audio[1]), digits.ids[1])
