"""The files of steps that `qlstm run` and calibration read, and the output that `qlstm run` writes."""

from qlstm.files.columns import split_columns
from qlstm.files.inputs import (
    Recording,
    check_rate,
    checked_steps,
    measure_wav,
    parse_csv,
    parse_wav,
    read_input,
    read_recording,
    read_streams,
    takes_samples,
)
from qlstm.files.outputs import check_output, encode_wav, is_wav, write_csv, write_output, write_ports, write_wav
from qlstm.files.wav import TooMuchSound

__all__ = [
    "Recording",
    "TooMuchSound",
    "check_output",
    "check_rate",
    "checked_steps",
    "encode_wav",
    "is_wav",
    "measure_wav",
    "parse_csv",
    "parse_wav",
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
