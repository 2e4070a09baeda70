"""The `mmsparse` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from . import __version__
from .cli import run_command

# Each is a module of `cli`, imported only when it is asked for.
_COMMANDS = {
    "demo": "train a small detector on simulated scans, and draw what it finds",
    "extract": "write every Nth cloud of a recording as a folder to label",
    "init": "inspect a folder of labelled clouds, and write a config for it",
    "train": "train the model of a config",
    "test": "score a checkpoint",
    "predict": "find boxes or point labels in clouds",
    "score-tracks": "score tracks against labels that have ids",
    "show": "draw a cloud with its boxes or labels",
    "export": "write a trained model as a torch.export or ONNX file",
    "convert": "turn a checkpoint of mmdetection3d, OpenPCDet or Pointcept into one of ours",
    "ops": "list the registered ops and layers",
    "doctor": "check the installation",
    "run": "run a script that imports spconv, MinkowskiEngine or pointops on mmsparse",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        "mmsparse", epilog="Each command has --help. Add --debug for the traceback of an error."
    )
    parser.add_argument("--version", action="version", version=f"mmsparse {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    if not argv:
        parser.exit(2, parser.format_help())
    name = parser.parse_args(argv[:1]).command
    if name == "run":  # the script's arguments and environment are its own
        return import_module("mmsparse.cli.run").main(argv[1:])
    # Idle threads that spin slow training many times over on cores that anything else wants.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    return run_command(name, argv[1:])


if __name__ == "__main__":
    sys.exit(main())
