"""The manual's protocol tables say what the code does."""

import re
from dataclasses import fields
from pathlib import Path

import qlstm.server.main  # noqa: F401 - It loads every error that a server can give.
from qlstm.api.schemas import InferRequest
from qlstm.api.stream import frames
from qlstm.api.stream.packed import Packed
from qlstm.api.stream.simple import Simple
from qlstm.errors import QlstmError
from qlstm.sessions.limits import Limits
from qlstm.sessions.messages import Status

UNITS = {"": 1, "MiB": 1 << 20, "GiB": 1 << 30}


def rows(page, heading):
    """The cells of the tables in one section."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
    section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("| ")]


def names(cell):
    return set(re.findall(r"`([a-z_]+)\??`", cell))


def descendants(kind):
    return [each for child in kind.__subclasses__() for each in (child, *descendants(child))]


def test_each_error_is_listed_with_its_status():
    listed = {(int(status), code) for status, codes, _ in rows("http.md", "Errors")[1:] for code in names(codes)}
    served = [kind for kind in descendants(QlstmError) if kind.__module__.startswith(("qlstm.api", "qlstm.sessions"))]
    unsent = {"abandoned", "unsaved", "unusable_store", "at_capacity"}  # The last is only for streams.
    always_renamed = {"conflict", "forbidden"}
    assert {(kind.status, kind.code) for kind in served if kind.code not in unsent | always_renamed} - listed == set()


def test_each_status_of_a_row_is_listed_with_its_number():
    listed = {int(row[0]): row[1] for row in rows("stream.md", "Packed use") if row[0].isdecimal()}
    assert listed == {status.value: f"`{status.name.lower()}`" for status in Status if status != Status.FAILED}


def test_each_frame_is_listed_with_its_fields():
    told_once = InferRequest.model_fields.keys() - {"input"}  # Above the tables
    for heading, use, first in (("Simple use", Simple, frames.Attach), ("Packed use", Packed, frames.Hello)):
        table = [row for row in rows("stream.md", heading)[1:] if len(row) == 3 and row[0].startswith("`")]
        listed = {operation.strip("`"): names(cell) for operation, cell, _ in table}
        assert set(use.decoder.kinds.values()) == use.operations.keys()
        assert listed == {
            operation: set(kind.__struct_encode_fields__)
            - {"ack", "key"}
            - (told_once if issubclass(kind, frames.Input) else set())
            for operation, kind in (frames.Decoder(first).kinds | use.decoder.kinds).items()
        }


def test_each_limit_is_listed_with_its_default():
    listed = {}
    for option, _, default, *_ in rows("configuration.md", "Limits")[1:]:
        number = re.fullmatch(r"([\d,]+) ?(\w*)", default)
        listed[option] = number and int(number[1].replace(",", "")) * UNITS[number[2]]
    assert listed == {f"`--{limit.name.replace('_', '-')}`": limit.default for limit in fields(Limits)}
