"""`predict` on recordings and sequences, with a stand-in model that boxes each bright point."""

import gc
import json
import os
import weakref

import numpy as np
import pytest
from recording_files import PERIOD, START, STORE, odometry_message, write_recording
from rosbags.highlevel import AnyReader
from toy_checkpoints import cloud, save_lively
from toy_configs import pointpillars, segmentor

from mmsparse.__main__ import main
from mmsparse.cli.options import LABELLING_TOOLS
from mmsparse.datasets.folder.layout import find_layout
from mmsparse.datasets.folder.timeline import Timeline
from mmsparse.inference import Prediction, Predictor, load_model, pipeline
from mmsparse.io import RecordedFrame, Recording, read_boxes, read_points

FRAMES, EGO_SPEED = 12, 10.0


def scan(index):
    """A parked car, and one that drives at 3 m/s along y, from a sensor that drives along x."""
    time = index / 10
    cars = np.array([[15, 5, -1, 1], [10, -9 + 3 * time, -1, 1]], np.float32)
    return cars - np.float32([EGO_SPEED * time, 0, 0, 0])


def odometry(frames=FRAMES):
    stamps = [START + index * PERIOD for index in range(frames)]
    places = [(EGO_SPEED * index / 10, 0, 0) for index in range(frames)]
    pairs = zip(stamps, places, strict=True)
    return [("/odom", at, odometry_message(at, "odom", "lidar", xyz)) for at, xyz in pairs]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_lively(pointpillars(), tmp_path_factory.mktemp("model") / "model.pth")


