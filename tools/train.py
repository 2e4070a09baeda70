"""Trains the model of a config, evaluates it and saves checkpoints. See docs/training.md."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a checkout, uninstalled
# Idle threads that spin slow training many times over on cores that anything else wants.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

from mmsparse.engine.cli import run_train

if __name__ == "__main__":
    sys.exit(run_train())
