"""Following boxes from frame to frame. Importing this registers the tracker."""

from mmsparse.tracking.tracker import Tracker

__all__ = ["Tracker"]
