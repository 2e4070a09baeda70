import json

import pytest

from mmsparse import io
from mmsparse.io.box_notes import read_box_notes

BOXES = io.Boxes([[1, 2, 3, 4, 2, 1.5, 0]], ["Car"])
NOTES = {"stamp": 1_700_000_000_123_456_789, "point_range": (0, -40, -3, 70.4, 40, 1)}


def test_a_stamp_and_a_range_are_kept_exactly(tmp_path):
    io.write_boxes(tmp_path / "a.json", BOXES, **NOTES)
    assert read_box_notes(tmp_path / "a.json")._asdict() == NOTES
    assert io.read_boxes(tmp_path / "a.json").names == ["Car"]
    (tmp_path / "a.json").write_text('{"format": "mmsparse-boxes", "stamp": 1.5e9}')
    assert repr(read_box_notes(tmp_path / "a.json").stamp) == "1500000000"
    io.write_boxes(tmp_path / "a.json", BOXES)
    assert read_box_notes(tmp_path / "a.json") == (None, None)


@pytest.mark.parametrize(
    "note", [{"stamp": 1.5}, {"stamp": "noon"}, {"point_range": [1, 2]}, {"point_range": "far"}]
)
def test_bad_notes_name_their_file(tmp_path, note):
    path = tmp_path / "a.json"
    io.write_boxes(path, BOXES)
    path.write_text(json.dumps(json.loads(path.read_text()) | note))
    with pytest.raises(ValueError, match=rf"a\.json: .*{next(iter(note))}"):
        read_box_notes(path)
