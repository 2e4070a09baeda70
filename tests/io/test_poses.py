import numpy as np
import pytest
from recording_files import (
    PERIOD,
    START,
    odometry_message,
    transform_message,
    write_recording,
)

from mmsparse.datasets.folder.timeline import Timeline, stamps_of
from mmsparse.io import Recording
from mmsparse.io.pose_files import pose_table_text, read_pose_table
from mmsparse.io.poses import Trajectory, pose_of, values_of
from mmsparse.io.ros.ego_poses import EgoPoses


def planar(x, y, z, yaw):
    c, s = np.cos(yaw), np.sin(yaw)
    return np.array([[c, -s, 0, x], [s, c, 0, y], [0, 0, 1, z], [0, 0, 0, 1]])


def test_quaternions_and_matrices_agree():
    np.testing.assert_allclose(
        pose_of([1, 2, 3, 0, 0, 0.6, 0.8]), planar(1, 2, 3, 2 * np.arcsin(0.6))
    )
    roll = pose_of([0, 0, 0, 1, 0, 0, 1])
    np.testing.assert_allclose(roll @ [0, 1, 0, 1], [0, 0, 1, 1], atol=1e-12)
    for values in [*np.random.default_rng(0).normal(size=(50, 7)), *np.eye(7)[3:]]:
        pose = pose_of(values)
        np.testing.assert_allclose(pose_of(values_of(pose)), pose, atol=1e-12)


@pytest.mark.parametrize("seconds", [-0.3, 0, 0.25, 1, 1.9, 2, 2.4])
def test_an_even_motion_is_followed_through_half_a_turn_and_a_little_past_its_ends(seconds):
    def truth(time):
        return planar(4e5 + 3 * time, -time, 0, 2.5 + time)

    order = [2, 0, 1]
    path = Trajectory([START + t * 10**9 for t in order], [values_of(truth(t)) for t in order])
    np.testing.assert_allclose(path.at(START + round(seconds * 1e9)), truth(seconds), atol=1e-8)
    assert path.at(START - 10**9) is None and path.at(START + 3 * 10**9) is None


MOUNT, IMU = (1.0, 0.0, 2.0, 0.5), (0.0, 0.3, 0.0, -1.0)


def base(stamp, speed=10):
    time = (stamp - START) / 1e9
    return speed * time, 1.0, 0.0, 0.4 * time


def moving(topic, make, parent="odom", child="base_link", speed=10):
    stamps = range(START - 30_000_000, START + 3 * PERIOD, 70_000_000)
    places = {at: base(at, speed) for at in stamps}
    return [(topic, at, make(at, parent, child, p[:3], p[3])) for at, p in places.items()]


def fixed(parent, child, place, topic="/tf_static"):
    return [(topic, START - 10**12, transform_message(5, parent, child, place[:3], place[3]))]


TF, ODOM = moving("/tf", transform_message), moving("/odom", odometry_message)
GPS, LIDAR = moving("/gps", odometry_message, "map", speed=5), fixed("base_link", "/lidar", MOUNT)
JUMPS = moving("/tf", transform_message, "map", "odom", speed=500)


def second_pose(tmp_path, others, choice=None, name="a.mcap"):
    recording = Recording(write_recording(tmp_path / name, np.ones((3, 1, 3)), others))
    found = EgoPoses(recording.bag).of_frame("lidar", choice)
    return found and found[0](START + PERIOD)


@pytest.mark.parametrize(
    "others, choice, name",
    [
        (TF + LIDAR, None, "a.bag"),
        (TF + fixed("base_link", "lidar", MOUNT, "/tf"), None, "a"),
        (ODOM + fixed("base_link", "lidar", IMU) + LIDAR, None, "a.bag"),
        (JUMPS + TF + LIDAR + ODOM + GPS, None, "a.mcap"),
        (ODOM + GPS + LIDAR, "/odom", "a.mcap"),
        (moving("/tf", transform_message, "yard") + LIDAR, None, "a.mcap"),
    ],
)
def test_a_bag_gives_the_clouds_pose_at_its_stamp(tmp_path, others, choice, name):
    expected = planar(*base(START + PERIOD)) @ planar(*MOUNT)
    np.testing.assert_allclose(second_pose(tmp_path, others, choice, name), expected, atol=1e-9)


def test_odometry_of_another_branch_and_a_chosen_frame(tmp_path):
    others = moving("/odom", odometry_message, child="imu") + LIDAR + fixed("base_link", "imu", IMU)
    expected = planar(*base(START + PERIOD)) @ np.linalg.inv(planar(*IMU)) @ planar(*MOUNT)
    np.testing.assert_allclose(second_pose(tmp_path, others), expected, atol=1e-9)
    expected = planar(*base(START + PERIOD, 500)) @ planar(*base(START + PERIOD)) @ planar(*MOUNT)
    np.testing.assert_allclose(
        second_pose(tmp_path, JUMPS + TF + LIDAR, "map"), expected, atol=1e-9
    )
    assert second_pose(tmp_path, LIDAR) is None
    with pytest.warns(UserWarning, match="taken to be the same"):
        np.testing.assert_allclose(second_pose(tmp_path, ODOM, "/odom"), planar(1, 1, 0, 0.04))


