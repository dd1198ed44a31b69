"""Settings from options and variables."""

import os
from dataclasses import fields
from pathlib import Path

import pytest

from qlstm.cli import main, make_parser
from qlstm.sessions.limits import Limits

VALUES = {
    **{limit.name: ("7", 7) for limit in fields(Limits)},
    **{name: ("text", "text") for name in ("host", "device", "kernels", "state", "tls_cert", "tls_key")},
    **{name: ("3", 3) for name in ("port", "workers", "drain_delay", "call_grace")},
    "dir": ("-odd folder", Path("-odd folder")),
    "demo": ("1", True),
    "allow_anonymous": ("TRUE", True),
    "log_level": ("WARNING", "warning"),
    "log_format": ("JSON", "json"),
    "api_key": ("-a=,b:c", ["-a=,b:c"]),
    "api_key_file": ("keys", "keys"),
    "allowed_hosts": ("a,b", "a,b"),
}


@pytest.fixture
def parse(monkeypatch):
    for name in [name for name in os.environ if name.startswith("QLSTM_")]:
        monkeypatch.delenv(name)

    def parse(command, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"QLSTM_{name.upper()}", value)
            return {
                name: value for name, value in vars(make_parser().parse_args(command.split())).items() if name != "run"
            }

    return parse


def test_every_option_of_serve_has_a_variable(parse):
    found = parse("serve", **{name: text for name, (text, _) in VALUES.items()})
    assert found == {name: value for name, (_, value) in VALUES.items()}


def test_an_empty_variable_is_unset_and_a_switch_can_be_off(parse):
    assert (
        parse("serve", **dict.fromkeys(VALUES, ""))
        == parse("serve", demo="0", allow_anonymous="false")
        == parse("serve")
    )


def test_an_option_wins_over_its_own_variable_only(parse):
    variables = {"api_key": "old", "api_key_file": "keys", "max_queue": "bad", "max_queue_bytes": "9", "dir": "a"}
    found = parse("serve b --api-key new --max-queue=5", **variables)
    assert [found[name] for name in variables] == [["new"], "keys", 5, 9, Path("b")]


def test_the_other_commands_share_the_variables(parse):
    assert parse("run model input", device="cpu")["device"] == "cpu"
    assert parse("pull dtln", dir="mine")["output"] == Path("mine")
    assert parse("sessions url", api_key="k")["api_key"] == parse("bench url model", api_key="k")["api_key"] == "k"


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("PORT", "65536", "from 0 to 65535"),
        ("LOG_FORMAT", "xml", "json"),
        ("ALLOW_ANONYMOUS", "nope", "ALLOW_ANONYMOUS"),
    ],
)
def test_a_bad_variable_ends_the_command_and_shows_no_key(monkeypatch, capsys, variable, value, message):
    monkeypatch.setenv(f"QLSTM_{variable}", value)
    monkeypatch.setenv("QLSTM_API_KEY", "a-secret")
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "absent", "--port=0"] if variable != "PORT" else ["serve", "absent"])
    error = capsys.readouterr().err
    assert message in error.splitlines()[-1] and value in error and "a-secret" not in error
