"""Changes a model's precision. docs/quantize.md says what each precision does to each layer."""

from qlstm.convert.quantize.calibration import Ranges, calibrate
from qlstm.convert.quantize.precisions import PRECISIONS, check_source, quantize

__all__ = ["PRECISIONS", "Ranges", "calibrate", "check_source", "quantize"]
