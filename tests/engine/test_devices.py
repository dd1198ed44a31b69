import os
import subprocess
import sys

import pytest

from qlstm.engine import discovery, open_device
from qlstm.errors import DeviceError


def test_an_unknown_device_or_family_lists_the_known_ones(device):
    with pytest.raises(DeviceError, match="expected one of 0: "):
        open_device("no such device")
    with pytest.raises(DeviceError, match=r"expected .*portable"):
        open_device(None, "abacus")


def test_a_device_can_be_chosen_by_kind_or_index(device):
    assert open_device(device.info.kind.upper()).info == device.info
    assert open_device(str(device.info.index)).info == device.info


@pytest.mark.parametrize(
    ("manager", "ending"),
    [
        ("apt-get", "`sudo apt-get install pocl-opencl-icd binutils`"),
        ("dnf", "`sudo dnf install pocl binutils`"),
        ("unknown", "PoCL to run on the CPU"),
    ],
)
def test_without_opencl_the_message_gives_this_systems_command(tmp_path, manager, ending):
    (tmp_path / manager).touch(0o755)
    hidden = os.environ | {"OCL_ICD_VENDORS": str(tmp_path / "none.icd"), "PATH": str(tmp_path)}
    run = subprocess.run([sys.executable, "-m", "qlstm", "devices"], env=hidden, capture_output=True, text=True)
    assert run.stderr.startswith("qlstm: found no OpenCL device")
    assert ending in run.stderr


def test_importing_the_package_loads_no_opencl():
    script = "import sys, qlstm; print('pyopencl' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip() == "False"


@pytest.mark.parametrize("cuda", [False, True])
def test_pocls_drivers_are_named_only_where_that_hides_no_gpu(cuda, monkeypatch, device):
    def load(name):
        assert name == "libcuda.so.1"
        if not cuda:
            raise OSError(name)

    monkeypatch.setattr(discovery.ctypes, "CDLL", load)
    monkeypatch.setattr(os, "environ", {})
    discovery.list_devices()
    assert ("POCL_DEVICES" in os.environ) != cuda
