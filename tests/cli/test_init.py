import json
import warnings

import numpy as np
import pytest
from own_folders import FAR, box_lines, detection_folder, save, save_csv, tile, yard

from mmsparse import load_model
from mmsparse.__main__ import main
from mmsparse.autoconfig.segmentation import voxel_size
from mmsparse.config.schema import build_section
from mmsparse.engine import load_config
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
    ("change", "message", "cure"),
    [
        (centres, "z looks like the middle", "--box-z=centre"),
        (degrees, "looks like degrees", "--yaw-unit=degrees"),
        (lambda b, n: (b + 9 * np.eye(7)[2], n), "20 of 20 boxes have no points in them", None),
    ],
)
def test_boxes_that_miss_their_objects_are_refused(tmp_path, init, capsys, change, message, cure):
    detection_folder(tmp_path / "data", change=change)
    assert main(["init", "data"]) == 1 and message in capsys.readouterr().err
    if cure:
        config, said = init(cure)
        assert said == "" and config["anchors"]["Forklift"]["z"] == -1


@pytest.mark.parametrize(
    ("first", "warning"),
    [("Van", "too few boxes to learn well: Van (5)"), ("FORKLIFT", "FORKLIFT and Forklift differ")],
)
def test_doubtful_class_names(tmp_path, init, first, warning):
    detection_folder(tmp_path / "data", change=lambda boxes, names: (boxes, [first, *names[1:]]))
    assert warning in init()[1]


def test_every_file_is_used_or_listed(tmp_path, init, capsys):
    root = tmp_path / "data"
    for name in ("calibrated", "imagery_2024", "radar"):
        detection_folder(root / name, 3)
    (root / "radar/points/2.npy").unlink()
    (root / "radar/labels/1.txt").unlink()
    for name in ("calib/0.txt", "README.txt", ".hidden.npy", *(f"{i}.rcs" for i in range(5))):
        save(root / name, "words")
    assert set(init()[1].splitlines()[1:]) == {
        "  hidden: .hidden.npy",
        "  .rcs is no format that is read: 0.rcs, 1.rcs, 2.rcs and 2 more",
        "  notes: README.txt",
        "  calibrations: calib",
        "  labels without a cloud: radar/labels/2.txt",
        "  no label file (an empty one means no objects): radar/points/1.npy",
    }
    assert "Detection: 7 clouds" in capsys.readouterr().out
    assert "is read: 0.rcs, 1.rcs, 2.rcs, 3.rcs, 4.rcs\n" in init("--list")[1]


def test_numbered_boxes_take_the_names_of_the_class_list(tmp_path, init):
    root = detection_folder(tmp_path / "data", change=lambda boxes, names: (boxes, [0, 1, 0, 1]))
    save(root / "classes.txt", "truck\ncone\n")
    config = init()[0]
    assert config["anchors"]["cone"]["size"] == [1, 1, 1.2]
    assert build_section("val_dataset", config["val_dataset"])[0]["labels"].tolist() == [0, 1, 0, 1]


def test_velocities_in_label_files_are_learnt(tmp_path, init):
    for index in range(3):
        points, boxes, names = yard(index)
        save(tmp_path / f"data/{index}.npy", points)
        write_boxes(tmp_path / f"data/{index}.json", Boxes(boxes, names, None, boxes[:, :2] / 2))
    config = init()[0]
    sample = build_section("train_dataset", config["train_dataset"]).load(0)
    np.testing.assert_allclose(sample["velocities"], sample["boxes"][:, :2] / 2, atol=1e-5)
    assert main(["train", "data.py", "--max-steps=1", "--cfg-options", "workers=0"]) == 0
    assert load_model("work_dirs/data/latest.pth").predict(points).velocities.shape[1] == 2


def test_scans_of_a_stated_width(tmp_path, init):
    for index in range(3):
        points, boxes, names = yard(index)
        save(tmp_path / f"data/{index}.txt", box_lines(boxes, names))
        np.c_[points, -np.ones((len(points), 3))].astype("<f4").tofile(f"data/{index}.bin")
    config = init("--bin-width=7")[0]
    sample = build_section("val_dataset", config["val_dataset"])[0]
    np.testing.assert_allclose(sample["points"][:, :3], points[:, :3], atol=1e-5)
    assert main(["train", "data.py", "--max-steps=1", "--cfg-options", "workers=0"]) == 0
    assert len(load_model("work_dirs/data/latest.pth").read("data/2.bin")) == len(points)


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


