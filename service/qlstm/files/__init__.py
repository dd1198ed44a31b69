"""The files of steps that `qlstm run` and calibration read, and the output that `qlstm run` writes."""

from qlstm.files.inputs import checked_steps, parse_csv, read_input, read_streams
from qlstm.files.outputs import check_output, write_csv, write_output

__all__ = ["check_output", "checked_steps", "parse_csv", "read_input", "read_streams", "write_csv", "write_output"]
