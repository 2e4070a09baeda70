#!/usr/bin/env bash
# Sets everything up, then trains and scores a small detector on simulated scenes.
set -euo pipefail
cd "$(dirname "$0")/.."
bash tools/setup_env.sh
exec .venv/bin/python tools/demo.py "$@"
