#!/usr/bin/env bash
# Usage: check-wheel.sh PYTHON, a Python with pip and setuptools.
# A subpackage or data file that pyproject.toml does not list drops out of the wheel silently, and an editable install
# hides that. So build the wheel, install it alone in a new environment, and use it from outside the checkout.
# Then do the same with an install from git.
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
"$python" -m venv "$work/venv"

cd "$work"
for requirement in "$(echo qlstm_serve-*.whl)[convert]" "qlstm-serve[convert] @ git+file://$work/source"; do
    venv/bin/pip install --no-compile --constraint "$root/requirements/run.txt" "$requirement"
    installed=$(echo venv/lib/python*/site-packages/qlstm)
    diff --recursive --exclude kernels source/service/qlstm "$installed"
    diff --recursive source/kernels "$installed/kernels"
    test -z "$(find "$installed" -name "*.safetensors")"

    "$root/scripts/set-up-opencl.sh" venv/bin/python
    venv/bin/python "$root/scripts/use_installed.py"
    venv/bin/pip uninstall --yes qlstm-serve
    rm -rf "$installed"
done
echo "The wheel and an install from git hold every source file, and run."
