"""`mmsparse run`: Python, with the faces installed in it and in every interpreter it starts."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from mmsparse.compat.aliases import LIST_VARIABLE


def main(arguments: Sequence[str]) -> int:
    """Runs a script that imports spconv, MinkowskiEngine or pointops on mmsparse."""
    parser = argparse.ArgumentParser(
        "mmsparse run",
        usage="%(prog)s [--list] (SCRIPT | -m MODULE) [ARGS ...]",
        description=main.__doc__,
        epilog="The arguments go to Python as they are.",
    )
    parser.add_argument("--list", action="store_true", help="name each module as it is replaced")
    environment = dict(os.environ)
    if arguments and arguments[0] == "--list":
        arguments, environment[LIST_VARIABLE] = arguments[1:], "1"
    if not arguments:
        parser.error("name a script to run")
    if arguments[0] in ("-h", "--help"):
        parser.print_help()
        return 0
    paths = [
        str(Path(__file__).resolve().parents[1] / "compat" / "_startup"),
        os.environ.get("PYTHONPATH"),
    ]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # In place of this process, so that signals and the exit status need no passing on.
    os.execve(sys.executable, [sys.executable, *arguments], environment)
