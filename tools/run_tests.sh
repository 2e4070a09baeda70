#!/usr/bin/env bash
# Sets everything up, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
bash tools/setup_env.sh
export PATH=$PWD/.venv/bin:$PATH  # for cmake
unset PYTHONDONTWRITEBYTECODE  # the tests start many processes, which would each compile mmsparse
# Idle threads that spin slow the tests many times over on cores that anything else wants.
OMP_WAIT_POLICY=${OMP_WAIT_POLICY:-PASSIVE} exec .venv/bin/python -m pytest -q \
    --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
