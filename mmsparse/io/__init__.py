"""Clouds, boxes and labels in files. Every error names its file."""

from mmsparse.io.box_json import read_class_names
from mmsparse.io.boxes import BOX_SUFFIXES, Boxes, box_dependencies, read_boxes, write_boxes
from mmsparse.io.cloud import PointCloud
from mmsparse.io.fields import LABEL_FIELDS
from mmsparse.io.kitti_tracks import read_kitti_tracks
from mmsparse.io.labelled_copy import labelled_side_files, labelled_suffix, write_point_labels
from mmsparse.io.point_labels import POINT_LABEL_SUFFIXES, read_point_labels
from mmsparse.io.points import POINT_SUFFIXES, read_points
from mmsparse.io.recording import RecordedFrame, Recording, is_recording
from mmsparse.io.recording_poses import RecordingPoses, read_poses
from mmsparse.io.scans import read_scan

__all__ = [
    "BOX_SUFFIXES",
    "LABEL_FIELDS",
    "POINT_LABEL_SUFFIXES",
    "POINT_SUFFIXES",
    "Boxes",
    "PointCloud",
    "RecordedFrame",
    "Recording",
    "RecordingPoses",
    "box_dependencies",
    "is_recording",
    "labelled_side_files",
    "labelled_suffix",
    "read_boxes",
    "read_class_names",
    "read_kitti_tracks",
    "read_point_labels",
    "read_points",
    "read_poses",
    "read_scan",
    "write_boxes",
    "write_point_labels",
]
