"""`show PREDICTION --labels TRUTH`."""

import json
from pathlib import Path

import numpy as np
import pytest
from cloud_files import write_cloud
from disk import write
from viewer_pages import counts, frames_of, page_of, scene_of

from mmsparse import io
from mmsparse.__main__ import main
from mmsparse.io.prediction_record import PredictionRecord

TRUTH = np.repeat([2, 6, 9], [20, 15, 5])
PREDICTED = np.repeat([2, 6], [23, 17])
ERRORS = {"right": 32, "not scored": 5, "roof as soil": 3}


@pytest.fixture(autouse=True)
def tile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    io.write_point_labels(write_cloud(tmp_path, "old.las"), "site/a.las", TRUTH)


def predict(cloud, name, labels=PREDICTED, field=None, classes=(("soil", 2), ("roof", 6))):
    """Leaves in out/ what `predict` does."""
    out = Path("out").absolute()
    io.write_point_labels(cloud, out / name, labels, field)
    legend = (out / name).with_name("_classes.json")
    write(legend, json.dumps({"classes": [{"name": name, "id": id} for name, id in classes]}))
    PredictionRecord(out).add(Path(cloud), out / name)
    PredictionRecord(out).add(legend, legend)


def shown(*arguments):
    assert main(["show", *arguments, "-o", "view.html"]) == 0
    return counts(scene_of(Path("view.html")))


@pytest.mark.parametrize("name", ["a.las", "west/a.las"])
def test_errors_against_a_copy_a_label_file_or_a_folder(name, capsys):
    predict("site/a.las", name)
    write(Path("a.labels"), "".join(f"{label}\n" for label in TRUTH))
    for truth in ("site/a.las", "site", "a.labels"):
        assert shown(f"out/{name}", "--labels", truth) == ERRORS
        assert "3 of 35 scored points are wrong (8.6%)" in capsys.readouterr().out
    legends = page_of(Path("view.html"))["legends"]
    assert [legend["name"] for legend in legends] == ["errors", "predicted", "true"]


def test_predicted_labels_are_still_drawn_on_their_cloud():
    predict("site/a.las", "a.las")
    assert shown("site/a.las", "--labels", "out") == {"soil": 23, "roof": 17}
    truth = {"ground": 20, "building": 15, "water": 5}
    assert shown("out/a.las", "--labels", "site", "--alone") == truth


def test_another_programs_prediction_is_scored_on_every_class():
    io.write_point_labels("site/a.las", "theirs.las", PREDICTED)
    errors = {"right": 32, "water as building": 5, "building as ground": 3}
    assert shown("theirs.las", "--labels", "site/a.las") == errors


def test_labels_in_another_field_are_not_mistaken_for_the_truth_that_it_kept():
    predict("site/a.las", "a.las", field="guess")
    write(Path("a.labels"), "".join(f"{label}\n" for label in TRUTH))
    assert shown("out/a.las") == {"soil": 23, "roof": 17}
    assert shown("out/a.las", "--labels", "a.labels") == ERRORS
    Path("site").rename("moved")
    assert shown("out/a.las", "--labels", "moved") == ERRORS
    for truth in ("moved", "a.labels"):
        assert shown("out/a.las", "--labels", truth, "--field", "guess") == ERRORS


def test_the_truth_may_merge_number_or_name_its_classes_otherwise():
    predict("site/a.las", "a.las", classes=[("soil", 2), ("soil", 9), ("roof", 6)])
    assert shown("out/a.las", "--labels", "site") == {
        "right": 32,
        "soil as roof": 5,
        "roof as soil": 3,
    }
    write(Path("gt/a.labels"), "6\n" * 20 + "2\n" * 15 + "1\n" * 5)
    write(Path("gt/classes.txt"), "6 Soil\n2 Roof\n1 pond\n")
    write(Path("names/a.labels"), "SOIL\n" * 20 + "roof\n" * 15 + "pond\n" * 5)
    assert shown("out/a.las", "--labels", "gt") == shown("out/a.las", "--labels", "names") == ERRORS


def test_a_label_file_stands_for_its_scan_and_a_folder_of_them_plays():
    points = np.random.default_rng(0).uniform(1, 9, (40, 4)).astype("<f4")
    for name, labels in [("9", PREDICTED), ("10", np.full(40, 2))]:
        write(Path(f"scans/velodyne/{name}.bin"), points.tobytes())
        write(Path(f"scans/labels/{name}.label"), TRUTH.astype("<u4").tobytes())
        predict(f"scans/velodyne/{name}.bin", f"{name}.label", labels)
    assert shown("out/9.label") == {"soil": 23, "roof": 17}
    assert shown("out/9.label", "--labels", "scans/labels") == ERRORS
    assert main(["show", "out", "--labels", "scans/labels"]) == 0
    second = {"right": 20, "not scored": 5, "roof as soil": 15}
    assert list(map(counts, frames_of(Path("out_view.html")))) == [ERRORS, second]


def test_other_points_are_not_compared(capsys):
    write(Path("a.csv"), "x,y,z,label\n0,0,0,1\n1,1,1,2\n")
    write(Path("b.csv"), "x,y,z,label\n1,1,1,2\n0,0,0,1\n")
    assert main(["show", "a.csv", "--labels", "b.csv"]) == 1
    assert "in the same order" in capsys.readouterr().err
