#!/usr/bin/env bash
# Usage: create-venv.sh PYTHON FOLDER
set -euo pipefail
python=$1 folder=$2

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "Found $("$python" --version 2>&1); expected Python 3.11 or later. Name one: make PYTHON=python3.12" >&2
  exit 1
fi
# Debian and Ubuntu ship this part of Python as a package of its own.
if ! "$python" -c 'import ensurepip' 2>/dev/null; then
  package=$("$python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')
  if ! "$(dirname "$0")/apt-install.sh" "$package"; then
    echo "$python cannot create virtual environments. Install $package, or your system's equivalent." >&2
    exit 1
  fi
fi
"$python" -m venv "$folder"
