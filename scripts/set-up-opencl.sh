#!/usr/bin/env bash
# Usage: set-up-opencl.sh PYTHON, the Python of a virtual environment that holds qlstm.
# Makes sure that some OpenCL device can build a kernel. qlstm brings PoCL in a wheel, but only for x86-64, and that
# one's compiler does not know the newest processors. Where no device works, this installs the system's PoCL.
set -euo pipefail
qlstm=$(dirname "$1")/qlstm

if ! "$qlstm" devices >/dev/null 2>&1; then
  echo "No OpenCL device works yet. Trying the system's PoCL, which runs kernels on the CPU."
  "$(dirname "$0")/apt-install.sh" pocl-opencl-icd binutils || true
  "$qlstm" devices # If it still fails, it says what to install.
fi
