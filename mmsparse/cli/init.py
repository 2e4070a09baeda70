"""Inspects a folder of labelled clouds, and writes a config that trains on it and a preview."""

import argparse
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mmsparse.cli.options import command_parser


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("init", __doc__)
    add = parser.add_argument
    add("folder", type=Path, help="clouds, with their boxes or point labels")
    add("--out", "-o", type=Path, metavar="CONFIG.py", help="(default: the folder's name, here)")
    add("--task", choices=["detection", "segmentation"], help="(default: by the labels there)")
    add("--label-field", metavar="NAME", help="the field of the clouds that has the point labels")
    add("--box-z", choices=["bottom", "centre", "center"], default="bottom", help="of your boxes")
    add("--yaw-unit", choices=["radians", "degrees"], default="radians", help="of your boxes")
    add("--force", action="store_true", help="replace the config even if you have edited it")
    return parser


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)

    from mmsparse.autoconfig import detection, segmentation, text
    from mmsparse.autoconfig.survey import choose_reader
    from mmsparse.datasets.folder.layout import find_layout
    from mmsparse.visualization import draw_cloud

    layout = find_layout(args.folder)
    name = re.sub(r"[^\w-]+", "_", layout.root.resolve().name).strip("_-") or "clouds"
    path = (args.out or Path(f"{name}.py")).expanduser()
    if path.suffix != ".py" or path.is_dir():
        raise ValueError(f"--out must be the name of a .py file, not {path}")
    if not args.force:
        text.check_replaceable(path)

    reader = choose_reader(layout, args.task, args.label_field)
    reader = replace(reader, box_z=args.box_z.replace("center", "centre"), yaw_unit=args.yaw_unit)
    proposal = (detection if reader.task == "detection" else segmentation).propose(layout, reader)
    text.save_config(path, proposal.text)
    preview = path.with_name(f"{path.stem}_preview.png")
    draw_cloud(preview, **proposal.preview)

    checkpoint = Path("work_dirs", path.stem, "latest.pth")
    print(
        f"{proposal.report}\n\nWrote {path}. Check in {preview} that the labels fit, then:\n"
        f"  mmsparse train {shlex.quote(str(path))}\n"
        f"  mmsparse predict {shlex.quote(str(checkpoint))} CLOUD..."
    )
    return 0
