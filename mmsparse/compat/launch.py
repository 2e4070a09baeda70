"""`mmsparse run`: Python, with the faces installed in it and in every interpreter it starts."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path


def run(arguments: Sequence[str]) -> int:
    """Runs a script that imports spconv, MinkowskiEngine or pointops on mmsparse."""
    parser = argparse.ArgumentParser(
        "mmsparse run",
        usage="%(prog)s (SCRIPT | -m MODULE) [ARGS ...]",
        description=run.__doc__,
        epilog="The arguments go to Python as they are.",
    )
    if not arguments:
        parser.error("name a script to run")
    if arguments[0] in ("-h", "--help"):
        parser.print_help()
        return 0
    paths = [str(Path(__file__).resolve().with_name("_startup")), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [sys.executable, *arguments]
    if os.name != "posix":
        return subprocess.call(command, env=environment)
    # In place of this process, so that signals and the exit status need no passing on.
    os.execve(sys.executable, command, environment)
