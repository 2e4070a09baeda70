#!/usr/bin/env bash
# Makes .venv, installs the dependencies and builds mmsparse. It repeats only what has changed.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! .venv/bin/python -m pip --version > /dev/null 2>&1; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 10) and "mmsparse needs Python 3.10 or later: set PYTHON")'
    "${PYTHON:-python3}" -m venv --clear .venv
fi
wanted=$(cat requirements/*.txt pyproject.toml | cksum)
installed=$(cat .venv/installed 2> /dev/null || true)
if [[ $wanted != "$installed" ]]; then
    echo "Installing dependencies into .venv"
    .venv/bin/python -m pip install --quiet -r requirements/dev.txt
fi

# CUDA kernels take minutes to compile, and are of no use without a GPU.
if [[ -z ${MMSPARSE_CUDA:-} ]] && ! .venv/bin/python -c 'import torch; exit(not torch.cuda.is_available())'; then
    export MMSPARSE_CUDA=0
fi
echo "Building the kernels"
.venv/bin/python setup.py --quiet build_ext --inplace
if [[ $wanted != "$installed" ]]; then
    .venv/bin/python -m pip install --quiet --no-build-isolation --no-deps -e .
    echo "$wanted" > .venv/installed
fi
