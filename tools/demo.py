"""Trains a small detector on simulated LiDAR scenes, scores it and draws its detections."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # runs from a checkout, uninstalled
# Idle threads that spin slow training many times over on cores that anything else wants.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

from mmsparse.engine.cli import run_demo  # noqa: E402

if __name__ == "__main__":
    sys.exit(run_demo(ROOT / "configs" / "demo" / "second_simulated.py"))
