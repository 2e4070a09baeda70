import warnings

import numpy as np
import pytest
from own_folders import FAR, box_lines, detection_folder, save, save_csv, tile, yard

from mmsparse.__main__ import main
from mmsparse.autoconfig.segmentation import voxel_size
from mmsparse.engine import load_config
from mmsparse.engine.schema import build_section
from mmsparse.io import Boxes, write_boxes
from mmsparse.io.class_lists import read_class_list


@pytest.fixture
def init(tmp_path, monkeypatch):
    """Gives the resolved config of tmp_path/data, and the warnings as one text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmsparse.visualization.draw_cloud", lambda *args, **kwargs: None)

    def run(*options, folder="data"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            assert main(["init", folder, "-o", "data.py", *options]) == 0
        said = "\n".join(str(w.message) for w in caught if w.category is UserWarning)
        return load_config("data.py").resolved(), said

    return run


def test_sound_data_gets_its_own_sizes_and_no_warning(tmp_path, init):
    detection_folder(tmp_path / "data")
    config, said = init()
    assert said == "" and config["fields"] == {"intensity": 255}
    anchors = {name: (*one["size"], one["z"]) for name, one in config["anchors"].items()}
    assert anchors == {"Forklift": (2.4, 1.2, 2, -1), "traffic cone": (1, 1, 1.2, -1)}
    low, high = np.reshape(config["point_range"], (2, 3))
    assert (low <= [-7.8, -7.8, -1]).all() and (high >= [7.8, 7.8, 1]).all() and high.max() < 10


def centres(boxes, names):
    return boxes + np.outer(boxes[:, 5], np.eye(7)[2]) / 2, names


def degrees(boxes, names):
    return boxes * [*[1] * 6, 180 / np.pi], names


@pytest.mark.parametrize(
    ("change", "warning", "cure"),
    [
        (centres, "z looks like the middle", "--box-z=centre"),
        (degrees, "looks like degrees", "--yaw-unit=degrees"),
        (lambda b, n: (b + 9 * np.eye(7)[2], n), "20 of 20 boxes have no points in them", None),
        (lambda b, n: (b, ["Van", *n[1:]]), "too few boxes to learn well: Van (5)", None),
        (lambda b, n: (b, ["FORKLIFT", *n[1:]]), "FORKLIFT and Forklift differ only in case", None),
    ],
)
def test_likely_mistakes_in_boxes(tmp_path, init, change, warning, cure):
    detection_folder(tmp_path / "data", change=change)
    assert warning in init()[1]
    if cure:
        config, said = init(cure)
        assert said == "" and config["anchors"]["Forklift"]["z"] == -1


def test_files_without_a_partner(tmp_path, init):
    root = detection_folder(tmp_path / "data", 7)
    (root / "points/2.npy").unlink()
    (root / "labels/3.txt").unlink()
    stray, bare = sorted(init()[1].splitlines())
    assert stray == "labels without a cloud: labels/2.txt"
    assert bare.startswith("no label file") and bare.endswith("points/3.npy")


def test_an_edited_config_is_kept(tmp_path, init, capsys):
    detection_folder(tmp_path / "data")
    init()
    edited = (tmp_path / "data.py").read_text() + "seed = 7\n"
    save(tmp_path / "data.py", edited)
    assert main(["init", "data"]) == 1 and "add --force" in capsys.readouterr().err
    assert (tmp_path / "data.py").read_text() == edited
    assert init("--force")[0]["seed"] == 0


def test_names_stay_text(tmp_path, init):
    names = [
        'a"); exit(3) #\nb',
        "${data_root}",
        "{{ fileDirname }}",
        "type",
        "é\\n'",
        "{{{$HOME:}}}",
    ]
    folder = 'it\'s "{{ fileBasename }}"\n#'
    for index in range(2):
        points, boxes, _ = yard(index, count=len(names))
        save(tmp_path / folder / f"{index}.npy", points)
        write_boxes(tmp_path / folder / f"{index}.json", Boxes(boxes, names))
    config, _ = init(folder=folder)
    assert config["classes"] == names and config["data_root"] == str(tmp_path / folder)
    assert main(["train", "data.py", "--max-steps=1", "--cfg-options", "workers=0"]) == 0
    assert load_config("work_dirs/data/config.py").resolved()["classes"] == names


def test_tiles_are_cut_and_split_by_blocks(tmp_path, init):
    xyz, values = tile()
    values[:2], values[2:100] = 7, -1
    save_csv(tmp_path / "data/a.csv", xyz, label=values)
    save_csv(tmp_path / "data/bare.csv", xyz[:10])
    save(tmp_path / "data/classes.txt", "2 ground\n5 tall trees\n")
    config, said = init()
    assert config["label_values"] == {"ground": 2, "tall trees": 5}
    assert "class 7 (2)" in said and "no field label, so left out: bare.csv" in said
    train, val = (build_section(name, config[name]) for name in ("train_dataset", "val_dataset"))
    assert 0.1 < len(val) / len(train) < 0.4 and not set(train.ids) & set(val.ids)


def test_boxes_in_a_large_projected_tile(tmp_path, init):
    points, boxes, names = yard(0, side=200, count=16)
    points[:, :3] += FAR
    boxes[:, :3] += FAR
    save(tmp_path / "data/a.npy", points)
    save(tmp_path / "data/a.txt", box_lines(boxes, names))
    config, _ = init()
    assert config["block_size"] / 2 < config["point_range"][3] < config["block_size"]
    assert config["anchors"]["Forklift"]["z"] == pytest.approx(0, abs=0.1)


def test_clouds_named_as_splits_and_in_degrees(tmp_path, init):
    xyz, values = tile(count=300)
    save_csv(tmp_path / "data/train.txt", xyz, label=values)
    save_csv(tmp_path / "data/val.txt", xyz / [1e5, 1e5, 1], label=values)
    config, said = init()
    assert "longitude and latitude" in said and said.endswith(": val.txt")
    assert build_section("val_dataset", config["val_dataset"]).ids == ["val.txt"]


def test_labels_in_an_unnamed_last_column_are_no_input(tmp_path, init):
    save(tmp_path / "data/a.npy", np.column_stack(tile()))
    config, said = init()
    assert "last column" in said and config["fields"] == {}
    assert config["label_values"] == {"class 2": 2, "class 5": 5}


def test_the_voxel_size_follows_the_spacing():
    plane = np.random.default_rng(0).uniform(0, [100, 100, 1e-9], (10_000, 3)) * [1, 1, 0]
    # With one point a unit of area, a share 1 - exp(-s * s) of the cells of side s is occupied.
    assert voxel_size(plane + FAR) == pytest.approx(1.26, rel=0.08)
    assert voxel_size(np.tile(plane, (3, 1)) / 100) == pytest.approx(0.0126, rel=0.08)


@pytest.mark.parametrize(
    "text",
    [
        "floor\ndoor 2\n",
        "0 floor\n1 door 2",
        '\ufeffid,name\r\n0,floor\r\n\r\n1,"door 2"\r\n',
        "My classes\nfloor;0\ndoor 2;1\n",
        "0.0,floor,255,0,0\n1.0,door 2,0,0,255\n",
        "1: door 2\n0: floor\n",
    ],
)
def test_class_lists(tmp_path, text):
    assert read_class_list(save(tmp_path / "classes.txt", text)) == {0: "floor", 1: "door 2"}


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({}, [], "data: no such folder"),
        ({"notes.txt": "words"}, [], "holds no point cloud"),
        ({"a.xyz": "1 2 3\n", "b.json": "[]"}, [], "b.json matches none"),
        ({"a.xyz": "1 2 3\n", "a.json": "[]"}, [], "hold no box"),
        ({"a.xyz": "1 2 3\n"}, ["--task=detection"], "has a file of boxes"),
        ({"a.xyz": "1 2 3\n"}, ["--label-field=kind"], "no cloud has the field kind"),
        ({"a.xyz": "1 2 3\n", "a.labels": "1\n"}, [], "fewer than two classes"),
        ({"a.csv": "x,y,z,class\n1,2,3,oak\n4,5,6,oak\n"}, [], "the clouds have x, y, z, class"),
        ({"a.xyz": "1 2 3\n", "a.pcd": ""}, [], "two clouds of one name"),
        ({"a.xyz": "1 2 3\n"}, ["--out=data/a.xyz", "--force"], "must be the name of a .py"),
    ],
)
def test_unusable_folders_get_one_line(tmp_path, init, capsys, files, options, message):
    for name, text in files.items():
        save(tmp_path / "data" / name, text)
    assert main(["init", "data", *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line and not (tmp_path / "data.py").exists()
