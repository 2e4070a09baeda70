"""`mmsparse run`: Python, with the faces installed in it and in every interpreter it starts."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from mmsparse.compat.aliases import KEEP_VARIABLE, LIST_VARIABLE


def main(arguments: Sequence[str]) -> int:
    """Runs a script for spconv, MinkowskiEngine, mmcv's 3D ops and the like on mmsparse."""
    parser = argparse.ArgumentParser(
        "mmsparse run",
        usage="%(prog)s [--list] [--keep NAMES] (SCRIPT | -m MODULE) [ARGS ...]",
        description=main.__doc__,
        epilog="The arguments go to Python as they are.",
    )
    parser.add_argument("--list", action="store_true", help="name each module as it is replaced")
    parser.add_argument("--keep", metavar="NAMES", help="packages to leave alone, as spconv,mmcv")
    environment = dict(os.environ)
    while arguments and arguments[0].partition("=")[0] in ("--list", "--keep"):
        words = 2 if arguments[0] == "--keep" else 1
        option, arguments = parser.parse_args(arguments[:words]), arguments[words:]
        environment |= {LIST_VARIABLE: "1"} if option.list else {KEEP_VARIABLE: option.keep}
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
