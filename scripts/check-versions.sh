#!/usr/bin/env bash
# Usage: check-versions.sh PYTHON lowest|newest, a Python with uv.
# Installs qlstm in a new environment, and runs the tests that lean most on other people's packages:
#   lowest   has the lowest version that pyproject.toml allows of each dependency.
#   newest   has Python 3.13 and the pinned versions, and its servers have two workers.
set -euo pipefail
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1") kind=$2
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

uv() { "$python" -m uv --quiet "$@"; }
install() { uv pip install --python "$work/venv" "$@"; }
# The tools of the tests keep their pinned versions.
tools=$(grep -E '^(hypothesis|psutil|pytest|tritonclient)==' requirements/dev.txt | sed 's/^tritonclient/&[http]/')
tests=(
  tests/api/test_{http,http_wire,stream,tls,uploads,v2}.py
  tests/cli/test_settings.py
  tests/client/test_client{,_proxies}.py
  tests/convert/test_onnx_graphs.py
  tests/files
  tests/model
  tests/sessions/test_store_backends.py
)

case $kind in
lowest)
  uv venv --python "$python" "$work/venv"
  uv pip compile --python "$work/venv" --resolution lowest-direct pyproject.toml -o "$work/pins.txt"
  ;;
newest)
  # A version manager may leave a python3.13 on PATH that does not run.
  if ! newest=$(python3.13 -c 'import sys; print(sys.executable)' 2>/dev/null); then
    if ! command -v micromamba >/dev/null; then
      echo "Found neither python3.13 nor micromamba, which could install it; expected one of them on PATH." >&2
      exit 1
    fi
    micromamba create --quiet --yes --prefix "$work/python" --override-channels --channel conda-forge python=3.13
    newest=$work/python/bin/python3.13
  fi
  uv venv --python "$newest" "$work/venv"
  cp requirements/run.txt "$work/pins.txt"
  export QLSTM_WORKERS=2
  ;;
*)
  echo "Found '$kind'; expected lowest or newest." >&2
  exit 1
  ;;
esac

install --requirements "$work/pins.txt" --requirements <(echo "$tools")
install --no-deps --editable .
"$work/venv/bin/python" scripts/use_installed.py
"$work/venv/bin/pytest" -q -p no:cacheprovider -m "not slow" "${tests[@]}"
