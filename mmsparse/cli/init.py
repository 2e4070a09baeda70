"""Inspects a folder of labelled clouds, and writes a config that trains on it and a preview."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from mmsparse.autoconfig.architectures import DETECTORS, SEGMENTORS, SIZES
from mmsparse.cli.options import add_bin_width, add_box_conventions, command_parser


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("init", __doc__)
    add = parser.add_argument
    add("folder", type=Path, help="clouds, with their boxes or point labels")
    add("--out", "-o", type=Path, metavar="CONFIG.py", help="(default: the folder's name, here)")
    add("--task", choices=["detection", "segmentation"], help="(default: by the labels there)")
    add(
        "--model",
        type=str.lower,
        choices=DETECTORS + SEGMENTORS,
        metavar="NAME",
        help="%(choices)s",
    )
    add("--size", choices=SIZES, help="of the model: for a CPU (the default), or for a GPU")
    add("--label-field", metavar="NAME", help="the field of the clouds that has the point labels")
    add_box_conventions(parser)
    add("--from", dest="checkpoint", type=Path, metavar="CHECKPOINT", help="to fine-tune")
    add(
        "--sweeps",
        type=int,
        metavar="N",
        help="earlier clouds to join (default: as in --from, or 0)",
    )
    add("--poses", choices=["none"], help="for the sweeps of a sensor that stands still")
    add("--force", action="store_true", help="replace the config even if you have edited it")
    add("--list", action="store_true", help="name every file that is not used, with the reason")
    add_bin_width(parser)
    return parser


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)

    from mmsparse.autoconfig.folder_config import write_folder_config

    path, preview, report = write_folder_config(
        args.folder,
        args.out,
        task=args.task,
        label_field=args.label_field,
        box_z=args.box_z,
        yaw_unit=args.yaw_unit,
        bin_width=args.bin_width,
        checkpoint=args.checkpoint,
        sweeps=args.sweeps,
        poses=args.poses,
        model=args.model,
        size=args.size,
        force=args.force,
        list_all=args.list,
    )
    checkpoint = Path("work_dirs", path.stem, "latest.pth")
    print(
        f"{report}\n\nWrote {path}. Check in {preview} that the labels fit, then:\n"
        f"  mmsparse train {shlex.quote(str(path))}\n"
        f"  mmsparse predict {shlex.quote(str(checkpoint))} CLOUD..."
    )
    return 0
