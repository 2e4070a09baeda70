"""Trains the model of a config, evaluates it and saves checkpoints. See docs/training.md."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a checkout, uninstalled

from mmsparse.engine.cli import run_train

if __name__ == "__main__":
    sys.exit(run_train())
