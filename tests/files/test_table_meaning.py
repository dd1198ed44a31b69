"""A table's names, times, devices and codes for missing values are read for what they mean."""

import csv
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from qlstm import reference
from qlstm.cli import main
from qlstm.errors import InvalidInput
from qlstm.files import Inputs, parse_csv
from qlstm.model import Model, read_bundle, write_bundle
from qlstm.model.bundle import bundle_bytes
from random_models import random_integer_lstm

FIXTURES = Path(__file__).parents[1] / "fixtures" / "tables"
CALIBRATED, PORTS = Inputs(2, calibrated=["temp (C)", "rh"]), Inputs(2, ports=["temp", "rh"])
MODEL = Model([random_integer_lstm(np.random.default_rng(0), 2, 3)], columns=["a", "b"])


def read(text, inputs=None, by=None):
    return parse_csv(text.encode(), inputs or Inputs(1), by=by)


def timed(times):
    return "time,a\n" + "".join(f"{time},{index}.5\n" for index, time in enumerate(times))


@pytest.mark.parametrize("inputs", [CALIBRATED, PORTS])
@pytest.mark.parametrize(
    "text",
    ["rh,temp (C)\n2,1\n", "Log\nsite;RH [%];n;Temp\n;%;;C\nroof;2;7;1\n", "# rh temp\n2 1\n", "1,2\n", "u,v\n1,2\n"],
)
def test_columns_are_found_by_the_models_names(text, inputs):
    assert read(text, inputs).values.tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("text", "inputs"),
    [("temp (F),rh", CALIBRATED), ("temp,wind", CALIBRATED), ("rh,t", PORTS), ("temp,rh,rh", PORTS)],
)
def test_a_header_that_contradicts_the_model_is_refused(text, inputs):
    with pytest.raises(InvalidInput, match="--columns"):
        read(f"{text}\n1{',2' * text.count(',')}\n", inputs)


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%dT%H:%M:%S.%fZ", "%Y-%m-%d %H:%M+01:00", "%d.%m.%Y %H:%M", "%m/%d/%y %I:%M %p", "%d/%m/%Y %H:%M"),
        *("%d-%b-%y %H:%M", "%a %b %d %H:%M:%S %Y", "%Y%m%dT%H%M%S", "%Y%m%d%H%M", "%H:%M", "%Y-%m-%d,%H:%M", 1, 1000),
    ],
)
def test_times_set_the_order_and_their_gaps_and_repeats_are_named(form):
    def table(hours):
        times = [datetime(2024, 1, 31, 21, tzinfo=UTC) + timedelta(hours=hour) for hour in hours]
        text = timed(time.strftime(form) if isinstance(form, str) else int(time.timestamp() * form) for time in times)
        found = read("date," * ("," in str(form)) + text)
        return found.values.ravel().tolist(), " ".join(note for note in found.notes if "left out" not in note)

    assert table(range(6)) == ([0.5, 1.5, 2.5, 3.5, 4.5, 5.5], "")
    assert table([4, 3, 2, 1])[0] == [3.5, 2.5, 1.5, 0.5]
    notes = table([0, 1, 2, 5, 6, 6])[1]
    assert "gap before line 5" in notes and "repeated on line 7" in notes
    with pytest.raises(InvalidInput, match=r"line 5 .* out of order|expected 1"):
        table([0, 1, 5, 2, 6, 7])


@pytest.mark.parametrize(
    ("times", "note"),
    [
        (["2024-01", "2024-02", "2024-03", "2024-04"], "left out"),
        (["2024-10-27 02:30+02:00", "2024-10-27 02:00+01:00", "2024-10-27 02:30+01:00"], "left out"),
        ([f"2024-10-27 {clock}" for clock in ("02:20", "02:40", "02:00", "02:20")], "back an hour on line 4"),
        (["3 Okt 2024", "4 Okt 2024"], "cannot read the times"),
        (["08:00", "08:01", ""], "no time on line 4"),
    ],
)
def test_odd_times_keep_their_order(times, note):
    table = read(timed(times))
    assert table.timeline.order.tolist() == list(range(len(times))) and note in table.notes[-1]


