"""The `mmsparse` command."""

import argparse
import sys
from collections.abc import Callable, Sequence

from . import __version__
from .compat.launch import run

# Each takes the arguments after its name, and returns the exit status.
_COMMANDS: dict[str, Callable[[Sequence[str]], int]] = {"run": run}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("mmsparse")
    parser.add_argument("--version", action="version", version=f"mmsparse {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        commands.add_parser(name, help=command.__doc__)
    return _COMMANDS[parser.parse_args(argv[:1]).command](argv[1:])


if __name__ == "__main__":
    sys.exit(main())
