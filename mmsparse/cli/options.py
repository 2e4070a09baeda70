"""The options that several commands share."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

LABELLING_TOOLS = ("labelcloud", "sustech", "supervisely", "cvat")


def command_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        f"mmsparse {name}",
        description=description,
        epilog="Add --debug for the traceback of an error.",
        allow_abbrev=False,
    )


def config_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = command_parser(name, description)
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="override config keys, as in epochs=10 optimizer.lr=0.001 'classes=[Car]'",
    )
    return parser


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        help="what a GPU computes in (default: the type that the model was trained in)",
    )


def add_bin_width(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bin-width", type=int, metavar="N", help="how many values a point has in a .bin scan"
    )


def add_box_conventions(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--box-z",
        type=lambda word: word.replace("center", "centre"),
        choices=["bottom", "centre"],
        help="of boxes in plain text",
    )
    parser.add_argument("--yaw-unit", choices=["radians", "degrees"], help="of boxes in plain text")


def add_topic(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--topic", help="of the clouds, in a recording that has several")


def add_poses(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--poses",
        metavar="SOURCE",
        help="a file, a topic of odometry, a frame of /tf that stands still, or none "
        "(default: those of the recording or folder)",
    )


def overrides_of(args: argparse.Namespace) -> dict[str, Any]:
    from mmsparse.config.overrides import parse_overrides

    overrides = parse_overrides(args.cfg_options)
    for key in ("data_root", "load_from"):
        value = getattr(args, key, None)
        if value and overrides.setdefault(key, value) != value:
            raise ValueError(f"{key} is given twice, with different values")
    return overrides


def check_output(output: Path, inputs: Sequence[Path], force: bool) -> None:
    """Raises unless `output` is new, or --force may replace it."""
    target = Path(os.path.realpath(output))  # `missing/../a` does not exist until it is written
    if not target.exists():
        return
    if any(path.exists() and target.samefile(path) for path in inputs):
        raise ValueError(f"{output} is an input; write the result to another file")
    if target.is_dir():
        raise IsADirectoryError(f"{output} is a folder; name the file to write")
    if not force:
        raise FileExistsError(f"{output} exists: choose another name, or add --force")
