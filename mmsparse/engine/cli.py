"""Three of the commands, as functions that return the exit status."""

import sys
from collections.abc import Sequence
from pathlib import Path

from mmsparse.cli import run_command


def run_train(argv: Sequence[str] | None = None) -> int:
    return run_command("train", sys.argv[1:] if argv is None else argv)


def run_test(argv: Sequence[str] | None = None) -> int:
    return run_command("test", sys.argv[1:] if argv is None else argv)


def run_demo(config: Path, argv: Sequence[str] | None = None) -> int:
    return run_command("demo", sys.argv[1:] if argv is None else argv, config=config)
