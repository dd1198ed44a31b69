#!/usr/bin/env bash
# Install Debian or Ubuntu packages, through sudo unless run as root. Fails on a system without apt-get.
set -euo pipefail

command -v apt-get >/dev/null || exit 1
as_root=()
[ "$(id -u)" = 0 ] || as_root=(sudo)

echo "Installing with apt-get: $*"
# One unreachable source fails the update, though the packages may come from another.
"${as_root[@]}" apt-get update -qq || true
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@"
