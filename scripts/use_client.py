"""Usage: use_client.py URL. In an environment with only qlstm-client, use the demo model of the server at URL."""

import importlib
import importlib.util
import pkgutil
import subprocess
import sys
from pathlib import Path

import soundfile

import qlstm

NEED_AN_EXTRA = ("qlstm.voice.livekit", "qlstm.voice.pipecat")


def check_imports() -> None:
    for module in pkgutil.walk_packages(qlstm.__path__, "qlstm."):
        if module.name not in NEED_AN_EXTRA:
            importlib.import_module(module.name)
    for package in ("fastapi", "onnx", "pyopencl", "uvicorn"):
        assert importlib.util.find_spec(package) is None, f"the client brought {package}"


def check_command() -> None:
    command = subprocess.run([Path(sys.executable).with_name("qlstm"), "serve"], capture_output=True, text=True)
    assert command.returncode == 1 and "only qlstm-client is installed" in command.stderr, command.stderr


def check_session_and_call(url: str) -> None:
    with qlstm.Client(url) as client:
        with client.session("silero-vad") as session:
            assert 0 < session.step([0.0] * 512)[0] < 0.5, "silence is no speech"
        sample = Path(__file__).parents[1] / "service/qlstm/api/console/sample.wav"
        audio, rate = soundfile.read(sample, dtype="int16")
        with client.call(detect="silero-vad", sample_rate=rate) as call:
            call.send(audio.tobytes())
            call.end()
            assert "speech_start" in [message["type"] for message in call]


if __name__ == "__main__":
    check_imports()
    check_command()
    check_session_and_call(sys.argv[1])
    print("qlstm-client takes a step and makes a call.")
