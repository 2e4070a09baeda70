import json

import numpy as np
import pytest
from cloud_files import COUNT, write_cloud
from disk import write
from viewer_pages import counts, scene_of

from mmsparse import io
from mmsparse.__main__ import main
from mmsparse.datasets.folder.layout import find_layout
from mmsparse.io.prediction_record import PREDICTIONS_RECORD

BOX = [500_000, 5_400_000, 290, 30, 20, 10, 0.5]
LINE = " ".join(map(str, BOX)) + " Car\n"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path / "data")


def shown(tmp_path, *arguments):
    assert main(["show", *map(str, arguments), "-o", str(tmp_path / "view.html")]) == 0
    return scene_of(tmp_path / "view.html")


@pytest.mark.parametrize(
    "cloud, boxes",
    [
        ("a.xyz", "a.txt"),
        ("lidar/a.xyz", "label/a.txt"),
        ("a.xyz", "Labels/a_boxes.csv"),
        ("points/train/a.xyz", "labels/train/a.txt"),
        ("points/a.xyz", "bboxes/a.txt"),
        ("points/a.xyz", "LABEL_3/a.TXT"),
        ("a.xyz", "anno/a-Label.txt"),
        ("a.xyz", "a.xyz.txt"),
    ],
)
def test_boxes_are_found_where_training_finds_them(tmp_path, cloud, boxes):
    write(tmp_path / "data" / cloud, write_cloud(tmp_path, "bare.xyz").read_bytes())
    write(tmp_path / "data" / boxes, LINE)
    (frame,) = find_layout(tmp_path / "data").frames
    assert frame.boxes == [tmp_path / "data" / boxes]
    write(frame.boxes[0].with_name("a1.txt"), LINE * 2)
    (group,) = shown(tmp_path, cloud)["groups"]
    assert group["name"] == "Car" and len(group["boxes"]) == 1
    assert group["boxes"] == [BOX]
    assert shown(tmp_path, cloud, "--alone")["groups"] == []


def test_detections_are_drawn_over_the_true_boxes(tmp_path):
    cloud = write_cloud(tmp_path / "data/points", "big.ply")
    write(tmp_path / "data/labels/big.txt", LINE)
    io.write_boxes(tmp_path / "out/big.json", io.Boxes([BOX, BOX], ["Car", "Van"], [0.9, 0.2]))
    groups = shown(tmp_path, cloud, "--boxes", tmp_path / "out", "--min-score", 0.5)["groups"]
    assert [(g["name"], g["scores"]) for g in groups] == [("true box", None), ("Car", [0.9])]


@pytest.mark.parametrize("name", ["old.laz", "binary.pcd", "matrix.npy", "bare.xyz"])
def test_labels_as_predict_writes_them(tmp_path, name):
    cloud, out = write_cloud(tmp_path / "data", name), tmp_path / "out"
    io.write_point_labels(cloud, out / name, np.where(np.arange(COUNT) < 10, 2, 6))
    classes = [{"name": "soil", "id": 2}, {"name": "roof", "id": 6}]
    write(out / "_classes.json", json.dumps({"classes": classes}))
    write(out / PREDICTIONS_RECORD, "{}")
    assert counts(shown(tmp_path, cloud)) == {}
    for arguments in [[out / name], [cloud, "--labels", out], [cloud, "--labels", out / name]]:
        assert counts(shown(tmp_path, *arguments)) == {"soil": 10, "roof": 30}


def test_labels_beside_a_cloud_or_in_a_field(tmp_path):
    cloud = write_cloud(tmp_path / "data/pointclouds", "old.las")
    io.write_point_labels(cloud, tmp_path / "tile.las", np.repeat([2, 6], 20))
    assert counts(shown(tmp_path, tmp_path / "tile.las")) == {"ground": 20, "building": 20}
    write(tmp_path / "data/labels/segmentation/old.bin", bytes([0] * 39 + [1]))
    assert counts(shown(tmp_path, cloud, "--classes", "a", "b")) == {"a": 39, "b": 1}
    assert counts(shown(tmp_path, cloud, "--field", "Key_Point")) == {"class 0": 20, "class 1": 20}


def test_a_bad_file_is_an_error_only_if_it_was_asked_for(tmp_path, capsys):
    cloud, bad = write_cloud(tmp_path / "data", "big.ply"), write(tmp_path / "data/big.json", "[")
    with pytest.warns(UserWarning, match=r"big\.json, line 1"):
        assert main(["show", str(cloud)]) == 0
    assert (tmp_path / "data/big_view.png").exists()
    for options, problem in [
        (["--boxes", str(bad)], "big.json, line 1"),
        (["--alone", "--field", "class"], "has no field class"),
        (["--alone", "-o", "a.gif"], "must end in"),
        (["--alone", "-o", str(cloud)], "would overwrite"),
    ]:
        assert main(["show", str(cloud), *options]) == 1
        assert problem in capsys.readouterr().err


def refusal(capsys, *arguments):
    assert main(["show", *map(str, arguments)]) == 1
    return capsys.readouterr().err


