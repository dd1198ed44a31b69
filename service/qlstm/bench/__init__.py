"""The load generator behind `qlstm bench`. docs/bench.md describes what it measures."""

from qlstm.bench.load import Load
from qlstm.bench.report import Report
from qlstm.bench.runner import measure

__all__ = ["Load", "Report", "measure"]
