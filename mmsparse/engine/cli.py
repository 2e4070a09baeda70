"""The commands that the scripts in tools/ run. Each returns the exit status."""

import sys
from collections.abc import Sequence
from pathlib import Path

from mmsparse.cli import run_command
from mmsparse.cli.errors import guarded
from mmsparse.cli.options import config_parser, overrides_of
from mmsparse.engine.config import load_config


def run_train(argv: Sequence[str] | None = None) -> int:
    return run_command("train", sys.argv[1:] if argv is None else argv)


def run_test(argv: Sequence[str] | None = None) -> int:
    return run_command("test", sys.argv[1:] if argv is None else argv)


def run_demo(config: Path, argv: Sequence[str] | None = None) -> int:
    from mmsparse.engine.demo import demo  # only this command needs matplotlib

    parser = config_parser("demo", "Trains a small detector on simulated scenes.")
    parser.prog = "demo.py"
    parser.add_argument("--work-dir", type=Path, help="(default: a new one in work_dirs/)")
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    args = parser.parse_args(argv)
    return guarded(lambda: demo(load_config(config, overrides_of(args)), args.work_dir), args.debug)
