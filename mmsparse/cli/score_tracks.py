"""Scores the output of predict --track against labels that have ids: HOTA, MOTA and switches."""

from collections.abc import Sequence
from pathlib import Path

from mmsparse.cli.options import add_box_conventions, command_parser


def main(argv: Sequence[str]) -> int:
    parser = command_parser("score-tracks", __doc__)
    add = parser.add_argument
    add("labels", type=Path, help="a folder of labels, with or without their clouds")
    add("tracks", type=Path, help="the folder that predict --track wrote")
    add(
        "--iou", type=float, default=0.25, help="the least 3D IoU of MOTA's matches (default: 0.25)"
    )
    add("--min-score", type=float, metavar="S", help="leave out tracked boxes that score less")
    add_box_conventions(parser)
    args = parser.parse_args(argv)

    from mmsparse.evaluation import evaluate_tracks
    from mmsparse.evaluation.tracking_folders import read_recordings
    from mmsparse.utils.tables import Table, format_table

    folders = args.labels.expanduser(), args.tracks.expanduser()
    recordings = read_recordings(*folders, args.box_z, args.yaw_unit)
    if (least := args.min_score) is not None:
        for _, found in recordings:
            found[:] = [b if b.scores is None else b[b.scores >= least] for b in found]
    if not (scores := evaluate_tracks(recordings, args.iou)):
        raise ValueError("neither the labels nor the tracks hold a box")
    table: Table = [["Class", *next(iter(scores.values()))]]
    for name, values in scores.items():
        table.append([name, *(v if isinstance(v, float) else str(v) for v in values.values())])
    frames = sum(len(true) for true, _ in recordings)
    print(f"Labelled frames: {frames:,}. Recordings: {len(recordings):,}")
    print(format_table(table))
    return 0
