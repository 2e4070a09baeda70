import os
import shutil
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest
from recording_files import (
    PERIOD,
    START,
    STORE,
    cloud_message,
    odometry_message,
    write_messages,
    write_recording,
)

from mmsparse.io import Recording, is_recording, read_points
from mmsparse.io.cloud_message import cloud_of_message
from mmsparse.io.pcd import write_cloud

CLOUDS = np.random.default_rng(0).normal(size=(8, 3000, 4)).astype(np.float32)
KINDS = {
    "ros1": ("drive.bag", {}),
    "ros1 bz2": ("drive.bag", {"compression": "BZ2", "chunk_size": 90_000}),
    "ros1 lz4": ("drive.bag", {"compression": "LZ4"}),
    "sqlite": ("drive", {}),
    "sqlite, each message zstd": ("drive", {"compression": "MESSAGE"}),
    "sqlite, file zstd": ("drive", {"compression": "FILE"}),
    "mcap folder": ("drive", {"storage": "MCAP"}),
    "mcap": ("drive.mcap", {}),
    "mcap zstd": ("drive.mcap", {"compression": "ZSTD"}),
    "mcap lz4": ("drive.mcap", {"compression": "LZ4", "chunk_size": 90_000}),
    "mcap without chunks": ("drive.mcap", {"use_chunking": False}),
}


def count_true_frames(recording):
    frames = list(recording)
    assert len(frames) == len(recording)
    for index, frame in enumerate(frames):
        assert (frame.name, frame.stamp) == (f"drive_{index:06}", START + index * PERIOD)
        cloud = frame.read()
        np.testing.assert_array_equal(np.c_[cloud.xyz, cloud.fields["intensity"]], CLOUDS[index])
    return len(frames)


def data_file(path):
    return next(path.glob("drive*")) if path.is_dir() else path


@pytest.mark.parametrize("kind", KINDS)
def test_every_container_gives_its_frames_and_when_cut_the_whole_ones(tmp_path, kind):
    name, options = KINDS[kind]
    path = write_recording(tmp_path / name, CLOUDS, **options)
    assert is_recording(path) and count_true_frames(Recording(path)) == 8
    size = data_file(path).stat().st_size
    for share, least in ((0.9, 4), (0.6, 2)):
        os.truncate(data_file(path), int(size * share))
        with pytest.warns(UserWarning, match=r"cut short; its \d whole frames"):
            assert least <= count_true_frames(Recording(path)) <= 8 * share + 0.5


@pytest.mark.filterwarnings("ignore:.*cut short")
@pytest.mark.parametrize("kind", ["ros1", "sqlite", "mcap"])
def test_no_cut_gives_a_wrong_frame_or_a_traceback(tmp_path, kind):
    path = write_recording(tmp_path / KINDS[kind][0], CLOUDS[:3])
    counts = []
    for size in [*range(data_file(path).stat().st_size, 0, -2999), 9, 8, 1, 0]:
        os.truncate(data_file(path), size)
        try:
            counts.append(count_true_frames(Recording(path)))
        except ValueError as error:
            assert "drive" in str(error)
            counts.append(0)
    assert counts == sorted(counts, reverse=True) and set(counts) == {0, 1, 2, 3}


def test_a_ros1_recorder_that_was_killed_left_no_sizes(tmp_path):
    data = bytearray(write_recording(tmp_path / "drive.bag", CLOUDS).read_bytes())
    at = data.index(b"index_pos=") + len(b"index_pos=")
    data[at : at + 8] = bytes(8)
    at = 4117 + 4 + int.from_bytes(data[4117:4121], "little")  # the first chunk's size
    data[at : at + 4] = bytes(4)
    (tmp_path / "drive.bag.active").write_bytes(data[:300_000])
    with pytest.warns(UserWarning, match="cut short"):
        assert count_true_frames(Recording(tmp_path / "drive.bag.active")) == 6


