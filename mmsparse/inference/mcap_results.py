"""An MCAP file for each recording or folder, with its clouds and their boxes."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmsparse.inference.box_results import BoxFinder
from mmsparse.inference.outputs import Outputs
from mmsparse.inference.prediction import Prediction
from mmsparse.inference.results import Results
from mmsparse.inference.sources import Source, Sources
from mmsparse.io.ros import messages
from mmsparse.io.ros.mcap_writer import McapWriter
from mmsparse.utils.files import atomic_write
from mmsparse.visualization.colours import class_colour

CLOUDS, BOXES, WORLD, SENSOR = "/points", "/boxes", "mmsparse_world", "lidar"


class McapResults(Results):
    in_order = True

    def __init__(self, find: BoxFinder, outputs: Outputs, sources: Sources) -> None:
        self._find, self._outputs = find, outputs
        self._files = {}
        for sequence, (name, first) in sources.sequences.items():
            self._files[sequence] = outputs.path_of(first, "").with_name(f"{name}.mcap")
            outputs.claim(sequence, self._files[sequence])
        self._open, self._lines = contextlib.ExitStack(), list[str]()
        self._sequence: Path | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[list[str]]:
        with self._open:
            yield self._lines

    def write(
        self, source: Source, path: Path, found: Prediction
    ) -> tuple[Counter[str], dict[str, Any]]:
        if source.sequence != self._sequence:
            self._begin(source.sequence)
        boxes, time = self._find(source, found), max(source.time, 0)
        frame = (source.frame and source.frame.frame_id.lstrip("/")) or SENSOR
        header = messages.header(time, frame)
        if source.pose is not None:
            self._writer.add("/tf", time, messages.transform(time, WORLD, frame, source.pose))
        cloud = source.frame.message if source.frame else messages.cloud(source.read())
        self._writer.add(CLOUDS, time, replace(cloud, header=header))
        colours = list(map(class_colour, boxes.names))
        self._writer.add(BOXES, time, messages.markers(header, boxes, colours))
        return Counter(boxes.names), {"boxes": boxes}

    def _begin(self, sequence: Path) -> None:
        self._open.close()
        path = self._open.enter_context(self._outputs.writing(sequence, self._files[sequence]))
        self._writer = McapWriter(self._open.enter_context(atomic_write(path)))
        self._open.callback(self._writer.finish)
        self._sequence = sequence
        self._lines.append(f"Wrote {path}, with the topics {CLOUDS} and {BOXES}")
