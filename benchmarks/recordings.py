"""Whether `predict` keeps its memory and its pace over a long recording."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from mmsparse.checkpoints.files import save_checkpoint
from mmsparse.config.run_config import load_config
from mmsparse.config.schema import build_section
from mmsparse.datasets import simulate_drive

from .setting import Setting
from .timing import Row

FRAMES = (200, 2000)
CASES = {"JSON": [], "tracks": ["--track"], "tracks as MCAP": ["--track", "--format=mcap"]}
# Untrained, small and with 20 boxes in every frame, so that reading and writing stand out.
MODEL = {
    "point_range": [-12.8, -12.8, -2.2, 12.8, 12.8, 0.2],
    "voxel_size": [0.8, 0.8, 2.4],
    "model.middle_encoder": dict(type="PillarEncoder", channels=16),
    "model.backbone": dict(type="BEVBackbone", channels=[16, 16], layers=[1, 1]),
    "model.neck": dict(type="BEVNeck", channels=[16, 16]),
    "model.bbox_head.score_threshold": 0,
    "model.bbox_head.candidates": 100,
    "model.bbox_head.max_boxes": 20,
}


def recording_memory(setting: Setting) -> Iterator[Row]:
    config = load_config("second_simulated", MODEL)
    weights = build_section("model", config.model).state_dict()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "model.pth")
        save_checkpoint(checkpoint, {"config": config.source, "state_dict": weights})
        for frames in FRAMES:
            simulate_drive(Path(folder, f"{frames}.mcap"), frames, beams=16, radius=12)
        for case, options in CASES.items():
            row: Row = {"case": case}
            for frames in FRAMES:
                words = [checkpoint, f"{folder}/{frames}.mcap", f"--out={folder}/{case} {frames}"]
                command = [sys.executable, "-m", __name__, *map(str, words), *options]
                done = subprocess.run(command, capture_output=True, text=True, check=True)
                peak, seconds = map(float, done.stdout.split())
                row[f"peak MiB, {frames} frames"] = peak
                row[f"CPU ms a frame, of {frames}"] = 1000 * seconds / frames
            yield row


def _measure(arguments: list[str]) -> None:
    """Runs the command in this process, whose peak is its own alone."""
    from mmsparse.cli import predict
    from mmsparse.engine import ranks  # noqa: F401  (imports are not timed)
    from mmsparse.inference import mcap_results, writer  # noqa: F401

    start = time.process_time()
    with contextlib.redirect_stdout(sys.stderr):
        predict.main([*arguments, "--device=cpu", "--pictures=0", "--min-score=0"])
    seconds = time.process_time() - start
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    print(int(status["VmHWM"].split()[0]) / 1024, seconds)


if __name__ == "__main__":
    _measure(sys.argv[1:])
