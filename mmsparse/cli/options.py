"""The options of the commands that read a config."""

import argparse
from typing import Any


def config_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"mmsparse {name}",
        description=description,
        epilog="Add --debug for the traceback of an error.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="override config keys, as in epochs=10 optimizer.lr=0.001 'classes=[Car]'",
    )
    return parser


def overrides_of(args: argparse.Namespace) -> dict[str, Any]:
    from mmsparse.engine.overrides import parse_overrides

    overrides, root = parse_overrides(args.cfg_options), getattr(args, "data_root", None)
    if root and overrides.setdefault("data_root", root) != root:
        raise ValueError("data_root is given twice, with different values")
    return overrides
