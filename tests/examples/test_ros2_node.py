"""The ROS 2 node on serialised messages. A stand-in for rclpy delivers them."""

import runpy
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from project_files import ROOT
from recording_files import STORE, cloud_message
from toy_checkpoints import cloud, save_lively
from toy_configs import pointpillars, segmentor

from mmsparse import load_model

CLOUD, MARKERS = "sensor_msgs/msg/PointCloud2", "visualization_msgs/msg/MarkerArray"
DELETE_ALL = 3


class Node:
    def __init__(self, name):
        self.sent, self.errors, self.drivers, self.quality = [], [], [], None

    def create_timer(self, seconds, callback):
        self.tick = callback
        return SimpleNamespace(cancel=lambda: delattr(self, "tick"))

    def resolve_topic_name(self, topic):
        return f"/{topic}"

    def get_publishers_info_by_topic(self, topic):
        return [SimpleNamespace(qos_profile=SimpleNamespace(reliability=r)) for r in self.drivers]

    def create_publisher(self, kind, topic, quality):
        assert topic == "boxes"
        return SimpleNamespace(publish=self.sent.append)

    def create_subscription(self, kind, topic, callback, quality, raw):
        assert topic == "points" and raw
        self.deliver, self.quality = callback, quality

    def get_logger(self):
        return SimpleNamespace(error=self.errors.append, info=print)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_lively(pointpillars(), tmp_path_factory.mktemp("node") / "model.pth")


@pytest.fixture
def start(monkeypatch):
    """Runs the script with some arguments, and gives its node once that has found a driver."""
    ros = MagicMock(Node=Node, ExternalShutdownException=InterruptedError, QoSProfile=dict)
    ros.ReliabilityPolicy = SimpleNamespace(RELIABLE="reliable", BEST_EFFORT="best effort")
    parts = ("", ".executors", ".node", ".qos", ".utilities")
    for name in (*(f"rclpy{part}" for part in parts), "sensor_msgs.msg", "visualization_msgs.msg"):
        monkeypatch.setitem(sys.modules, name, ros)

    def run(*arguments, drivers=("reliable",)):
        ros.remove_ros_args.return_value = ["detector_node.py", *map(str, arguments)]
        runpy.run_path(str(ROOT / "examples/ros2/detector_node.py"), run_name="__main__")
        node = ros.spin.call_args.args[0]
        node.tick()
        assert node.quality is None
        node.drivers = drivers
        node.tick()
        assert not hasattr(node, "tick")
        return node

    return run


def serialised(message):
    return bytes(STORE.serialize_cdr(message, CLOUD))


def assert_shows(node, data, want):
    node.deliver(data)
    assert type(node.sent[-1]) is bytes  # all that rclpy publishes as it is
    cleared, *shown = STORE.deserialize_cdr(node.sent.pop(), MARKERS).markers
    header = STORE.deserialize_cdr(data, CLOUD).header
    assert cleared.action == DELETE_ALL and all(one.header == header for one in (cleared, *shown))
    cubes = [one for one in shown if one.ns != "captions"]
    assert [one.ns for one in cubes] == [want.classes[label] for label in want.labels]
    for cube, box in zip(cubes, want.boxes, strict=True):
        at, size, turn = cube.pose.position, cube.scale, cube.pose.orientation
        got = at.x, at.y, at.z - size.z / 2, size.x, size.y, size.z, 2 * np.arctan2(turn.z, turn.w)
        np.testing.assert_allclose(got, box, atol=1e-5)


def test_the_markers_are_predicts_boxes(start, checkpoint):
    model, points = load_model(checkpoint), cloud(2000)
    every = model.predict(points)
    least = float(np.median(every.scores))
    node = start(checkpoint, "--min-score", least)
    assert 0 < len(every.from_score(least).labels) < len(every.labels)
    for one in (points, points[:300], points[:0]):
        assert_shows(node, serialised(cloud_message(one)), model.predict(one, min_score=least))


def test_a_real_drivers_message(start, checkpoint, shared):
    data = shared("data/ros/dds_message.bin").read_bytes()
    records = STORE.deserialize_cdr(data, CLOUD).data.view("4f4, V10")["f0"]
    want = load_model(checkpoint).predict(records[records[:, :3].any(1)], min_score=0.3)
    assert len(want.labels)
    assert_shows(start(checkpoint), data, want)


def test_an_unfit_cloud_is_logged_and_the_node_goes_on(start, checkpoint):
    node, good = start(checkpoint), cloud_message(cloud(500))
    for data, cause in (
        (serialised(good)[:-50], "damaged"),
        (serialised(replace(good, width=501)), "501"),
        (serialised(cloud_message(cloud(500)[:, :3])), "no field intensity"),
        (serialised(cloud_message(cloud(500) * 1000)), "outside the model's range"),
    ):
        node.deliver(data)
        assert cause in node.errors.pop() and not node.sent
    node.deliver(serialised(good))
    assert len(node.sent) == 1 and not node.errors


def test_it_subscribes_as_reliably_as_its_drivers_publish(start, checkpoint):
    for drivers in (["reliable"], ["reliable", "best effort"]):
        assert start(checkpoint, drivers=drivers).quality == dict(depth=1, reliability=drivers[-1])


def test_refusals(start, checkpoint, tmp_path, capsys):
    swept = pointpillars(
        model__in_channels=4, train_dataset=dict(type="FolderDataset", fields={}, sweeps=2)
    )
    for arguments, cause in (
        ([checkpoint, "--min-score", 30], "from 0 to 1"),
        ([save_lively(segmentor(), tmp_path / "labels.pth")], "needs a detector"),
        ([save_lively(swept, tmp_path / "swept.pth")], "needs sweeps"),
    ):
        with pytest.raises(SystemExit):
            start(*arguments)
        assert cause in capsys.readouterr().err
