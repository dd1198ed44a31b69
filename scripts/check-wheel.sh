#!/usr/bin/env bash
# Usage: check-wheel.sh PYTHON, a Python with pip and setuptools.
# A subpackage or data file that pyproject.toml does not list drops out of the wheel silently, and an editable install
# hides that. So build the wheel, install it alone in a new environment, and use it from outside the checkout.
# Then do the same with an install from git. qlstm-client, in an environment of its own, calls each server.
set -euo pipefail
python=$1
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# Build from a copy of the tracked files, so that nothing left by an earlier build gets in.
mkdir "$work/source"
git -C "$root" ls-files -z | tar -C "$root" --null -T - -cf - | tar -C "$work/source" -xf -
git -C "$work/source" init --quiet
git -C "$work/source" add --all --force
git -C "$work/source" -c user.name=check -c user.email=check@localhost commit --quiet --message "The tracked files"
touch "$work/source/models/local.safetensors" # Must stay out of the wheel.
"$python" -m pip wheel --no-deps --no-build-isolation --wheel-dir "$work" "$work/source"

# The environments have no pip of their own, like those that uv makes.
"$python" -m venv --without-pip "$work/server"
"$python" -m venv --without-pip "$work/client"
pip_in() { "$python" -m pip --python "$work/$1" "${@:2}"; }
install_in() { pip_in "$1" install --no-compile --constraint "$root/requirements/run.txt" "${@:2}"; }

install_in client "qlstm-client @ git+file://$work/source#subdirectory=client"

check_server() {
  installed=$(echo "$work"/server/lib/python*/site-packages/qlstm)
  diff --recursive --exclude kernels "$work/source/service/qlstm" "$installed"
  diff --recursive "$work/source/kernels" "$installed/kernels"
  test -z "$(find "$installed" -name "*.safetensors")"
  (cd "$work" && server/bin/python "$root/scripts/use_installed.py" "$work/client/bin/python")
}

install_in server "$work"/qlstm_serve-*.whl
check_server
pip_in server uninstall --yes qlstm-serve
rm -rf "$installed"

# The client then goes over the server's files and its command, which must go on working.
install_in server "git+file://$work/source"
"$python" -m pip wheel --no-deps --no-build-isolation --wheel-dir "$work" "$work/source/client"
install_in server "$work"/qlstm_client-*.whl
check_server
echo "The wheel and an install from git hold every source file, and serve the demo to qlstm-client."
