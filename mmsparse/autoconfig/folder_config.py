"""What `mmsparse init` does, from the folder to the files that it writes."""

import re
from dataclasses import replace
from pathlib import Path

from mmsparse import visualization
from mmsparse.autoconfig import detection, kitti, segmentation
from mmsparse.autoconfig.architectures import DETECTORS, Choice
from mmsparse.autoconfig.start import Start, read_start
from mmsparse.autoconfig.survey import choose_reader, warn_of
from mmsparse.autoconfig.text import Proposal
from mmsparse.datasets.folder.layout import find_layout, report_left_out
from mmsparse.datasets.folder.reading import DETECTION, SEGMENTATION
from mmsparse.datasets.folder.tool_labels import unmarked_exports
from mmsparse.datasets.sweeps import MAX_SWEEPS
from mmsparse.utils.checks import check_count
from mmsparse.utils.sealed import is_replaceable, write_sealed
from mmsparse.visualization.own_pictures import check_replaceable

_UNMARKED = (
    "pre-labels that were uploaded without their clouds count as yours in this format, and not in "
    '"Sly Point Cloud Format"'
)


def write_folder_config(
    folder: Path,
    out: Path | None,
    *,
    task: str | None,
    label_field: str | None,
    box_z: str | None,
    yaw_unit: str | None,
    bin_width: int | None,
    force: bool,
    list_all: bool,
    checkpoint: Path | None = None,
    sweeps: int | None = None,
    poses: str | None = None,
    model: str | None = None,
    size: str | None = None,
) -> tuple[Path, Path, str]:
    """Takes the command's options. Gives the config's path, its preview's, and a report."""
    kitti_root = kitti.kitti_root(folder)
    root = kitti_root or folder.expanduser().absolute()
    name = re.sub(r"[^\w-]+", "_", root.resolve().name).strip("_-") or "clouds"
    path = (out or Path(f"{name}.py")).expanduser()
    if path.suffix != ".py" or path.is_dir():
        raise ValueError(f"--out must be the name of a .py file, not {path}")
    if not force and not is_replaceable(path, "init"):
        raise FileExistsError(
            f"{path} is there, and is not as init wrote it: choose another --out, or add --force"
        )
    preview = path.with_name(f"{path.stem}_preview.png")
    check_replaceable(preview, "--out")

    if checkpoint and (model or size):
        raise ValueError("--from takes the checkpoint's own model, so it has no --model or --size")
    if model is not None:
        stated, task = task, DETECTION if model in DETECTORS else SEGMENTATION
        if stated not in (None, task):
            raise ValueError(f"{model} is for {task}, and --task is {stated}")
    choice = Choice(model, size or "small")
    start = None if checkpoint is None else read_start(checkpoint)
    if sweeps is None:
        sweeps = start.source.sweeps if start else 0
    if not check_count("--sweeps", sweeps, 0, MAX_SWEEPS) and poses:
        raise ValueError("--poses is for --sweeps")
    if sweeps and kitti_root:
        raise ValueError(
            f"{root} is in KITTI's layout for objects, which has no earlier sweeps: give --sweeps 0"
        )
    if kitti_root:
        if SEGMENTATION in (task, start and start.task) or label_field or box_z or yaw_unit:
            raise ValueError(
                f"{root} is in KITTI's layout, which has boxes in a convention of its own: it "
                "trains a detector, and takes no --label-field, --box-z or --yaw-unit"
            )
        proposal = kitti.propose(root, bin_width, start, choice)
    else:
        proposal = _propose(
            root, start, choice, task, label_field, box_z, yaw_unit, bin_width, sweeps, poses
        )
    write_sealed(path, f"{proposal.text}\n", "init")
    visualization.draw_cloud(preview, **proposal.preview, side_view=True)

    report_left_out(root, proposal.left_out, list_all)
    return path, preview, proposal.report


def _propose(
    root: Path,
    start: Start | None,
    choice: Choice,
    task: str | None,
    label_field: str | None,
    box_z: str | None,
    yaw_unit: str | None,
    bin_width: int | None,
    sweeps: int,
    poses: str | None,
) -> Proposal:
    layout = find_layout(root)
    layout.check_one_cloud_a_name()
    if start and start.task == SEGMENTATION and any(one.point_labels for one in layout.frames):
        task = task or SEGMENTATION  # even if the folder has boxes too
    reader = choose_reader(layout, task, label_field, bin_width)
    if start and start.task != reader.task:
        raise ValueError(
            f"{start.source.path} is for {start.task}, and the labels in {root} are read for "
            f"{reader.task}: start from a checkpoint of that task, or choose others with --task"
        )
    if reader.task == DETECTION:
        unmarked = sorted(str(path.relative_to(root)) for path in unmarked_exports(layout))
        warn_of(unmarked, _UNMARKED)
        encoding = replace(reader.encoding, zeros=int(sweeps > 0), sweeps=sweeps)
        reader = replace(
            reader, encoding=encoding, box_z=box_z or "bottom", yaw_unit=yaw_unit, poses=poses
        )
        return detection.propose(
            layout, reader, z_is_stated=box_z is not None, start=start, choice=choice
        )
    if box_z or yaw_unit or sweeps:
        raise ValueError(
            "--sweeps, --box-z and --yaw-unit are for boxes, and these labels are of points"
        )
    return segmentation.propose(layout, reader, start, choice)