@pytest.fixture
def predict(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: main(["predict", "--pictures=0", str(checkpoint), *map(str, words)])


@pytest.fixture
def perfect(monkeypatch):
    def one(model, points):
        count = len(points)
        boxes = np.c_[points.xyz, np.tile([4, 2, 1.5, np.pi / 2], (count, 1))]
        return Prediction(model.classes, np.zeros(count, int), boxes, np.full(count, 0.9))

    monkeypatch.setattr(
        Predictor, "predict", lambda m, clouds, *_, **__: [one(m, c) for c in clouds]
    )


@pytest.fixture
def drive(tmp_path):
    return write_recording(tmp_path / "drive.bag", list(map(scan, range(FRAMES))), odometry())


def tracks_in(folder):
    """The last frame's ids and velocities, parked car first, once ids are known to be stable."""
    frames = [read_boxes(path) for path in sorted(folder.glob("[!.]*.json"), key=natural)]
    frames = [boxes[np.argsort(-boxes.boxes[:, 1])] for boxes in frames]
    assert len(frames) == FRAMES and len({tuple(boxes.ids) for boxes in frames[2:]}) == 1
    return frames[-1].ids.tolist(), frames[-1].velocities


def natural(path):
    return len(path.name), path.name


def test_a_recording_gives_each_frames_boxes_and_stamp(predict, checkpoint, tmp_path, capsys):
    clouds = [cloud(500), cloud(600), cloud(700)]
    write_recording(tmp_path / "a.b.mcap", clouds)
    assert predict("a.b.mcap", "--min-score=0", "--pictures=1") == 0
    assert (tmp_path / "predictions/a.b_000000.png").exists()
    model = load_model(checkpoint)
    for index, points in enumerate(clouds):
        path = tmp_path / f"predictions/a.b_{index:06}.json"
        assert json.loads(path.read_text())["stamp"] == START + index * PERIOD
        boxes = read_boxes(path, wrap=False).boxes
        assert len(boxes)
        np.testing.assert_allclose(boxes, model.predict(points).boxes, atol=1e-5)

    path.unlink()
    assert predict("a.b.mcap", "--min-score=0") == 0
    assert "2 of 3 clouds are done already" in capsys.readouterr().out and path.exists()
    path.write_text("[]")
    assert predict("a.b.mcap") == 1 and path.read_text() == "[]"


def test_a_segmentor_labels_each_frame(tmp_path):
    checkpoint, points = save_lively(segmentor(), tmp_path / "model.pth"), cloud(800)
    path = write_recording(tmp_path / "drive", [np.r_[np.zeros((5, 4)), points]])
    assert main(["predict", "--pictures=0", str(checkpoint), str(path), "-o", str(tmp_path)]) == 0
    written = read_points(tmp_path / "drive_000000.pcd")
    assert (written.xyz == points[:, :3]).all()
    assert (written.fields["label"] == load_model(checkpoint).predict(points).values).all()


def test_tracks_move_over_the_ground_where_there_are_poses(predict, perfect, drive, tmp_path):
    (tmp_path / "more").mkdir()
    os.link(drive, tmp_path / "more/other.bag")
    assert predict(".", "--track") == 0
    ids, velocities = tracks_in(tmp_path / "predictions")
    np.testing.assert_allclose(velocities, [[0, 0], [0, 3]], atol=0.3)
    assert len({*ids, *tracks_in(tmp_path / "predictions/more")[0]}) == 4

    assert predict(drive, "--track", "--poses=none") == 0
    velocities = tracks_in(tmp_path / "predictions")[1]
    np.testing.assert_allclose(velocities, [[-EGO_SPEED, 0], [-EGO_SPEED, 3]], atol=0.5)


def test_weak_boxes_carry_a_strong_track_and_make_none(predict, drive, tmp_path, monkeypatch):
    scores = iter([[0.9, 0.2]] * 6 + [[0.2, 0.2]] * (FRAMES - 6))

    def one(model, points):
        boxes = np.c_[points.xyz, np.tile([4, 2, 1.5, np.pi / 2], (2, 1))]
        return Prediction(model.classes, np.zeros(2, int), boxes, np.array(next(scores)))

    monkeypatch.setattr(Predictor, "predict", lambda m, cs, *_, **__: [one(m, c) for c in cs])
    assert predict(drive, "--track") == 0
    frames = map(read_boxes, sorted((tmp_path / "predictions").glob("drive*.json")))
    assert [frame.ids.tolist() for frame in frames] == [[0]] * FRAMES


def test_a_folder_is_tracked_in_name_order(predict, perfect, tmp_path):
    (folder := tmp_path / "drive/points").mkdir(parents=True)
    for index in range(FRAMES):
        np.save(folder / f"{index}.npy", scan(index))
    rows = [[1, 0, 0, EGO_SPEED * index / 10, 0, 1, 0, 0, 0, 0, 1, 0] for index in range(FRAMES)]
    np.savetxt(folder.parent / "poses.txt", rows)
    with pytest.warns(UserWarning, match="10 clouds a second"):
        assert predict(*sorted(folder.iterdir()), "--track") == 0
    np.testing.assert_allclose(tracks_in(tmp_path / "predictions")[1][1], [0, 3], atol=0.3)
    assert "stamp" not in (tmp_path / "predictions/0.json").read_text()
    assert predict(folder, "--track", "--rate=20") == 0
    np.testing.assert_allclose(tracks_in(tmp_path / "predictions")[1][1], [0, 6], atol=0.6)


def moments(folder):
    """The stamp and the x of the pose of each of a folder's clouds."""
    clouds = [frame.cloud for frame in find_layout(folder).frames]
    return [(at, pose[0, 3]) for at, _, pose in map(Timeline(clouds[0]).moment, clouds)]


@pytest.mark.parametrize("tool", LABELLING_TOOLS)
def test_stamps_and_poses_follow_clouds_into_a_tools_folder(predict, perfect, drive, tool, capsys):
    want = [(START + index * PERIOD, pytest.approx(index)) for index in range(FRAMES)]
    assert predict(drive, "--format", tool, "-o", "whole") == 0 and moments("whole") == want
    assert main(["extract", str(drive), "--every=4", "-o", "site"]) == 0
    assert predict("site", "--format", tool, "-o", "next") == 0 and moments("next") == want[::4]
    assert "poses.csv" not in {path.name for path in find_layout("next").left_out}
    assert predict("next", "--track", "--rate=5") == 1
    assert "these have their own" in capsys.readouterr().err


def test_a_tools_folder_gets_the_sweeps_that_the_model_joins(predict, perfect, drive, tmp_path):
    data = dict(type="FolderDataset", data_root=".", split="all", classes="${classes}", sweeps=2)
    config = pointpillars(train_dataset=dict(data, fields=dict(intensity=1)), model__in_channels=5)
    path = save_lively(config, tmp_path / "sweeps.pth")
    assert main(["extract", str(drive), "--every=4", "--sweeps=2", "-o", "site"]) == 0
    assert main(["predict", "--pictures=0", str(path), "site", "--format=cvat", "-o", "next"]) == 0
    last = tmp_path / "next/ds0/pointcloud/drive_000008.pcd"
    for index, (file, _, pose) in zip((7, 6), Timeline(last).earlier(last, 2), strict=True):
        assert (read_points(file).xyz == scan(index)[:, :3]).all()
        assert pose[0, 3] == pytest.approx(index)


def test_poses_without_stamps_are_carried_and_none_are_mixed(predict, perfect, drive, tmp_path):
    (folder := tmp_path / "yard").mkdir()
    for index in range(3):
        np.save(folder / f"{index}.npy", scan(index))
    np.savetxt(folder / "poses.txt", [[1, 0, 0, x, 0, 1, 0, 0, 0, 0, 1, 0] for x in (0, 2, 5)])
    for _ in range(2):
        assert predict("yard", "--format=sustech", "-o", "site") == 0
        assert moments("site") == [(None, 0), (None, 2), (None, 5)]
    table = (tmp_path / "site/poses.csv").read_bytes()
    with pytest.warns(UserWarning, match="site/poses.csv is there already"):
        assert predict(drive, "--format=sustech", "-o", "site") == 0
    assert (tmp_path / "site/poses.csv").read_bytes() == table
    with pytest.warns(UserWarning, match="several folders or recordings"):
        assert predict(drive, "yard", "--format=sustech", "-o", "both") == 0
    assert not (tmp_path / "both/poses.csv").exists()


def test_frames_that_the_poses_miss_are_named(predict, perfect, tmp_path, capsys):
    write_recording(tmp_path / "drive.bag", list(map(scan, range(FRAMES))), odometry(4))
    assert predict("drive.bag", "--track") == 1
    errors = capsys.readouterr().err
    assert "drive_000009: its stamp is outside" in errors and "3 of 12 clouds failed" in errors
    assert len(list(tmp_path.glob("predictions/drive*.json"))) == 9


def test_damage_ends_a_recording_and_is_named(predict, perfect, tmp_path, capsys):
    path = write_recording(tmp_path / "a.mcap", list(map(scan, range(9))), chunk_size=100)
    data = path.read_bytes()
    path.write_bytes(data.replace(scan(5).tobytes(), scan(6).tobytes()))
    assert predict(path) == 1
    errors = capsys.readouterr().err
    assert "a.mcap: truncated, damaged" in errors and "4 of 9 clouds failed" in errors


def test_frames_are_let_go_one_by_one(predict, perfect, tmp_path, monkeypatch):
    alive, counts, read = weakref.WeakSet(), [], RecordedFrame.read

    def counted(frame):
        alive.add(frame)
        counts.append(len(alive))
        return read(frame)

    monkeypatch.setattr(RecordedFrame, "read", counted)
    monkeypatch.setattr(pipeline, "MOST_THREADS", 2)
    write_recording(tmp_path / "drive.bag", list(map(scan, range(40))))
    gc.disable()  # a cycle would hold a whole cloud until the collector came by
    try:
        assert predict("drive.bag", "--track", "--format=mcap") == 0
    finally:
        gc.enable()
    assert len(counts) == 40 and max(counts) <= 12


def test_mcap_has_the_clouds_with_their_markers(predict, perfect, drive, tmp_path):
    assert predict(drive, "--track", "--format=mcap") == 0
    written = tmp_path / "predictions/drive.mcap"
    assert [path.name for path in written.parent.glob("drive*")] == ["drive.mcap"]
    with AnyReader([written]) as reader:  # by the definitions in the file
        messages = [(c.topic, reader.deserialize(d, c.msgtype)) for c, _, d in reader.messages()]
    clear, *markers = [message for topic, message in messages if topic == "/boxes"][-1].markers
    assert (clear.action, clear.header.frame_id) == (3, "lidar")
    assert len({(marker.ns, marker.id) for marker in (clear, *markers)}) == 6
    (arrow,) = (marker for marker in markers if marker.type == 0)
    (cube,) = (marker for marker in markers if marker.type == 1 and marker.id == arrow.id)
    place, turn, size = cube.pose.position, cube.pose.orientation, cube.scale
    np.testing.assert_allclose([place.x, place.y, place.z], [-1, -5.7, -0.25], atol=0.1)
    np.testing.assert_allclose([size.x, size.y, size.z, turn.z], [4, 2, 1.5, 0.5**0.5], atol=0.01)
    np.testing.assert_allclose([arrow.scale.x, arrow.pose.orientation.z], [3, 0.5**0.5], rtol=0.1)
    last = [message for topic, message in messages if topic == "/tf"][-1].transforms[0]
    assert last.transform.translation.x == pytest.approx(11)
    for ours, theirs in zip(Recording(written), Recording(drive), strict=True):
        serialized = (STORE.serialize_cdr(f.message, f.message.__msgtype__) for f in (ours, theirs))
        assert len(set(map(bytes, serialized))) == 1
    assert predict(written, "--format=mcap") == 1  # which would be its own input


def test_mcap_of_a_folder(predict, perfect, tmp_path):
    (tmp_path / "yard").mkdir()
    np.savez(tmp_path / "yard/a.npz", xyz=scan(0)[:, :3], intensity=[7, 8])
    assert predict("yard", "--format=mcap", "--rate=5") == 0
    (frame,) = Recording(tmp_path / "predictions/yard.mcap")
    assert (frame.read().xyz == scan(0)[:, :3]).all()
    assert frame.read().fields["intensity"].tolist() == [7, 8]


@pytest.mark.parametrize(
    "options, words",
    [
        (["--track", "--format=kitti"], "no place for the ids"),
        (["--sweeps=2"], "trained on sweeps"),
        (["--poses=/odom"], "are for --track"),
        (["--track", "--rate=20"], "these have their own"),
        (["--track", "--poses=poses.txt"], "no poses called poses.txt"),
    ],
)
def test_options_that_do_not_fit(predict, drive, capsys, options, words):
    assert predict(drive, *options) == 1
    assert words in capsys.readouterr().err
