"""A ROS 2 node that takes sensor_msgs/PointCloud2 and gives boxes as a MarkerArray for RViz.

    python detector_node.py model.pth --ros-args -r points:=/ouster/points

docs/ros2.md describes it.
"""

import argparse
import contextlib
from pathlib import Path

import rclpy
from rclpy.executors import ExternalShutdownException
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.utilities import remove_ros_args
from sensor_msgs.msg import PointCloud2
from visualization_msgs.msg import MarkerArray

from mmsparse import load_model
from mmsparse.inference import Predictor
from mmsparse.io.cloud_message import cloud_of_message
from mmsparse.io.limits import blaming
from mmsparse.io.ros.bag import CLOUD, message_types
from mmsparse.io.ros.messages import markers
from mmsparse.visualization.colours import class_colour


class Detector(Node):
    """Messages come and go serialised, which spares rclpy making a Python object of each part."""

    def __init__(self, model: Predictor, min_score: float) -> None:
        super().__init__("mmsparse_detector")
        self.model, self.min_score, self.types = model, min_score, message_types()
        self.boxes = self.create_publisher(MarkerArray, "boxes", 1)
        self.waiting = self.create_timer(0.2, self.subscribe)
        self.get_logger().info(f"waiting for clouds on {self.resolve_topic_name('points')}")

    def subscribe(self) -> None:
        """As reliably as the driver allows: with best effort, most large clouds can be lost."""
        drivers = self.get_publishers_info_by_topic("points")
        if not drivers:
            return
        self.waiting.cancel()
        reliable = all(one.qos_profile.reliability == ReliabilityPolicy.RELIABLE for one in drivers)
        policy = ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT
        newest = QoSProfile(depth=1, reliability=policy)  # so a slow model never falls behind
        self.create_subscription(PointCloud2, "points", self.on_cloud, newest, raw=True)

    def on_cloud(self, data: bytes) -> None:
        try:
            with blaming(name := Path("the cloud"), "a PointCloud2"):
                message = self.types.deserialize_cdr(data, CLOUD)
                cloud = cloud_of_message(name, message)
            boxes = self.model.predict(cloud, min_score=self.min_score).to_boxes()
        except (ValueError, FloatingPointError) as error:
            self.get_logger().error(str(error))  # an empty array would say that nothing is there
            return
        found = markers(message.header, boxes, [class_colour(name) for name in boxes.names])
        self.boxes.publish(bytes(self.types.serialize_cdr(found, found.__msgtype__)))


def main() -> None:
    parser = argparse.ArgumentParser(description="Publishes the boxes in `points` on `boxes`.")
    parser.add_argument("checkpoint", type=Path, help="a detector's .pth file")
    parser.add_argument("--min-score", type=float, default=0.3, help="from 0 to 1 (default: 0.3)")
    args = parser.parse_args(remove_ros_args()[1:])
    if not 0 <= args.min_score <= 1:
        parser.error("--min-score must be from 0 to 1")
    model = load_model(args.checkpoint)
    if model.task != "detection":
        parser.error(f"{args.checkpoint} labels points, and this node needs a detector")
    if model.encoding.sweeps:
        parser.error(f"{args.checkpoint} needs sweeps, which this node does not join")

    rclpy.init()
    with contextlib.suppress(KeyboardInterrupt, ExternalShutdownException):
        rclpy.spin(Detector(model, args.min_score))
    rclpy.try_shutdown()


if __name__ == "__main__":
    main()