@pytest.mark.parametrize(
    "others, choice, words",
    [
        (ODOM + GPS + LIDAR, None, "several odometries.* one of /gps, /odom, base_link, none"),
        (ODOM, None, "no transform links the clouds' frame, lidar, to that of /odom, base_link"),
        (TF, None, "no transform links the clouds' frame, lidar, to odom"),
        (TF + LIDAR, "moon", "no poses called moon.* one of base_link, odom, none"),
        (TF + LIDAR + fixed("map", "base_link", IMU), None, "no tree"),
    ],
)
def test_unclear_poses_are_refused(tmp_path, others, choice, words):
    with pytest.raises(ValueError, match=words):
        second_pose(tmp_path, others, choice)


POSES = [planar(2 * index, 1, 0, 0.1 * index) for index in range(3)]
STAMPS = [START + index * PERIOD for index in range(3)]


def rows(values, separator=" "):
    return "".join(separator.join(map(str, row)) + "\n" for row in values)


def tum(indices, separator=" "):
    poses = [values_of(planar(2 * index, 1, 0, 0.1 * index)) for index in indices]
    stamps = [f"1700000000.{123456789 + round(index * PERIOD):09}" for index in indices]
    return rows(([at, *pose] for at, pose in zip(stamps, poses, strict=True)), separator)


def folder_of(tmp_path, files, names=("8", "9", "10")):
    (tmp_path / "lidar").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    clouds = [tmp_path / "lidar" / f"{name}.pcd" for name in names]
    for cloud in clouds:
        cloud.touch()
    return clouds


CAMERA = np.array([[0, -1, 0, 0.1], [0, 0, -1, -0.1], [1, 0, 0, -0.3], [0, 0, 0, 1]])
OF_CAMERA = rows((CAMERA @ pose @ np.linalg.inv(CAMERA))[:3].ravel() for pose in POSES)
TIMES = rows([at] for at in STAMPS)


@pytest.mark.parametrize(
    "files, stamps",
    [
        ({"poses.txt": rows(pose[:3].ravel() for pose in POSES)}, None),
        ({"poses.txt": rows(pose.ravel() for pose in POSES), "times.txt": TIMES}, STAMPS),
        ({"poses.txt": OF_CAMERA, "calib.txt": "Tr: " + rows([CAMERA[:3].ravel()])}, None),
        ({"lidar/poses.txt": "# timestamp tx ty tz qx qy qz qw\n" + tum([0, 1, 2])}, STAMPS),
        ({"Poses.CSV": "Drive\nTime;X;Y;Z;QX;QY;QZ;QW\n\n" + tum([0, 1, 2], ";")}, STAMPS),
        ({"poses.txt": tum([-1, 0.5, 1.7, 4]), "times.txt": TIMES}, STAMPS),
    ],
)
def test_a_folders_tables(tmp_path, files, stamps):
    clouds = folder_of(tmp_path, files)
    timeline = Timeline(clouds[1])
    assert timeline.stamps == stamps == stamps_of(clouds) and timeline.index(clouds[2]) == 2
    np.testing.assert_allclose(timeline.poses, POSES, atol=1e-9)
    assert Timeline(clouds[0], "none").poses is None


def test_names_that_are_stamps(tmp_path):
    clouds = folder_of(tmp_path, {"path.tum": tum([0, 2])}, (f"top_{at}" for at in STAMPS))
    np.testing.assert_allclose(Timeline(clouds[0], tmp_path / "path.tum").poses, POSES, atol=1e-9)


def test_our_table_names_its_clouds_wherever_they_are_moved(tmp_path):
    files = ["x/a.1.pcd", "x/a.2.pcd", "x/a.3.pcd"]
    (tmp_path / "poses.csv").write_bytes(pose_table_text(files, STAMPS, [None, *POSES[1:]]))
    first, last = tmp_path / "train/points/a.1.pcd", tmp_path / "val/points/a.3.pcd"
    for cloud in (first, last):
        cloud.parent.mkdir(parents=True)
        cloud.touch()
    timeline = Timeline(last)
    assert timeline.stamps == STAMPS and timeline.poses[0] is None
    assert [timeline.file(index) for index in range(3)] == [first, None, last]
    np.testing.assert_allclose(timeline.poses[timeline.index(last)], POSES[2], atol=1e-8)
    for count in (1, 2, 3):
        (tmp_path / "times.csv").write_bytes(pose_table_text(files[:count], STAMPS[:count], []))
        assert read_pose_table(tmp_path / "times.csv")[1:4] == (files[:count], STAMPS[:count], None)


@pytest.mark.parametrize(
    "text, words",
    [
        (tum([0, 1]), "2 rows for the 3 clouds"),
        (tum([0, 1, 1]), "line 3: its stamp is not after"),
        (OF_CAMERA, "as a camera's do"),
        (rows([[1, 0, 0, 0, 0, 0]] * 3), "6 values a row"),
        (rows([[at, 0, 0, 0, 0, 0, 0, 2] for at in range(3)]), "line 1: qx qy qz qw are not"),
        (rows(pose.T.ravel() for pose in POSES), "line 1: not a rotation"),
        ("time,px,py,pz,ow,ox,oy,oz\n" + tum([0, 1, 2], ","), "the columns time, px"),
    ],
)
def test_tables_that_do_not_fit_are_refused(tmp_path, text, words):
    with pytest.raises(ValueError, match=words):
        Timeline(folder_of(tmp_path, {"poses.txt": text})[0])


def test_names_that_are_stamps_go_by_their_value_whatever_their_decimals(tmp_path):
    names = [
        f"scan_{stamp}" for stamp in (1700000000.9, 1700000001.05, 1700000001.125, 1700000001.2)
    ]
    for name in names:
        np.zeros((1, 4), np.float32).tofile(tmp_path / f"{name}.bin")
    assert Timeline(tmp_path / f"{names[0]}.bin").names == names
