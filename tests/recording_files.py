"""Recordings to test with, written by rosbags and mcap."""

import numpy as np
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

STORE = get_typestore(Stores.ROS2_HUMBLE)
START, PERIOD = 1_700_000_000_123_456_789, 100_000_000  # nanoseconds
DATATYPES = {"i1": 1, "u1": 2, "i2": 3, "u2": 4, "i4": 5, "u4": 6, "f4": 7, "f8": 8}


def make(name, *values):
    package, kind = name.split("/")
    return STORE.types[f"{package}/msg/{kind}"](*values)


def header(stamp, frame):
    return make("std_msgs/Header", make("builtin_interfaces/Time", *divmod(stamp, 10**9)), frame)


def cloud_message(points, stamp=START, frame="lidar", row_padding=0):
    """Of (N, 3 or 4) numbers, or of (N,) or (H, W) records in their own layout."""
    if not points.dtype.names:
        names = ["x", "y", "z", "intensity"][: points.shape[1]]
        points = np.rec.fromarrays(points.T.astype("<f4"), names=names)
    points = np.atleast_2d(points)
    fields = [
        make(
            "sensor_msgs/PointField",
            name,
            at,
            DATATYPES[kind.base.str[1:]],
            kind.itemsize // kind.base.itemsize,
        )
        for name, (kind, at) in points.dtype.fields.items()
    ]
    data = b"".join(row.tobytes() + b"\xff" * row_padding for row in points)
    big_endian, row_step = points.dtype["x"].str[0] == ">", len(data) // len(points)
    layout = (*points.shape, fields, big_endian, points.itemsize, row_step)
    data = np.frombuffer(data, np.uint8)
    return make("sensor_msgs/PointCloud2", header(stamp, frame), *layout, data, True)


def _place(xyz, yaw, kind):
    turn = make("geometry_msgs/Quaternion", 0.0, 0.0, np.sin(yaw / 2), np.cos(yaw / 2))
    return make(f"geometry_msgs/{kind}", *map(float, xyz)), turn


def transform_message(stamp, parent, child, xyz, yaw=0.0):
    move = make("geometry_msgs/Transform", *_place(xyz, yaw, "Vector3"))
    stamped = make("geometry_msgs/TransformStamped", header(stamp, parent), child, move)
    return make("tf2_msgs/TFMessage", [stamped])


def odometry_message(stamp, parent, child, xyz, yaw=0.0):
    pose = make("geometry_msgs/Pose", *_place(xyz, yaw, "Point"))
    still = make("geometry_msgs/Vector3", 0.0, 0.0, 0.0)
    twist = make("geometry_msgs/Twist", still, still)
    pose = make("geometry_msgs/PoseWithCovariance", pose, np.zeros(36))
    twist = make("geometry_msgs/TwistWithCovariance", twist, np.zeros(36))
    return make("nav_msgs/Odometry", header(stamp, parent), child, pose, twist)


def write_recording(path, clouds, others=(), topic="/points", **options):
    """Clouds at 10 Hz from START, and `others`, which are (topic, time, message)."""
    stamps = [START + index * PERIOD for index in range(len(clouds))]
    own = [(topic, at, cloud_message(one, at)) for at, one in zip(stamps, clouds, strict=True)]
    return write_messages(path, sorted([*own, *others], key=lambda one: one[1]), **options)


def write_messages(path, messages, compression=None, storage="SQLITE3", **options):
    """A .bag, a bare .mcap, or else the folder of a ROS 2 bag."""
    if path.suffix == ".mcap":
        return _write_mcap(path, messages, compression or "NONE", **options)
    if ros1 := path.suffix == ".bag":
        writer = rosbag1.Writer(path)
        if compression:
            writer.set_compression(writer.CompressionFormat[compression])
        writer.chunk_threshold = options.get("chunk_size", 1 << 20)
    else:
        writer = rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin[storage])
        if compression:
            mode = rosbag2.CompressionMode[compression]
            writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
    connections = {}
    with writer:
        for topic, time, message in messages:
            kind = message.__msgtype__
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, kind, typestore=STORE)
            data = STORE.serialize_cdr(message, kind)
            writer.write(connections[topic], time, STORE.cdr_to_ros1(data, kind) if ros1 else data)
    return path


def _write_mcap(path, messages, compression, **options):
    with open(path, "wb") as file:
        writer, channels = McapWriter(file, compression=CompressionType[compression], **options), {}
        writer.start("ros2")
        for topic, time, message in messages:
            kind = message.__msgtype__
            if topic not in channels:
                definition = STORE.generate_msgdef(kind, ros_version=2)[0].encode()
                schema = writer.register_schema(kind, "ros2msg", definition)
                channels[topic] = writer.register_channel(topic, "cdr", schema)
            writer.add_message(channels[topic], time, STORE.serialize_cdr(message, kind), time)
        writer.finish()
    return path
