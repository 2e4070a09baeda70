import json

import numpy as np
import pytest

from mmsparse.io import Boxes, read_boxes, read_kitti_tracks, write_boxes

BOX = [1, 2, 0, 4, 2, 1.5, 0]


def test_our_json_keeps_ids(tmp_path):
    write_boxes(tmp_path / "a.json", Boxes([BOX] * 3, ["Car"] * 3, ids=[7, -1, 0]))
    items = json.loads((tmp_path / "a.json").read_text())["boxes"]
    assert [item.get("id") for item in items] == [7, None, 0]
    assert read_boxes(tmp_path / "a.json").ids.tolist() == [7, -1, 0]
    write_boxes(tmp_path / "a.json", Boxes([BOX], ["Car"]))
    assert read_boxes(tmp_path / "a.json").ids is None


def test_sustech_ids_may_be_any_text(tmp_path):
    psr = {key: dict(x=0.1, y=0.1, z=1) for key in ("position", "scale", "rotation")}
    typed = ["4", 12, "", "red van", "blue van", "red van"]
    items = [dict(psr=psr, obj_type="Car", obj_id=text) for text in typed]
    (tmp_path / "a.json").write_text(json.dumps(items))
    boxes = read_boxes(tmp_path / "a.json")
    assert boxes.ids[:3].tolist() == [4, 12, -1]
    assert boxes.ids[3] == boxes.ids[5] != boxes.ids[4]
    write_boxes(tmp_path / "b.json", boxes)
    np.testing.assert_array_equal(read_boxes(tmp_path / "b.json").ids, boxes.ids)


def test_a_column_of_ids_is_kept(tmp_path):
    text = "id,Track ID,class,x,y,z,dx,dy,dz,yaw\n1,9,Car,1,2,0,4,2,1,0\n2,,Car,1,2,0,4,2,1,0\n"
    (tmp_path / "a.csv").write_text(text)
    assert read_boxes(tmp_path / "a.csv").ids.tolist() == [9, -1]


def test_rows_are_picked_with_all_their_columns():
    boxes = Boxes([BOX] * 3, ["a", "b", "c"], [0.1, 0.2, 0.3], ids=[5, 6, 7])
    picked = boxes[boxes.scores > 0.15]
    assert (picked.names, picked.ids.tolist(), picked.velocities) == (["b", "c"], [6, 7], None)
    with pytest.raises(ValueError, match=r"ids must be \(3,\)"):
        Boxes([BOX] * 3, ["a", "b", "c"], ids=[5])


CALIBRATION = """P2: 700 0 600 0 0 700 170 0 0 0 1 0
R_rect 1 0 0 0 1 0 0 0 1
Tr_velo_cam 0 -1 0 0 0 0 -1 0 1 0 0 0
"""
TRACKS = """0 -1 DontCare -1 -1 -10 1 2 3 4 -1000 -1000 -1000 -10 -1 -1 -1
0 4 Car 0 0 0.1 10 20 30 40 1.5 1.6 3.9 2.0 1.7 20.0 0.0
2 4 Car 0 0 0.1 10 20 30 40 1.5 1.6 3.9 2.0 1.7 21.0 0.0
"""


def kitti_tracks(folder, text):
    (folder / "calib.txt").write_text(CALIBRATION)
    (folder / "0001.txt").write_text(text)
    return read_kitti_tracks(folder / "0001.txt", folder / "calib.txt")


@pytest.mark.parametrize("text", [TRACKS, "Drive 1\n\n" + TRACKS.replace(" ", ";").lower()])
def test_kittis_tracking_labels(tmp_path, text):
    frames = kitti_tracks(tmp_path, text)
    assert [boxes.ids.tolist() for boxes in frames] == [[4], [], [4]]
    assert frames[2].names == ["Car"]
    np.testing.assert_allclose(frames[2].boxes, [[21, -2, -1.7, 3.9, 1.6, 1.5, -np.pi / 2]], 1e-6)


@pytest.mark.parametrize("text", [TRACKS[:-5], TRACKS.replace("2 4 Car", "2.5 4 Car")])
def test_a_damaged_tracking_label_is_named(tmp_path, text):
    with pytest.raises(ValueError, match=r"0001\.txt, line 3"):
        kitti_tracks(tmp_path, text)
