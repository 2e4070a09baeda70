import numpy as np
import pytest
from recording_files import PERIOD, START, odometry_message, write_recording

from mmsparse.__main__ import main
from mmsparse.datasets import simulate_drive
from mmsparse.datasets.folder.layout import find_layout
from mmsparse.datasets.folder.timeline import Timeline
from mmsparse.io import Recording, read_points, read_poses
from mmsparse.utils.boxes import box_of_points

CLOUDS = np.random.default_rng(0).normal(size=(11, 50, 4)).astype(np.float32)
STAMPS = [START + index * PERIOD for index in range(11)]


def odometry(topic="/odom"):
    places = enumerate(STAMPS)
    return [(topic, at, odometry_message(at, "odom", "lidar", (x, 0, 0))) for x, at in places]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("tool", ["labelcloud", "sustech", "supervisely", "cvat"])
def test_every_nth_frame_is_unlabelled_and_keeps_its_stamp_pose_and_sweeps(tmp_path, tool):
    write_recording(tmp_path / "=a, b.bag", CLOUDS, odometry())
    assert main(["extract", "=a, b.bag", "--every=4", "--sweeps=2", "--format", tool]) == 0
    frames = find_layout(tmp_path / "=a, b_frames").frames
    assert [frame.cloud.stem for frame in frames] == [f"=a, b_00000{n}" for n in (0, 4, 8)]
    assert not any(frame.boxes for frame in frames)
    assert '\n"=' not in (tmp_path / "=a, b_frames/poses.csv").read_text()
    assert len(list(tmp_path.rglob("*.pcd"))) == 3 + 4

    timeline = Timeline(last := frames[2].cloud)
    stamp, _, pose = timeline.moment(last)
    sweeps = [(last, stamp, pose), *timeline.earlier(last, 2)]
    for index, (file, stamp, pose) in zip((8, 7, 6), sweeps, strict=True):
        cloud = read_points(file)
        assert (np.c_[cloud.xyz, cloud.fields["intensity"]] == CLOUDS[index]).all()
        assert (stamp, pose[0, 3]) == (STAMPS[index], index)
    with pytest.raises(FileNotFoundError, match="extract the recording with --sweeps 3"):
        timeline.earlier(last, 3)


def test_a_folder_takes_more_frames_of_its_recording_and_nothing_else(tmp_path, capsys):
    write_recording(tmp_path / "a.mcap", CLOUDS)
    write_recording(tmp_path / "b.mcap", CLOUDS)
    assert main(["extract", "a.mcap", "-o", "site"]) == 0
    (labels := tmp_path / "site/labels/a_000000.json").write_text("[]")
    assert main(["extract", "a.mcap", "-o", "site", "--every=5"]) == 0
    assert main(["extract", "b.mcap", "-o", "site"]) == 1
    assert "of another recording" in capsys.readouterr().err
    assert len(find_layout("site").frames) == 3 and labels.read_text() == "[]"
    table = tmp_path / "site/times.csv"
    table.write_text(edited := table.read_text().replace("123456789", "123"))
    assert main(["extract", "a.mcap", "-o", "site"]) == 1 and table.read_text() == edited


def test_unclear_poses_stop_only_what_needs_them(tmp_path, capsys):
    write_recording(tmp_path / "a.bag", CLOUDS, odometry() + odometry("/gps"))
    assert main(["extract", "a.bag", "--sweeps=1"]) == 1
    assert "one of /gps, /odom, none" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="no poses are kept.* several odometries"):
        assert main(["extract", "a.bag"]) == 0
    assert [path.name for path in tmp_path.glob("a_frames/*.csv")] == ["times.csv"]


def test_a_simulated_drive_agrees_with_its_truth(tmp_path):
    truth = simulate_drive(tmp_path / "a.mcap", frames=4, beams=16, azimuths=256)
    recording = Recording(tmp_path / "a.mcap")
    poses, starts = read_poses(recording), {}
    for frame, boxes in zip(recording, truth, strict=True):
        owners = box_of_points(frame.read().xyz.astype("f4"), boxes.boxes.astype("f4"))
        assert len(set(owners) - {-1}) == len(boxes) > 3
        places = boxes.boxes[:, :2] + poses.of(frame)[:2, 3] - boxes.velocities * frame.index / 10
        for track, place in zip(boxes.ids, places, strict=True):
            np.testing.assert_allclose(place, starts.setdefault(track, place), atol=1e-9)
    assert set(truth[0].velocities[:, 0]) == {0, -3}
