"""The subcommands of `mmsparse`. Each module has `main(argv) -> int`."""

from collections.abc import Sequence
from importlib import import_module

from mmsparse.cli.errors import guarded


def run_command(name: str, arguments: Sequence[str]) -> int:
    rest = [argument for argument in arguments if argument != "--debug"]
    module = f"mmsparse.cli.{name.replace('-', '_')}"
    return guarded(lambda: import_module(module).main(rest), "--debug" in arguments)