def test_a_ros2_recorder_that_was_killed_left_a_log_and_no_metadata(tmp_path):
    live = data_file(write_recording(tmp_path / "live" / "drive", CLOUDS[:2]))
    (killed := tmp_path / "drive").mkdir()
    last = cloud_message(CLOUDS[2], START + 2 * PERIOD)
    row = (START + 2 * PERIOD, STORE.serialize_cdr(last, last.__msgtype__))
    with closing(sqlite3.connect(live, isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode=WAL")
        database.execute("INSERT INTO messages (topic_id, timestamp, data) VALUES (1, ?, ?)", row)
        for suffix in ("", "-wal"):
            shutil.copy(f"{live}{suffix}", killed / f"drive_0.db3{suffix}")
    before = {path: path.read_bytes() for path in killed.iterdir()}
    with pytest.warns(UserWarning, match="cut short"):
        assert count_true_frames(Recording(killed)) == 3
    assert {path: path.read_bytes() for path in killed.iterdir()} == before


@pytest.mark.parametrize("order", "<>")
def test_fields_in_any_layout(tmp_path, order):
    layout = {
        "names": ["ring", "z", "Reflectivity", "x", "y", "t", "normal", "rgb"],
        "formats": [order + kind for kind in ("u2", "f4", "u1", "f8", "f4", "u4", "2f4", "u4")],
        "offsets": [31, 1, 0, 5, 17, 25, 33, 41],
        "itemsize": 47,
    }
    grid = np.zeros((2, 3), np.dtype(layout))
    grid["x"], grid["y"] = [[1, 0, 0], [np.nan, 5, 0]], [[2, 0, 0], [0, 0, -7]]
    grid["z"][0, 2], grid["ring"], grid["Reflectivity"] = 3, [[0], [300]], 9
    grid["normal"], grid["rgb"] = (0.5, -1), 0x010203
    message = cloud_message(grid, row_padding=5)
    (frame,) = Recording(write_messages(tmp_path / "a.mcap", [("/points", 5, message)]))
    write_cloud(tmp_path / "a.pcd", frame.read())
    assert frame.read().kept.tolist() == [True, False, True, False, True, True]
    for cloud in (frame.read(), read_points(tmp_path / "a.pcd")):
        assert cloud.xyz.tolist() == [[1, 2, 0], [0, 0, 3], [5, 0, 0], [0, -7, 0]]
        assert cloud.fields["ring"].tolist() == [0, 0, 300, 300]
        first = {name: values[0] for name, values in cloud.fields.items()}
        colours = {"red": 1, "green": 2, "blue": 3}
        assert first == dict(ring=0, intensity=9, t=0, normal_0=0.5, normal_1=-1, **colours)


@pytest.mark.parametrize(
    "change, words",
    [
        ({"width": 4000}, "truncated"),
        ({"width": 1 << 31}, "limit"),
        ({"point_step": 14}, "intensity ends past"),
        ({"fields": []}, "has no field x"),
    ],
)
def test_a_message_that_contradicts_itself_is_refused(tmp_path, change, words):
    message = cloud_message(CLOUDS[0])
    vars(message).update(change)
    with pytest.raises(ValueError, match=words):
        cloud_of_message(tmp_path, message)


def test_an_empty_cloud_without_a_stamp(tmp_path):
    message = cloud_message(CLOUDS[0, :0], stamp=0)
    (frame,) = Recording(write_messages(tmp_path / "a.bag", [("/points", 77, message)]))
    assert (len(frame.read()), frame.stamp) == (0, 77)


def test_the_topic_is_chosen_only_where_there_is_one(tmp_path):
    rear = [("/rear", START, cloud_message(CLOUDS[0, :5]))]
    path = write_recording(tmp_path / "drive.bag", CLOUDS[:2], rear)
    for topic in (None, "/front"):
        with pytest.raises(ValueError, match="--topic one of /points, /rear"):
            Recording(path, topic)
    assert [len(frame.read()) for frame in Recording(path, "rear")] == [5]
    odometry = [("/odom", START, odometry_message(START, "odom", "base_link", (0, 0, 0)))]
    with pytest.raises(ValueError, match=r"no whole .* /odom \(nav_msgs/msg/Odometry\)"):
        Recording(write_messages(tmp_path / "none.mcap", odometry))


def test_what_is_no_recording(tmp_path):
    for name in ("a.bag", "a.mcap", "a.db3"):
        (tmp_path / name).write_text("some words, and enough of them to fill a header")
        with pytest.raises(ValueError, match=f"{name}: truncated, damaged or not a recording"):
            Recording(tmp_path / name)
    assert not is_recording(tmp_path) and not is_recording(tmp_path / "a.pcd")


def test_the_extra_is_named(tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("mmsparse.io.ros")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "rosbags", None)
    with pytest.raises(ImportError, match=r"pip install 'mmsparse\[ros\]'"):
        Recording(tmp_path / "a.bag")


def test_real_recordings(shared):
    first, second = Recording(shared("data/ros/ouster_os1_ros1.mcap"))
    assert (first.stamp, second.stamp) == (1588075038_629915872, 1588075038_729033505)
    cloud = first.read()
    assert (len(cloud), len(cloud.kept), first.frame_id) == (131072 - 85356, 131072, "os1_lidar")
    np.testing.assert_allclose(cloud.xyz.sum(0) / 131072, [0.046291, 0.292107, 0.126283], atol=1e-5)

    cows = [frame.read() for frame in Recording(shared("data/ros/some_cows.bag"))]
    assert [len(cow) for cow in cows] == [2903] * 4
    np.testing.assert_allclose(cows[0].xyz.max(0), [2.30232, 2.81976, 0.752127], atol=1e-5)

    data = shared("data/ros/dds_message.bin")
    message = STORE.deserialize_cdr(data.read_bytes(), "sensor_msgs/msg/PointCloud2")
    cloud = cloud_of_message(data, message)
    assert len(cloud) == 64000 - 4578 and cloud.fields["ring"].max() == 31
    assert np.abs(cloud.fields["timestamp"] - 1714506077.25).max() < 0.2
