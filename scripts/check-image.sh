#!/usr/bin/env bash
# Usage: check-image.sh IMAGE, an image that buildah holds. Needs root, but no container engine.
# Serves the demo as the image's user, takes a step, kills the server, and takes the next step from the saved state.
set -euo pipefail
export BUILDAH_ISOLATION=chroot
container=$(buildah from --pull-never "$1")
trap 'buildah rm "$container" >/dev/null' EXIT

read -r -d '' check <<'TEXT' || true
set -eu
[ "$(id -u)" != 0 ]
qlstm devices
start() {
  qlstm serve --demo &
  server=$!
  until curl --fail --silent "http://127.0.0.1:$QLSTM_PORT/healthz"; do kill -0 $server && sleep 1 || exit 1; done
}
step() {
  python - "$1" <<'PYTHON'
import os, sys, httpx
with httpx.Client(base_url=f"http://127.0.0.1:{os.environ['QLSTM_PORT']}/v1/sessions") as client:
    client.put("/check", json={"model": "silero-vad"}).raise_for_status()
    print(client.post("/check/step", json={"input": [0.0] * 512, "step": int(sys.argv[1])}).raise_for_status().text)
PYTHON
}
trap 'kill -9 $server 2>/dev/null || true' EXIT
start
step 0
kill -9 $server
wait $server || true
start
step 1
kill $server
wait $server
TEXT

# A chroot shares the host's network, so the server stays on loopback.
buildah run --env QLSTM_HOST=127.0.0.1 --env QLSTM_PORT="${QLSTM_PORT:-8765}" "$container" -- sh -c "$check"
echo "The image answers a step, and keeps its session through a kill."
