"""Reads back what an HTML viewer was given to draw."""

import json
import re


def scene_of(path):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text())[1])


def counts(scene):
    return {kind["name"]: kind["points"] for kind in scene["classes"]}
