"""Writing ROS 2 messages to an MCAP file."""

from typing import Any, BinaryIO

from mcap.writer import Writer

from mmsparse.io.ros.bag import message_types


class McapWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._writer, self._channels = Writer(file), dict[str, int]()
        self._writer.start("ros2")

    def add(self, topic: str, time: int, message: Any) -> None:
        types, kind = message_types(), message.__msgtype__
        if topic not in self._channels:
            definition, _ = types.generate_msgdef(kind, ros_version=2)
            schema = self._writer.register_schema(kind, "ros2msg", definition.encode())
            quality = {"offered_qos_profiles": ""}  # which rosbag2 looks for
            self._channels[topic] = self._writer.register_channel(topic, "cdr", schema, quality)
        data = types.serialize_cdr(message, kind)
        self._writer.add_message(self._channels[topic], time, data, time)

    def finish(self) -> None:
        self._writer.finish()