def test_clouds_named_as_splits_and_in_degrees(tmp_path, init, capsys):
    xyz, values = tile(count=300)
    save_csv(tmp_path / "data/train.txt", xyz, label=values)
    save_csv(tmp_path / "data/val.txt", xyz / [1e5, 1e5, 1], label=values)
    assert main(["init", "data"]) == 1
    assert "val.txt: x and y look like longitude and latitude" in capsys.readouterr().err
    save_csv(tmp_path / "data/val.txt", xyz + 1, label=values)
    config, _ = init()
    ids = build_section("val_dataset", config["val_dataset"]).ids
    assert {name.partition(" block")[0] for name in ids} == {"val.txt"}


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
        ({"a.csv": "x,y,z,class,label\n1,2,3,1,1\n4,5,6,2,2\n"}, [], "choose one with --label"),
        ({"a.xyz": "1 2 3\n", "a.labels": "1\n"}, ["--box-z=centre"], "are for boxes"),
        ({"a.xyz": "1 2 3\n", "b.json": "[]"}, [], "b.json matches none"),
        ({"a.xyz": "1 2 3\n", "a.json": "[]"}, [], "hold no box"),
        ({"a.xyz": "1 2 3\n"}, ["--task=detection"], "has a file of boxes"),
        ({"a.xyz": "1 2 3\n"}, ["--label-field=kind"], "no cloud has the field kind"),
        ({"a.xyz": "1 2 3\n", "a.labels": "1\n"}, [], "fewer than two classes"),
        ({"a.csv": "x,y,z,class\n1,2,3,oak\n4,5,6,oak\n"}, [], "the clouds have x, y, z, class"),
        ({"a.xyz": "1 2 3\n", "a.pcd": "", "a.json": "[]"}, [], "two clouds of one name"),
        ({"a.xyz": "1 2 3\n"}, ["--out=data/a.xyz", "--force"], "must be the name of a .py"),
    ],
)
def test_unusable_folders_get_one_line(tmp_path, init, capsys, files, options, message):
    for name, text in files.items():
        save(tmp_path / "data" / name, text)
    assert main(["init", "data", *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line and not (tmp_path / "data.py").exists()


def test_angles_of_no_known_unit_are_nan_in_a_bare_sample_and_stop_all_else(tmp_path, init, capsys):
    for index in range(3):
        points, boxes, names = yard(index)
        save_csv(tmp_path / f"data/{index}.csv", points[:, :3])
        objects = [
            {
                "name": name,
                "centroid": dict(x=x, y=y, z=z + height / 2),
                "dimensions": dict(length=length, width=width, height=height),
                "rotations": dict(z=yaw % np.pi),
            }
            for (x, y, z, length, width, height, yaw), name in zip(boxes, names, strict=True)
        ]
        save(tmp_path / f"data/{index}.json", json.dumps({"objects": objects}))
    settings = save(tmp_path / "data/_classes.json", '{"format": "centroid_rel"}')
    section = init()[0]["val_dataset"]
    settings.unlink()

    dataset = build_section("val_dataset", section)
    with pytest.warns(UserWarning, match="yaws are NaN.*degrees or radians"):
        np.testing.assert_allclose(dataset[0]["boxes"], boxes * [*[1] * 6, np.nan], atol=1e-5)
    with pytest.raises(ValueError, match="degrees or radians"):
        dataset.check()
    for command in ("init data", "train data.py", "show data/0.csv --boxes data/0.json"):
        assert main(command.split()) == 1 and "degrees or radians" in capsys.readouterr().err


def test_a_users_picture_is_not_replaced_by_the_preview(tmp_path, capsys):
    folder, mine = detection_folder(tmp_path / "data"), save(tmp_path / "x_preview.png", "mine")
    command = ["init", str(folder), "--out", str(tmp_path / "x.py"), "--force"]
    assert main(command) == 1 and "x_preview.png is there" in capsys.readouterr().err
    assert mine.read_text() == "mine" and not (tmp_path / "x.py").exists()
    mine.unlink()
    assert main(command) == main(command) == 0


@pytest.mark.parametrize("task", ["detection", "segmentation"])
@pytest.mark.parametrize("names", ["cabin\nshed\n", "name,colour\ncabin,red\nshed,blue\n"])
def test_labels_past_the_end_of_a_list_without_numbers(tmp_path, init, capsys, task, names):
    root = tmp_path / "data"
    if task == "detection":
        detection_folder(root, change=lambda boxes, names: (boxes, [1, 2, 1, 2]))
    else:
        xyz, labels = tile()
        save_csv(root / "a.csv", xyz, label=labels // 2)
    save(root / "classes.txt", names)
    assert main(["init", "data"]) == 1
    assert "label 2 is past the end of" in (error := capsys.readouterr().err) and "1 cabin" in error
    save(root / "classes.txt", "1 cabin\n2 shed\n")
    assert sorted(init()[0]["classes"]) == ["cabin", "shed"]
