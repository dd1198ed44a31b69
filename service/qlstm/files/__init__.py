"""The files of steps that `qlstm run` and calibration read, and the output that `qlstm run` writes."""

from qlstm.files.columns import split_columns
from qlstm.files.inputs import (
    Recording,
    checked_steps,
    parse_csv,
    read_input,
    read_recording,
    read_streams,
    takes_samples,
)
from qlstm.files.outputs import check_output, is_wav, write_csv, write_output, write_ports, write_wav
from qlstm.files.table import Inputs

__all__ = [
    "Inputs",
    "Recording",
    "check_output",
    "checked_steps",
    "is_wav",
    "parse_csv",
    "read_input",
    "read_recording",
    "read_streams",
    "split_columns",
    "takes_samples",
    "write_csv",
    "write_output",
    "write_ports",
    "write_wav",
]
