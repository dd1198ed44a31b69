"""The manual's examples run, and its links lead somewhere. A page is one program: a block may use an earlier one's."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from calling import gain
from manual import BLOCK, FRAMEWORK, program_of
from qlstm.api.app import V1_ROUTERS
from qlstm.cli import main, make_parser
from qlstm.convert import convert_file
from qlstm.model import Model, read_bundle, write_bundle
from random_models import random_integer_lstm
from serving import serve

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "models/README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
SAMPLE = ROOT / "service/qlstm/api/console/sample.wav"
ADDRESS = re.compile(r"(127\.0\.0\.1|localhost):8000")  # In the examples, where it stands for the fixture `demo`
SOURCE_FILE = re.compile(r"`([\w*/]+\.(?:py|cl|lua|c))`")


def blocks_of(page, language):
    return [code for found, code in BLOCK.findall(page.read_text("utf-8")) if found == language]


def commands_of(page):
    """The arguments of each `qlstm` command in the page's shell blocks."""
    lines = re.findall(r"^(?:\w+=\S+ )*(?:\.venv/bin/)?qlstm (.*)", "".join(blocks_of(page, "sh")), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def links_of(page):
    """The links that stay in the repository, each as a file and an anchor."""
    links = re.findall(r"\]\(([^):\s]+)\)", BLOCK.sub("", page.read_text("utf-8")))
    parts = [link.partition("#") for link in links]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: str(page.relative_to(ROOT)))


def run(command, folder):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_python(program, folder, python=sys.executable):
    (folder / "page.py").write_text(program, "utf-8")
    return run([python, "page.py"], folder)


def aimed_at(server, code):
    return ADDRESS.sub(server.url.removeprefix("http://"), code)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """Serves the demo model, one with the name and sizes of the tutorial's, a stand-in for DTLN, and `digits`."""
    folder = tmp_path_factory.mktemp("demo")
    write_bundle(Model([random_integer_lstm(np.random.default_rng(0), 3, 3)]), folder / "sensor.safetensors")
    write_bundle(gain(0.5), folder / "dtln.safetensors")
    write_bundle(convert_file(ROOT / "tests/fixtures/digits"), folder / "digits.safetensors")
    with serve(folder, "--demo", "--max-sessions", 64) as server:
        yield server


@pytest.fixture(scope="module")
def source_files():
    return [file for folder in ROOT.glob("[!.]*/") for file in folder.rglob("*.*")]


def test_make_denoise_cleans_a_recording_or_the_sample(shared, tmp_path):
    """With this Python in place of the environment that make would set up, and a folder in place of the download."""
    script = tmp_path / ".venv/bin/qlstm"
    script.parent.mkdir(parents=True)
    script.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m qlstm "$@"\n')
    script.chmod(0o755)
    shutil.copy(shared / "models/gtcrn/noisy.wav", tmp_path)
    offline = ["VENV=.venv", "--old-file=.venv/.opencl", f"ARGS=--from {shlex.quote(str(shared / 'models/dtln'))}"]
    make = ["make", "denoise", f"--file={ROOT / 'Makefile'}", *offline]
    run([*make, "IN=noisy.wav", "OUT=clean.wav"], tmp_path)
    expected = np.load(shared / "models/dtln/denoised.npy")[384:]  # Past the lag
    np.testing.assert_allclose(soundfile.read(tmp_path / "clean.wav")[0][: len(expected)], expected, atol=1e-4)

    (tmp_path / "service").symlink_to(ROOT / "service")
    run(make, tmp_path)
    assert soundfile.info(tmp_path / "clean.wav").frames == soundfile.info(SAMPLE).frames


@each(filter(program_of, PAGES))
def test_python_examples_run(page, tmp_path, request):
    program = program_of(page)
    if ADDRESS.search(program):
        program = aimed_at(request.getfixturevalue("demo"), program)
    run_python(program, tmp_path)


def test_the_first_request_gets_the_answer_shown(demo, tmp_path):
    program = program_of(ROOT / "README.md")
    shown = json.loads(re.search(r"# about (\[.*\])", program)[1])
    assert json.loads(run_python(aimed_at(demo, program), tmp_path)) == pytest.approx(shown, abs=0.005)


