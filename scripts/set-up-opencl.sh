#!/usr/bin/env bash
# Usage: set-up-opencl.sh PYTHON, the Python of a virtual environment that holds qlstm.
# Makes sure that some OpenCL device can build a kernel, changing as little as it can: a driver that is there already,
# then PoCL from a wheel, which needs no root, then the system's PoCL.
set -euo pipefail
python=$1
scripts=$(dirname "$0")

pip() { "$python" -m pip --quiet --disable-pip-version-check "$@"; }
stop_if_working() {
  if report=$("$(dirname "$python")/qlstm" devices 2>&1); then
    echo "$report"
    exit 0
  fi
}

stop_if_working

echo "No OpenCL device works yet. Trying PoCL, which runs kernels on the CPU."
if pip install -r "$scripts/../requirements/pocl.txt"; then
  stop_if_working
  # Its compiler does not know newer processors. Left in place, it would be listed as a device that cannot work.
  pip uninstall --yes pocl-binary-distribution
fi

if "$scripts/apt-install.sh" pocl-opencl-icd; then
  stop_if_working
fi

cat >&2 <<TEXT
$report

No OpenCL device can build a kernel. Install your GPU's OpenCL driver, or PoCL for the CPU, and try again:
  Debian, Ubuntu   sudo apt-get install pocl-opencl-icd
  Fedora           sudo dnf install pocl
  Arch             sudo pacman -S pocl
TEXT
exit 1
