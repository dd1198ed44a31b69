#!/usr/bin/env bash
# Usage: check-pipecat.sh PYTHON URL, a Python with uv and a server that has dtln and silero-vad.
# Installs qlstm-client and Pipecat beside a uvicorn that qlstm-serve would refuse, and runs the example's call.
# Pipecat is too large for CI.
set -euo pipefail
python=$1 url=$2
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$python" -m uv --quiet venv --python "$python" "$work/venv"
"$python" -m uv --quiet pip install --python "$work/venv" "$root/client[pipecat]" 'uvicorn==0.57.*'
"$python" -m uv --quiet pip list --python "$work/venv" | grep -E '^(pipecat|qlstm|uvicorn)'

sample=$root/service/qlstm/api/console/sample.wav
"$work/venv/bin/python" "$root/examples/pipecat_call.py" "$sample" "$work/clean.wav" --url "$url" | tee "$work/turns"
grep --quiet 'speech starts' "$work/turns"

# The plugins carry on without a server, so only the audio shows that one was used.
"$work/venv/bin/python" - "$sample" "$work/clean.wav" <<'PYTHON'
import sys

import numpy as np
import soundfile

noisy, clean = (np.percentile(np.abs(soundfile.read(path)[0]), 25) for path in sys.argv[1:])
assert clean < noisy / 2, f"the pauses have a level of {clean}; expected less than half of {noisy}"
PYTHON
echo "qlstm-client runs a Pipecat call."