def test_box_files_must_agree(tmp_path, capsys):
    cloud = write_cloud(tmp_path / "data/points", "big.ply")
    write(tmp_path / "data/labels/big.txt", LINE)
    other = tmp_path / "data/labels/big.json"
    io.write_boxes(other, io.Boxes([BOX], ["Car"]))
    assert [group["name"] for group in shown(tmp_path, cloud)["groups"]] == ["Car"]
    io.write_boxes(other, io.Boxes([BOX], ["Van"]))
    for options in ([], ["--boxes", other.parent]):
        error = refusal(capsys, cloud, *options)
        assert all(part in error for part in ("big.json", "big.txt", "--boxes FILE"))
    assert [g["name"] for g in shown(tmp_path, cloud, "--boxes", other)["groups"]] == ["Van"]


def test_label_files_and_class_lists_must_agree(tmp_path, capsys):
    cloud = write_cloud(tmp_path / "data/points", "big.ply")
    labels = write(tmp_path / "data/labels/big.labels", "0\n" * 39 + "1\n")
    write(tmp_path / "data/gt/big.labels", "1\n" * 40)
    assert "--labels FILE" in refusal(capsys, cloud)
    write(tmp_path / "data/labels/classes.txt", "soil\n")
    names = write(tmp_path / "data/classes.txt", "soil\nroof\n")
    assert counts(shown(tmp_path, cloud, "--labels", labels)) == {"soil": 39, "roof": 1}
    write(names, "roof\nsoil\n")
    assert "label 0 is 'soil' in" in refusal(capsys, cloud, "--labels", labels)
    scene = shown(tmp_path, cloud, "--labels", labels, "--classes", names)
    assert counts(scene) == {"roof": 39, "soil": 1}


def test_label_fields_must_agree(tmp_path, capsys):
    cloud = write(tmp_path / "data/a.csv", "x,y,z,label,class\n0,0,0,1,5\n1,1,1,2,6\n")
    assert "--field NAME" in refusal(capsys, cloud)
    copy = write(tmp_path / "a.csv", "x,y,z,label,class\n0,0,0,1,7\n1,1,1,2,7\n")
    assert counts(shown(tmp_path, cloud, "--labels", copy)) == {"class 7": 2}
    scene = shown(tmp_path, cloud, "--labels", copy, "--field", "label")
    assert counts(scene) == {"class 1": 1, "class 2": 1}


@pytest.mark.parametrize(
    "ids, names",
    [
        ([15, 40], ["motorcycle", "road"]),
        ([15, 22], ["class 15", "class 22"]),
        ([10, 15], ["class 10", "class 15"]),
        ([33, 40], ["class 33", "class 40"]),
    ],
)
def test_only_semantickittis_ids_get_its_names(tmp_path, ids, names):
    points = np.random.default_rng(0).uniform(0, 1, (40, 6)).astype("<f4")
    scan = write(tmp_path / "sequences/00/velodyne/0.bin", points.tobytes())
    write(tmp_path / "sequences/00/labels/0.label", np.repeat(ids, 20).astype("<u4").tobytes())
    assert counts(shown(tmp_path, scan, "--bin-width", 6)) == dict.fromkeys(names, 20)


@pytest.mark.parametrize("name", ["a_view.png", "b.PNG", "b.jpg", "b.svg", "b.pdf", "b.html"])
def test_only_our_own_pictures_are_replaced(tmp_path, capsys, name):
    cloud = write(tmp_path / "data/a.xyz", "0 0 0\n1 1 1\n")
    command = ["show", str(cloud), *(["-o", name] if name[0] == "b" else [])]
    out = write(tmp_path / "data" / name, "mine")
    assert main(command) == 1 and "another --out" in capsys.readouterr().err
    assert out.read_text() == "mine"
    write(out, "")
    assert main(command) == 0
    first = out.read_bytes()
    write(cloud, "0 0 0\n1 2 1\n")
    assert main(command) == 0 and out.read_bytes() != first


def test_labels_past_the_end_of_a_list_without_numbers(tmp_path, capsys):
    cloud = write(tmp_path / "data/a.csv", "x,y,z,label\n0,0,0,1\n1,1,1,2\n2,1,1,nan\n")
    names = write(tmp_path / "data/classes.txt", "soil\nroof\n")
    for options in ([], ["--classes", names]):
        assert "label 2 is past the end" in refusal(capsys, cloud, *options)
    write(names, "1 soil\n2 roof\n")
    assert counts(shown(tmp_path, cloud)).items() >= {"soil": 1, "roof": 1}.items()


def test_labels_and_their_names_may_be_separated_by_tabs(tmp_path):
    cloud = write(tmp_path / "data/a.xyz", "0 0 0\n1 1 1\n2 1 0\n")
    write(tmp_path / "data/labels/a.tsv", "id\tlabel\n0\t2\n1\t1\n2\t2\n")
    names = write(tmp_path / "names.tsv", "id\tname\n1\tsoil\n2\troof\n")
    assert counts(shown(tmp_path, cloud, "--classes", names)) == {"soil": 1, "roof": 2}