@pytest.mark.parametrize(
    ("text", "inputs", "message"),
    [
        (timed(["01/02/2024", "02/01/2024"]), None, "which number is the day"),
        (timed([1706688000, 1706688060]), Inputs(2), "1 values besides its date or time"),
        ("t,id,temp,rh\n" + "".join(f"08:0{t},{d},1,2\n" for t in "01" for d in "78"), PORTS, "--by"),
        ("temp\n18.5\n", PORTS, "the header lacks 'rh'"),
        ("a\n18.5\n-9999.0\n19\n", None, "holds -9999.0 on line 3"),
        ("a\n-999\n-999\n", None, "on line 2, line 3"),
    ],
)
def test_what_would_give_a_wrong_answer_is_refused(text, inputs, message):
    with pytest.raises(InvalidInput, match=message):
        read(text, inputs)


def test_a_code_counts_only_far_from_the_other_values():
    assert not read("a\n1013.2\n999.9\n1013.3\n").notes and not read("a\n-800\n-999\n700\n").notes
    assert "999.9 on line 3" in read("a\n53\n999.9\n54\n").notes[0]


def test_run_answers_each_device_oldest_first_and_in_the_files_order(tmp_path, capsys):
    write_bundle(MODEL, bundle := tmp_path / "m.safetensors")
    rng, rows = np.random.default_rng(1), []
    for device, length in {"roof": 3, "yard, east": 6, "7": 1}.items():
        x = rng.uniform(-1, 1, (length, 2)).astype(np.float32)
        y = MODEL.decode(reference.run(MODEL, MODEL.encode(x)[None])[0], real=True)
        rows += [(str(1706688000 + 60 * step), device, x[step], y[step]) for step in range(length)]
    rows.sort(key=lambda row: row[0], reverse=True)

    def run(rows, *options):
        with (path := tmp_path / "log.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["ts", "site", "b", "a"], *([*row[:2], *row[2][::-1]] for row in rows)])
        assert main(["run", str(bundle), str(path), *options]) == 0
        return list(csv.reader(capsys.readouterr().out.splitlines()))

    header, *found = run(rows, "--by", "site")
    assert header == ["site", "ts", "output_0", "output_1", "output_2"]
    assert [row[:2] for row in found] == [[device, time] for time, device, _, _ in rows]
    np.testing.assert_array_equal(np.float32([row[2:] for row in found]), [row[3] for row in rows])
    roof = [row for row in rows if row[1] == "roof"]
    np.testing.assert_array_equal(np.float32(run(roof)), [row[3] for row in roof])


def test_calibration_reads_devices_and_the_bundle_keeps_the_first_files_names(tmp_path):
    x = np.random.default_rng(2).normal(size=(200, 4)).round(3)

    def convert(*orders):
        paths = [tmp_path / f"{index}.csv" for index in range(len(orders))]
        for path, order in zip(paths, orders, strict=True):
            rows = (f"d{step % 2},{','.join(map(str, row[order]))}\n" for step, row in enumerate(x))
            path.write_text(f"site,{','.join('abcd'[column] for column in order)}\n{''.join(rows)}")
        options = ["--window", "none", "--precision", "int8", "--by", "site", "--calibrate", *map(str, paths)]
        assert main(["convert", str(FIXTURES / "model.onnx"), "-o", str(tmp_path / "m.safetensors"), *options]) == 0
        return read_bundle(tmp_path / "m.safetensors")

    bundle = convert([0, 1, 2, 3], [3, 1, 0, 2])
    assert bundle.model.columns == tuple("abcd") and bundle.version == convert([0, 1, 2, 3], [0, 1, 2, 3]).version
    assert b"columns" not in bundle_bytes(bundle.model.with_columns(()))
