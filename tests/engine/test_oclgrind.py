import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(shutil.which("oclgrind") is None, reason="Oclgrind is not installed")
@pytest.mark.slow
def test_portable_kernels_have_no_race_or_stray_access(tmp_path):
    # pyopencl's wheel brings its own loader, which finds the simulator as a driver.
    driver = next(Path(shutil.which("oclgrind")).resolve().parents[1].glob("lib*/**/liboclgrind-rt-icd.so"))
    (tmp_path / "oclgrind.icd").write_text(f"{driver}\n")
    log = tmp_path / "findings.txt"
    settings = {"OCL_ICD_VENDORS": str(tmp_path), "OCLGRIND_DATA_RACES": "1", "OCLGRIND_LOG": str(log)}
    script = Path(__file__).parents[1] / "support/oclgrind_run.py"
    run = subprocess.run(
        [sys.executable, script], env=os.environ | settings | {"PYOPENCL_NO_CACHE": "1"}, capture_output=True, text=True
    )
    assert run.stdout.strip() == "matched", run.stderr[-3000:]
    assert log.read_text() == ""
