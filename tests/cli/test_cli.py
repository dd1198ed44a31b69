"""`qlstm convert`, `inspect` and `devices`."""

import json
import os
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest

from qlstm.cli import main
from qlstm.model import Model, bundle_bytes, read_bundle
from random_models import random_integer_lstm
from tflite_models import TfliteFile

LAYER = random_integer_lstm(np.random.default_rng(0), 5, 7, peephole=True, cell_clip=3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    TfliteFile([1, 4, 5], LAYER.input).lstm(LAYER).save(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=120)


def test_convert_then_inspect(capsys):
    assert main(["convert", "model.tflite", "-o", "models/tiny.safetensors"]) == 0
    assert "Wrote models/tiny.safetensors" in capsys.readouterr().out
    bundle = read_bundle("models/tiny.safetensors")
    assert bundle.data == bundle_bytes(Model([LAYER]))

    assert main(["inspect", "models/tiny.safetensors"]) == 0
    text = capsys.readouterr().out
    assert f"tiny, version {bundle.version}" in text
    assert "5 -> 7" in text
    assert "cells 7, peephole, cell_clip 3\n" in text

    assert main(["inspect", "--json", "models/tiny.safetensors"]) == 0
    assert json.loads(capsys.readouterr().out) == {"name": "tiny", "version": bundle.version, **bundle.model.describe()}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convert absent.tflite -o old.safetensors", "absent.tflite: No such file or directory"),
        ("convert text.tflite -o old.safetensors", "text.tflite: not a TensorFlow Lite model"),
        ("convert model.tflite -o model.tflite", "expected a file named NAME.safetensors"),
        ("convert model.tflite -o folder.safetensors", "folder.safetensors: Is a directory"),
        ("inspect model.tflite", "expected a bundle from `qlstm convert`"),
        ("inspect absent.safetensors", "absent.safetensors: No such file or directory"),
    ],
)
def test_a_failure_is_one_line_and_changes_no_file(folder, capsys, command, message):
    def files():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    (folder / "text.tflite").write_text("<html>")
    (folder / "old.safetensors").write_text("kept")
    (folder / "folder.safetensors").mkdir()
    before = files()
    assert main(command.split()) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert files() == before


def test_version_and_usage():
    assert python("-m", "qlstm", "--version").stdout == f"qlstm {version('qlstm-serve')}\n"
    result = python("-m", "qlstm")
    assert result.returncode == 2
    assert "usage: qlstm" in result.stderr


def test_converting_loads_neither_opencl_nor_the_server():
    script = "import sys, qlstm.cli; qlstm.cli.main(sys.argv[1:]); print({'pyopencl', 'fastapi'} & set(sys.modules))"
    result = python("-c", script, "convert", "model.tflite", "-o", "tiny.safetensors")
    assert result.stdout.endswith("Wrote tiny.safetensors\nset()\n"), result.stderr


def test_devices(device, capsys):
    assert main(["devices"]) == 0
    text = capsys.readouterr().out
    assert device.info.name in text
    assert "The default is device" in text
