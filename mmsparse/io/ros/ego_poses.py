"""Where a recording's sensor was, by its transforms or its odometry."""

import warnings
from array import array
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mmsparse.io.limits import blaming
from mmsparse.io.poses import STILL, PoseAt, Trajectory
from mmsparse.io.ros.bag import ODOMETRY, TRANSFORMS, Bag, decode, stamp_of

# ROS's names for frames that stand still. Odometry comes first, as it alone never jumps.
_WORLDS = ("odom", "odom_combined", "map", "world", "earth")


class _Link(NamedTuple):
    topic: str  # of odometry; empty for a transform
    parent: str
    child: str


class EgoPoses:
    """The transforms and odometry of a bag, which are read in one pass."""

    def __init__(self, bag: Bag) -> None:
        self._path = bag.path
        samples: dict[_Link, tuple[array, array]] = defaultdict(lambda: (array("q"), array("d")))
        for link, stamp, place, turn in _samples(bag):
            values = (place.x, place.y, place.z, turn.x, turn.y, turn.z, turn.w)
            if np.isfinite(sum(values)) and any(values[3:]):  # as ROS itself ignores the others
                if stamp is None:  # a static transform holds at all times, until it is replaced
                    samples.pop(link, None)
                samples[link][0].append(stamp or 0)
                samples[link][1].extend(values)
        self._links = {link: Trajectory(*sample) for link, sample in samples.items()}
        self._odometry = sorted(link for link in self._links if link.topic)

    def of_frame(self, frame: str, choice: str | None) -> tuple[PoseAt, str] | None:
        """The poses of `frame`, and words for their source. None if the bag has none.

        `choice` is a topic of odometry, or a frame above `frame` that is taken to stand still.
        """
        above = self._ancestors(frame := frame.lstrip("/"))
        if choice is not None:
            return self._chosen(frame, above, choice)
        fixed = [name for world in _WORLDS for name in above if name.split("/")[-1] == world]
        fixed += [link.parent for link in self._odometry if link.parent in above]
        moving = [name for name in fixed if self._moves(above[name]) or name == frame]
        if moving:
            return self._by_transforms(above, moving[0])
        if len(self._odometry) > 1:
            raise ValueError(f"{self._path} has several odometries: {self._way_out(above)}")
        if self._odometry:
            return self._by_odometry(frame, self._odometry[0], chosen=False)
        root = list(above)[-1]
        if fixed or self._moves(above[root]):
            return self._by_transforms(above, root)
        if adrift := [link for link in self._links if link.parent.split("/")[-1] in _WORLDS]:
            raise ValueError(
                f"{self._path}: no transform links the clouds' frame, {frame}, to "
                f"{adrift[0].parent}: {self._way_out(above)}"
            )
        return None

    def _chosen(self, frame: str, above: dict[str, list[_Link]], choice: str) -> tuple[PoseAt, str]:
        name = choice.lstrip("/")
        topics = [link for link in self._odometry if link.topic.lstrip("/") == name]
        if len(topics) == 1 and (choice != name or name not in above):
            return self._by_odometry(frame, topics[0], chosen=True)
        if name in above:
            return self._by_transforms(above, name)
        raise ValueError(f"{self._path} has no poses called {choice}: {self._way_out(above)}")

    def _by_transforms(self, above: dict[str, list[_Link]], world: str) -> tuple[PoseAt, str]:
        return self._composed(above[world], []), f"the transforms to {world}"

    def _by_odometry(self, frame: str, link: _Link, chosen: bool) -> tuple[PoseAt, str]:
        """Its child may lie on another branch of the transforms than the clouds' frame does."""
        ours, theirs = self._ancestors(frame), self._ancestors(link.child)
        if common := [name for name in ours if name in theirs]:
            return self._composed(ours[common[0]], theirs[common[0]], link), link.topic
        problem = (
            f"{self._path}: no transform links the clouds' frame, {frame}, to that of "
            f"{link.topic}, {link.child or 'which has no name'}"
        )
        if not chosen:
            raise ValueError(
                f"{problem}. Give --poses {link.topic} if the two are the same, a file of poses, "
                f"or --poses {STILL}"
            )
        warnings.warn(f"{problem}; they are taken to be the same", stacklevel=1)
        return self._composed([link], []), link.topic

    def _composed(self, up: list[_Link], down: list[_Link], *then: _Link) -> PoseAt:
        def pose_at(stamp: int) -> np.ndarray | None:
            pose = np.eye(4)
            for link, inverse in steps:
                if (step := self._links[link].at(stamp)) is None:
                    return None
                pose = (np.linalg.inv(step) if inverse else step) @ pose
            return pose

        steps = [(link, False) for link in up] + [(link, True) for link in reversed(down)]
        steps += [(link, False) for link in then]
        return pose_at

    def _ancestors(self, frame: str) -> dict[str, list[_Link]]:
        """`frame` and those above it, nearest first, each with the transforms that lead there."""
        above: dict[str, list[_Link]] = {frame: []}
        while links := [link for link in self._links if link.child == frame and not link.topic]:
            if links[1:] or links[0].parent in above:
                parents = " and ".join(link.parent for link in links)
                raise ValueError(
                    f"{self._path}: its transforms are no tree, as {frame} lies below {parents}. "
                    f"Give --poses a file of poses, or {STILL}"
                )
            above[links[0].parent] = [*above[frame], links[0]]
            frame = links[0].parent
        return above

    def _moves(self, links: list[_Link]) -> bool:
        return any(self._links[link].moves for link in links)

    def _way_out(self, above: dict[str, list[_Link]]) -> str:
        choices = [*dict.fromkeys(link.topic for link in self._odometry), *list(above)[1:], STILL]
        return f"give --poses a file of poses, or one of {', '.join(choices)}"


def _samples(bag: Bag) -> Iterator[tuple[_Link, int | None, Any, Any]]:
    """Each transform and odometry message, with its stamp unless static, its place and its turn."""
    odometry = bag.channels(ODOMETRY)
    transforms = [c for c in bag.channels(TRANSFORMS) if c.topic.endswith(("tf", "tf_static"))]
    for raw in bag.messages({*odometry, *transforms}) if odometry or transforms else ():
        with blaming(bag.path, f"a recording of poses on {raw.channel.topic}"):
            message = decode(raw)
        if raw.channel in odometry:
            link, pose = _link(raw.channel.topic, message), message.pose.pose
            yield link, stamp_of(message.header, raw), pose.position, pose.orientation
            continue
        for one in message.transforms:
            stamp = None if raw.channel.topic.endswith("static") else stamp_of(one.header, raw)
            yield _link("", one), stamp, one.transform.translation, one.transform.rotation


def _link(topic: str, message: Any) -> _Link:
    return _Link(topic, message.header.frame_id.lstrip("/"), message.child_frame_id.lstrip("/"))
