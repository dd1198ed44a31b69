"""Tables as loggers write them give the clean values, or an error that names the cause."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qlstm.cli import main
from qlstm.errors import InvalidInput
from qlstm.files import Inputs, parse_csv, split_columns

FIXTURES = Path(__file__).parents[1] / "fixtures" / "tables"
CLEAN = np.float32([[0.5, -1.25], [2, 30.5]])


def read(text, columns=None, size=2, encoding="utf-8"):
    return parse_csv(text.encode(encoding), Inputs(size), split_columns(columns))


@pytest.mark.parametrize(("separator", "mark"), [(",", "."), (";", ","), ("\t", "."), ("|", ".")])
@pytest.mark.parametrize(
    "time",
    [
        *("2024-01-31T08:00:00.250Z", "2024-01-31 08:00:00+01:00", "31.01.2024 08:00", "1/31/24 8:00 PM", "08:00:00"),
        *("31-Jan-2024", "31 January 2024", "Wed Jan 31 08:00:00 2024", "20240131T080000", "2024-01", "2024/01/31"),
    ],
)
def test_a_column_of_times_is_left_out_with_a_note(time, separator, mark):
    text = "when,a,b\nT,0.5,-1.25\nT,2,30.5\n".translate({ord(","): separator, ord("."): mark, ord("T"): time})
    table = read(text)
    np.testing.assert_array_equal(table.values, CLEAN)
    assert table.notes == [
        "left out column 1 ('when'), which holds dates or times",
        "the time is repeated on line 3; each row still runs as a step",
    ]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("a,b\n°C,%\n0.5,-1.25\n2,30.5\n", None),
        ("a,b\n1/min,-\n0.5,-1.25\n2,30.5\n", None),
        ("1. Kanal;2. Kanal\n[V];[V]\n0,5;-1,25\n2;30,5\n", None),
        ("2m temperature,10m wind\n0.5,-1.25\n2,30.5\n", None),
        ("Serial,1234\nStart,2024-01-31\n\ndate,time,a,b\n1.2.2024,8:00,0.5,-1.25\n1.2.2024,8:01,2,30.5\n", None),
        ("2024-01-31 08:00:00 0.5 -1.25\n2024-01-31 08:01:00 2 30.5\n", None),
        ("a,b,Timestamp\n0.5,-1.25,1706688000\n2,30.5,1706688060\n", None),
        ("site,b,a,remark\n,V,V,\nRoof,-1.25,0.5,\nYard,30.5,2,door open\n", "a,b"),
        ("site,b,a,remark\nRoof,-1.25,0.5,\nYard,30.5,2,door open\n", "3, b"),
        ("Roof;-1,25;0,5\nYard;30,5;2\n", "3,2"),
        ("Range,1,5\nn,a,b,c\n1,0.5,-1.25,NaN\n2,2,30.5,\n", "2,3"),
        ('n,"a, left",b\n1,0.5,-1.25\n2,2,30.5\n', '"a, left",b'),
        ("t,a,b\n,-,-\n08:00,0.5,-1.25\n08:01,2,30.5\n", None),
        ("Exported 2024-01-31\n0.5,-1.25\n2,30.5\n", None),
        ("B,A,c\n-1.25,0.5,7\n30.5,2,7\n", "a,b"),
        ("t,T,c\n-1.25,0.5,7\n30.5,2,7\n", "T,t"),
        ("# b a c\n-1.25 0.5 7\n30.5 2 7\n", "a,b"),
    ],
)
def test_headers_units_and_picked_columns(text, columns):
    np.testing.assert_array_equal(read(text, columns).values, CLEAN)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_names_are_found_in_any_encoding(encoding):
    table = read("Größe (€);°C\r\n-1,25;0,5\r\n30,5;2\r\n", "°C,Größe (€)", encoding=encoding)
    np.testing.assert_array_equal(table.values, CLEAN)


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("a,b,c,d\n1,2,3,4\n", None, "4 values; expected 2. Pick the model's inputs with --columns, from 'a', 'b'"),
        ("1.5,2,3,4\n", None, "4 values; expected 2. Pick the model's inputs with --columns"),
        ("t,a\n08:00,1.5\n", None, "1 values besides its date or time; expected 2"),
        ("time,a,b\n5,1,2\n4,1,2\n6,1,2\n", None, "3 values; expected 2"),
        ("t,a,b\n08:00,ERR,ERR\n08:01,1,2\n", None, "line 2, column 2 holds 'ERR'"),
        ("t,a,b\n08:00,1,2\nTotal,1,2\n", None, "line 3, column 1 holds 'Total'"),
        ("n,a,b\n1,1,2\nTotal,1,2\n", "a,b", "line 3 starts with 'Total'"),
        ("t,a,b\n08:00,1,2\nGesamt,1,2\n", "a,b", "line 3, column 1 holds 'Gesamt'"),
        ("t,a,b\n08:00,1,\n08:01,2,\n", None, "line 2, column 3 is empty"),
        ("a,b\n-,-\n1,2\n", None, "line 2, column 1 holds '-'"),
        ("a,b\n5 V,6 V\n1,2\n", None, "line 2, column 1 holds '5 V'"),
        ("n,a,b\n1,ERR,ERR\n2,1,2\n", "a,b", "line 2, column 2 holds 'ERR'"),
        ("a,b,c\n1,2,3\n", "a,x", "no column is named 'x'; expected one of 'a', 'b', 'c'"),
        ("a,b,c\n", "a,b", "no row of numbers"),
        ("a,a,b\n1,2,3\n", "a,b", "2 columns are named 'a'"),
        ("1,2,3\n", "a,b", "no header"),
        ("1,2,3\n", "0,1", "no column 0; expected a number from 1 to 3"),
        ("1,2,3\n", "1,4", "no column 4"),
        ("1,2,3\n", "1,2,3", "3 column(s) are picked; expected 2"),
        ("1,2,3\n", "1,,2", "expected names, or numbers from 1"),
        ("a,b,c\n1,2,3\n1,5,2,3\n4,5,6\n", "a,b", "line 3 has 4 values; expected 3"),
        ("a,b,c\n1,2,3\n2,3\n4,5,6\n", "1,2", "line 3 has 2 values; expected 3"),
        ("time a b\n2024-01-31 08:00 1 2\n", "a,b", "line 2 has 4 values; expected 3"),
        (",0,1\n0,0.5,1.5\n", "3,2", "may be a header"),
    ],
)
def test_a_refusal_blames_the_real_cause(text, columns, message):
    with pytest.raises(InvalidInput) as raised:
        read(text, columns)
    assert message in str(raised.value)
    assert "decimals" not in str(raised.value)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=8, max_size=8),
    st.permutations(range(4)),
    st.sampled_from(",\t|"),
    st.booleans(),
)
def test_any_order_of_columns_reads_back_exactly(numbers, order, separator, by_name):
    values = np.float32(numbers).reshape(2, 4)
    rows = [["when", *"abcd"], *(["31 Jan 2024 08:00", *map(str, row)] for row in values)]
    columns = ",".join("abcd"[index] if by_name else str(index + 2) for index in order[:3])
    table = read("\n".join(map(separator.join, rows)), columns, size=3)
    np.testing.assert_array_equal(table.values, values[:, order[:3]])


@pytest.mark.parametrize("name", ["stamp.csv", "units.csv", "cp1252.csv", "utf16.csv"])
def test_run_prints_the_frameworks_answer_and_nothing_else(tmp_path, capsys, name):
    bundle = str(tmp_path / "model.safetensors")
    assert main(["convert", str(FIXTURES / "model.onnx"), "--window", "none", "-o", bundle]) == 0
    capsys.readouterr()
    assert main(["run", bundle, str(FIXTURES / name)]) == 0
    printed, expected = capsys.readouterr(), np.load(FIXTURES / "expected.npz")["y"]
    np.testing.assert_allclose(np.loadtxt(printed.out.splitlines(), delimiter=",", ndmin=2), expected, atol=1e-5)
    assert ("left out column 1 ('time')" in printed.err) == (name == "stamp.csv")