@pytest.mark.skipif(shutil.which("curl") is None, reason="curl is not installed")
def test_curl_examples_run(demo, tmp_path):
    script = aimed_at(demo, "".join(blocks_of(ROOT / "docs/http.md", "sh")))
    run(["bash", "-ec", script.replace("curl ", "curl --fail-with-body --noproxy '*' ")], tmp_path)
    assert demo.call("GET", "/v1/sessions/pump-2")["step"] == 1


@pytest.mark.skipif(shutil.which("curl") is None, reason="curl is not installed")
@each([ROOT / "README.md", ROOT / "docs/audio.md"])
def test_one_curl_cleans_a_file_or_finds_its_speech(page, demo, tmp_path):
    shutil.copy(SAMPLE, tmp_path / "noisy.wav")
    script = aimed_at(demo, "".join(block for block in blocks_of(page, "sh") if block.startswith("curl")))
    printed = run(["bash", "-ec", script.replace("curl ", r"curl --noproxy '*' -w '\n' ")], tmp_path)
    detected, *transcribed = map(json.loads, printed.strip().splitlines())
    assert detected["speech"]
    assert [answer["text"] for answer in transcribed] == ["THREE ONE FOUR ONE FIVE NINE"] * script.count("transcribe=")
    np.testing.assert_allclose(soundfile.read(tmp_path / "clean.wav")[0], soundfile.read(SAMPLE)[0] / 2, atol=1e-4)


def test_the_stream_example_gives_each_caller_a_fresh_state(demo, tmp_path):
    twice = "\nimport numpy as np\nchunks = np.random.default_rng(0).integers(-999, 999, (9, 320), np.int16)\n"
    twice += "np.testing.assert_allclose(list(listen(chunks)), list(listen(chunks)), atol=1e-6)\n"
    before = demo.metric("qlstm_sessions")
    run_python(aimed_at(demo, blocks_of(ROOT / "docs/stream.md", "python")[0]) + twice, tmp_path)
    assert demo.metric("qlstm_sessions") == before


def test_the_start_says_that_it_builds_kernels(demo):
    assert demo.log.index("Building kernels for sensor") < demo.log.index("Serving sensor")


@pytest.mark.slow
@pytest.mark.parametrize(("framework", "saved"), [("torch", "sensor.onnx"), ("keras", "sensor.keras")])
def test_the_tutorial_ends_in_a_served_int8_model(framework, saved, tmp_path, monkeypatch):
    python = os.environ.get(f"QLSTM_TEST_{framework.upper()}")
    if not python:
        pytest.importorskip(framework)
    blocks = blocks_of(TUTORIAL, "python")
    (training,) = [block for block in blocks if FRAMEWORK.findall(block) == [framework]]
    run_python(blocks[0] + training, tmp_path, python or sys.executable)

    monkeypatch.chdir(tmp_path)
    *commands, (_, folder) = commands_of(TUTORIAL)
    for arguments in commands:
        assert main([argument.replace("sensor.onnx", saved) for argument in arguments]) == 0
    assert {layer.precision for layer in read_bundle("models/sensor.safetensors").model.layers} == {"int8"}
    with serve(folder, "--max-sessions", 64) as server:
        check = "assert np.abs(predicted - readings[100]).max() < 0.2\n"
        run_python(aimed_at(server, program_of(TUTORIAL)) + check, tmp_path)


@each(filter(commands_of, PAGES))
def test_commands_parse(page):
    for arguments in commands_of(page):
        assert make_parser().parse_args(arguments).run


@each(PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in links_of(page):
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), target


@each(PAGES)
def test_source_files_that_a_page_names_exist(page, source_files):
    for name in SOURCE_FILE.findall(BLOCK.sub("", page.read_text("utf-8"))):
        assert any(file.match(name) for file in source_files), name


@each(PAGES)
def test_make_targets_that_a_page_names_exist(page):
    named = re.findall(r"(?:^|`)make ([\w-]+)", page.read_text("utf-8"), re.MULTILINE)
    assert set(named) <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE))


@each(PAGES)
def test_no_python_hides_under_another_fence(page):
    assert not [language for language, _ in BLOCK.findall(page.read_text("utf-8")) if re.match("py(?!thon$)", language)]


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {target for target, _ in links_of(PAGES[0])}


def test_every_route_is_in_the_manual():
    listed = re.findall(r"`(?:GET|POST|PUT|DELETE) (/[^`\[]*)", (ROOT / "docs/http.md").read_text("utf-8"))
    assert set(listed) == {route.path for router in V1_ROUTERS for route in router.routes} | {"/"}
