"""`mmsparse run`: Python, with the faces installed in it and in every interpreter it starts."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path


def main(arguments: Sequence[str]) -> int:
    """Runs a script that imports spconv, MinkowskiEngine or pointops on mmsparse."""
    parser = argparse.ArgumentParser(
        "mmsparse run",
        usage="%(prog)s (SCRIPT | -m MODULE) [ARGS ...]",
        description=main.__doc__,
        epilog="The arguments go to Python as they are.",
    )
    if not arguments:
        parser.error("name a script to run")
    if arguments[0] in ("-h", "--help"):
        parser.print_help()
        return 0
    paths = [
        str(Path(__file__).resolve().parents[1] / "compat" / "_startup"),
        os.environ.get("PYTHONPATH"),
    ]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    # In place of this process, so that signals and the exit status need no passing on.
    os.execve(sys.executable, [sys.executable, *arguments], environment)
