#!/usr/bin/env bash
# Installs a wheel beside a given torch, then runs the op tests and the demo away from the sources.
# usage: check_wheel.sh WHEEL TORCH_VERSION [pip options for torch]
set -euo pipefail
wheel=$(realpath "$1") version=$2
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv env
env/bin/pip install --quiet "torch==$version" "${@:3}"
env/bin/pip install --quiet "${wheel}[onnx]" pytest
env/bin/python -c 'import sys, torch; assert torch.__version__.split("+")[0] == sys.argv[1]' "$version"
env/bin/mmsparse doctor
cp -r "$root/tests" "$root/pyproject.toml" .
env/bin/python -m pytest -q tests/ops tests/sparse tests/nn
env/bin/python -c 'from mmsparse.export import ort_library; print(ort_library())'
env/bin/python -m pytest -q tests/export/test_ort_fuzz.py -k test_threads
env/bin/mmsparse demo
