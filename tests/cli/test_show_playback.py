"""`show FOLDER` and `show RECORDING`."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from disk import write
from recording_files import PERIOD, START, write_recording
from viewer_pages import counts, frames_of, page_of, scene_of

from mmsparse import io
from mmsparse.__main__ import main
from mmsparse.io.prediction_record import PredictionRecord

RANGE = [0, -9, -3, 20, 9, 1]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def points(count):
    return np.random.default_rng(count).uniform(1, 9, (count, 4)).astype("<f4")


def scans(folder, names):
    for name in names:
        write(Path(f"{folder}/{name}.bin"), points(50).tobytes())


def car(x, **more):
    return io.Boxes([[x, 0, 0, 4, 2, 2, 0]], ["Car"], **more)


def played(*arguments):
    assert main(["show", *arguments, "-o", "view.html"]) == 0
    return frames_of(Path("view.html"))


def boxes_of(frame):
    return [(group["name"], box[0]) for group in frame["groups"] for box in group["boxes"]]


def test_a_folder_plays_in_order_with_its_times_labels_and_detections(capsys):
    scans("drive/lidar", ["10", "9", "11"])
    write(Path("drive/times.txt"), "5.0\n5.25\n5.5\n")
    for name in ("9", "10", "11"):
        io.write_boxes(f"drive/labels/{name}.json", car(int(name)))
    io.write_boxes("out/9.json", car(1, scores=[0.9], ids=[7]), point_range=RANGE)
    io.write_boxes("out/10.json", io.Boxes([], []), point_range=RANGE)
    for option in ("--boxes", "--labels"):
        frames = played("drive", option, "out")
        assert [frame["title"] for frame in frames] == ["9.bin", "10.bin", "11.bin"]
        assert [frame["stamp"] for frame in frames] == ["5000000000", "5250000000", "5500000000"]
        assert [frame["range"] for frame in frames] == [RANGE, RANGE, None]
        assert boxes_of(frames[0]) == [("true box", 9), ("Car", 1)]
        assert boxes_of(frames[1]) == [("true box", 10)] and frames[0]["groups"][1]["ids"] == [7]
        assert "no file in out for 1 frames" in capsys.readouterr().out


def test_predictions_play_by_themselves_and_namesakes_keep_their_own():
    record = PredictionRecord(out := Path("out").absolute())
    for x, sequence in enumerate("ab"):
        scans(f"data/{sequence}", ["0"])
        io.write_boxes(out / sequence / "0.json", car(x, scores=[1]), stamp=x + 5)
        record.add(Path(f"data/{sequence}/0.bin"), out / sequence / "0.json")
    for arguments in (["out"], ["data", "--boxes", "out"]):
        found = [(one["title"], one["stamp"], boxes_of(one)) for one in played(*arguments)]
        assert found == [("a/0.bin", "5", [("Car", 0)]), ("b/0.bin", "6", [("Car", 1)])]


def test_a_recording_plays_in_part_or_gives_one_picture():
    write_recording(Path("run.v2.bag"), [points(10 + index) for index in range(6)])
    write(Path("out/run.v2_000003.labels"), "road\n" * 13)
    frames = played("run.v2.bag", "--frames", "1::2", "--labels", "out")
    assert [frame["stamp"] for frame in frames] == [str(START + i * PERIOD) for i in (1, 3, 5)]
    assert list(map(counts, frames)) == [{}, {"road": 13}, {}]
    assert page_of(Path("view.html"))["note"] == "3 of 6 frames, one in 2"
    assert main(["show", "run.v2.bag", "--frames", "3", "-o", "a.svg"]) == 0
    assert "run.v2_000003" in Path("a.svg").read_text()


def test_the_boxes_of_another_recording_of_that_name_are_refused(capsys):
    write_recording(Path("run.bag"), [points(10)] * 2)
    Path("found").mkdir()
    for stamp, status in ((START + PERIOD, 0), (START + 99 * PERIOD, 1)):
        io.write_boxes("found/run_000001.json", car(1), stamp=stamp)
        assert main(["show", "run.bag", "--boxes", "found", "-o", "run.html"]) == status
    assert "for another recording or topic" in capsys.readouterr().err


def test_a_long_recording_is_thinned_to_the_size_and_never_held_whole(capsys):
    write_recording(Path("long.bag"), [points(20_000)] * 60)  # 19 MB
    played("long.bag", "--frames", ":2")  # imports
    tracemalloc.start()
    assert main(["show", "long.bag", "--max-size", "7.6"]) == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    frames = frames_of(page := Path("long_view.html"))
    assert 7.5e6 < page.stat().st_size <= 7.6e6 and peak < 7.5e6
    assert [frame["index"] for frame in frames] == list(range(0, 60, 2))
    assert all(10_000 < frame["count"] < frame["total"] == 20_000 for frame in frames)
    assert "30 of 60 frames, one in 2" in capsys.readouterr().out


def test_one_cloud_is_thinned_too_and_a_scene_folder_is_one():
    Path("room").mkdir()
    np.save("room/coord.npy", points(50_000)[:, :3])
    np.save("room/segment.npy", np.arange(50_000) % 2)
    played("room", "--max-size", "0.2")
    scene = scene_of(Path("view.html"))
    assert Path("view.html").stat().st_size <= 200_000 and scene["count"] > 5000
    assert counts(scene) == {"class 0": 25_000, "class 1": 25_000}


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("drive -o a.png", "choose it with --frames N"),
        ("drive --frames 2", "none of the 2 frames"),
        ("drive --frames 1-2", "must be like 12"),
        ("drive/0.bin --frames 1", "is for a folder or a recording"),
        ("drive --topic /points", "is for a recording"),
        ("drive --boxes other", "nor one for any other frame"),
        ("drive --boxes other/5.json", "is no folder"),
        ("drive --max-size 0", "must be positive"),
        ("drive --max-size 0.01", "leave no room"),
    ],
)
def test_what_cannot_be_played_writes_nothing(arguments, message, capsys):
    scans("drive", "01")
    io.write_boxes("other/5.json", car(0))
    assert main(["show", *arguments.split()]) == 1 and message in capsys.readouterr().err
    assert {path.name for path in Path().iterdir()} == {"drive", "other"}
