"""Calling the nuScenes devkit. It runs as another process, so it may have another NumPy."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# Not a config key: a config can come out of a checkpoint, and must not name a program to run.
PYTHON_VARIABLE = "MMSPARSE_NUSCENES_PYTHON"
_EVALUATOR = "nuscenes.eval.detection.evaluate"


def devkit_python() -> str:
    chosen = os.path.expanduser(os.environ.get(PYTHON_VARIABLE) or sys.executable)
    if not (found := shutil.which(chosen)):
        raise FileNotFoundError(f"{PYTHON_VARIABLE} is {chosen}, which is not a program")
    return os.path.abspath(found)


def _run(*arguments: str | Path) -> str | None:
    """The last line of what went wrong, if anything did."""
    with tempfile.TemporaryDirectory() as empty:  # where no file can shadow the devkit
        done = subprocess.run(
            [devkit_python(), *arguments],
            cwd=empty,
            env=os.environ | {"MPLBACKEND": "Agg"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
    lines = done.stderr.strip().splitlines() if done.returncode > 0 else []
    return (lines or [f"exit status {done.returncode}"])[-1] if done.returncode else None


def check_devkit() -> None:
    if fault := _run("-c", f"import {_EVALUATOR}"):
        raise ImportError(
            f"nuScenes is scored by its devkit, which {devkit_python()} cannot import ({fault}). "
            "Run `pip install nuscenes-devkit`. It needs NumPy 1, so you may prefer to install it "
            f"in another environment and set {PYTHON_VARIABLE} to that one's python. To do "
            "without scores, set val_dataset=None, or metric.score=False and metric.result_dir."
        )


def devkit_summary(results: Path, tables: Path, split: str) -> dict[str, Any]:
    """The devkit's `metrics_summary.json`, which it writes beside the results file."""
    options = {
        "output_dir": results.parent,
        "dataroot": tables.parent,
        "version": tables.name,
        "eval_set": split,
        **dict.fromkeys(("plot_examples", "render_curves", "verbose"), 0),
    }
    if fault := _run("-m", _EVALUATOR, results, *(f"--{k}={v}" for k, v in options.items())):
        raise ValueError(f"the nuScenes devkit failed: {fault}")
    return json.loads((results.parent / "metrics_summary.json").read_text())
