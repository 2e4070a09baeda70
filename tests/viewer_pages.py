"""Reads back what an HTML viewer was given to draw."""

import base64
import json
import re

import numpy as np


def _elements(path, attribute):
    pattern = rf'<script {attribute} type="application/json">(.*?)</script>'
    return list(map(json.loads, re.findall(pattern, path.read_text())))


def page_of(path):
    return _elements(path, 'id="page"')[0]


def frames_of(path):
    return _elements(path, 'class="frame"')


def scene_of(path):
    (frame,) = frames_of(path)
    return frame


def values_of(column, count):
    stored = np.zeros(count, int)
    if column["size"]:
        stored = np.frombuffer(base64.b64decode(column["data"]), f"<{column['type']}")
    if "decimals" not in column:
        return stored
    return (column["base"] + stored.astype(np.int64)) / 10 ** column["decimals"]


def counts(scene):
    """Of the labelling that is shown first."""
    return {k["name"]: k["points"] for one in scene["labellings"][:1] for k in one["classes"]}


def classes_of(scene):
    """The name of each point's class, in the labelling that is shown first."""
    labelling = scene["labellings"][0]
    labels = values_of(labelling["labels"], scene["count"])
    return [labelling["classes"][int(label)]["name"] for label in labels]
