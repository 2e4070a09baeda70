"""The train and test commands."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from mmsparse.engine.config import RunConfig, load_config
from mmsparse.engine.evaluate import evaluate_checkpoint
from mmsparse.engine.overrides import parse_overrides
from mmsparse.engine.run import train
from mmsparse.engine.work_dir import RECORD_VERSION
from mmsparse.utils.files import atomic_write


def run_train(argv: Sequence[str] | None = None) -> int:
    parser = _parser("Trains the model of a config, evaluates it and saves checkpoints.")
    parser.add_argument("--work-dir", help="for checkpoints and logs (default: work_dirs/CONFIG)")
    parser.add_argument(
        "--max-steps", type=int, metavar="N", help="stop and save once N steps are done in all"
    )
    parser.add_argument("--resume", action="store_true", help="go on from the newest checkpoint")
    args = parser.parse_args(argv)

    def command() -> None:
        # The config.py that a run leaves in its folder belongs to that folder.
        left_by_run = args.config.name == "config.py" and args.resume
        default = args.config.parent if left_by_run else Path("work_dirs", args.config.stem)
        train(_config(args), args.work_dir or default, args.max_steps, args.resume)

    return _guarded(command, args.debug)


def run_test(argv: Sequence[str] | None = None) -> int:
    parser = _parser("Scores a checkpoint on the val_dataset of a config.")
    parser.add_argument("checkpoint", help="a .pth file that training saved")
    parser.add_argument("--work-dir", type=Path, help="also write metrics.json here")
    args = parser.parse_args(argv)

    def command() -> None:
        metrics = evaluate_checkpoint(_config(args), args.checkpoint)
        if args.work_dir:
            record = {"version": RECORD_VERSION, "checkpoint": args.checkpoint, "val": metrics}
            with atomic_write(args.work_dir.expanduser() / "metrics.json") as file:
                file.write(json.dumps(record, indent=1, default=float).encode())

    return _guarded(command, args.debug)


def run_demo(config: Path, argv: Sequence[str] | None = None) -> int:
    from mmsparse.engine.demo import demo  # only this command needs matplotlib

    parser = argparse.ArgumentParser(description="Trains a small detector on simulated scenes.")
    parser.set_defaults(config=config, data_root=None)
    _add_options(parser)
    parser.add_argument("--work-dir", type=Path, help="(default: a new one in work_dirs/)")
    args = parser.parse_args(argv)
    return _guarded(lambda: demo(_config(args), args.work_dir), args.debug)


def _guarded(command: Callable[[], None], debug: bool = False) -> int:
    """Runs `command` and gives an exit status, with faults that a user can mend as one message."""
    try:
        command()
    except KeyboardInterrupt as stop:
        print(f"stopped {stop}".strip(), file=sys.stderr)
        return 130
    except (
        FloatingPointError,
        ImportError,
        OSError,
        ValueError,
        torch.cuda.OutOfMemoryError,
    ) as error:
        if debug:
            raise
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("config", type=Path, help="a config file, such as those in configs/")
    parser.add_argument("--data-root", help="the dataset's folder")
    _add_options(parser)
    return parser


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="override config keys, as in epochs=10 optimizer.lr=0.001 'classes=[Car]'",
    )
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")


def _config(args: argparse.Namespace) -> RunConfig:
    overrides = parse_overrides(args.cfg_options)
    if args.data_root and overrides.setdefault("data_root", args.data_root) != args.data_root:
        raise ValueError("data_root is given twice, with different values")
    return load_config(args.config, overrides)
