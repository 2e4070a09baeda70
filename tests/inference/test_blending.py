"""The model that `init` writes for airborne tiles: its units, its terrain and its blocks."""

from dataclasses import replace

import numpy as np
import pytest
from sites import CORNER, GROUND, hills, intensities, save_tile, site, slope

from mmsparse import load_model
from mmsparse.__main__ import main
from mmsparse.autoconfig.airborne import transforms
from mmsparse.config.schema import build_section
from mmsparse.datasets.encoding import Encoding
from mmsparse.engine import load_config
from mmsparse.inference.blending import label_blended
from mmsparse.io import read_points

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FOOT, IN_METRES, IN_FEET = 0.3048, "EPSG:2154", "EPSG:2992"
TINY = [
    f"model.backbone.{key}=[{value}]"
    for side in ("encoder", "decoder")
    for key, value in ((f"{side}_channels", "16,16"), (f"{side}_blocks", "1,1"))
]


def config_for(folder):
    assert main(["init", str(folder), "-o", f"{folder}.py"]) == 0
    return load_config(f"{folder}.py").resolved()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("survey")
    xyz, _, classes = site(side=60, houses=[(4, 4, 14, 10), (10, 30, 20, 22)], density=2)
    save_tile(root / "flat/a.las", xyz, classes, IN_METRES)
    config_for(root / "flat")
    options = ["epochs=12", "batch_size=3", "device=cpu", "val_interval=999", *TINY]
    # So short a training cannot learn from all that init's pipeline does.
    options.append("train_dataset.pipeline=[dict(type=RandomBlock,size=16),dict(type=RandomTilt)]")
    arguments = [str(root / "flat.py"), "--work-dir", str(root / "run"), "--cfg-options", *options]
    assert main(["train", *arguments]) == 0
    return root


@pytest.fixture(scope="module")
def model(folder):
    return load_model(folder / "run/latest.pth", device="cpu")


def table(relief=hills, **options):
    xyz, heights, classes = site(relief, density=2, seed=1, **options)
    return np.c_[xyz, intensities(classes)], heights, classes


@pytest.mark.parametrize("relief", [slope, hills])
def test_trained_on_level_ground_it_labels_slopes_and_another_scanner(model, relief):
    points, heights, classes = table(relief)
    found = model.predict(points / [1, 1, 1, 100])
    assert (found.values == classes).mean() > 0.95
    assert ((found.values == GROUND) == (classes == GROUND)).mean() > 0.99
    assert np.median(np.abs(found.heights - heights)) < 0.1
    assert found.confidence.min() >= 1 / 3 and found.confidence.max() <= 1


def test_labels_depend_on_no_stray_point_order_or_block_grid(model):
    points, _, _ = table()
    want, order = model.predict(points), np.random.default_rng(0).permutation(len(points))
    strays = [[0, 0, 0, 900], [np.nan, 0, 0, 900]]
    found = model.predict(np.r_[points[order], strays])
    np.testing.assert_allclose(found.confidence[:-2], want.confidence[order], atol=1e-3)
    assert found.labels[-1] == -1 and np.isnan([found.confidence[-1], found.heights[-1]]).all()
    other = load_model_like(model, block_size=model.encoding.block_size * 0.73)
    assert (other.predict(points).labels != want.labels).mean() < 0.005


def load_model_like(model, **changes):
    return type(model)(model.module, replace(model.encoding, **changes))


def test_a_part_and_its_outline_give_the_labels_of_the_whole(model, tmp_path):
    xyz, _, classes = site(hills, side=130, density=1, seed=2)
    cloud = read_points(save_tile(tmp_path / "a.las", xyz, classes))
    small = load_model_like(model, block_size=6, block_overlap=4)
    distance = (cloud.xyz - CORNER)[:, :2].max(1)
    rows = np.union1d(np.flatnonzero(distance < 20 + small.reach.near), small.outline(cloud))
    part = replace(
        cloud, xyz=cloud.xyz[rows], fields={"intensity": cloud.fields["intensity"][rows]}
    )
    found, want = small.label_part(part, distance[rows] < 20, "a"), small.predict(cloud)
    assert len(rows) < 0.8 * len(cloud)
    np.testing.assert_allclose(found.confidence, want.confidence[distance < 20], atol=1e-4)


def test_feet_are_converted_and_a_file_without_a_unit_is_not(model, tmp_path):
    xyz, _, classes = site(hills, density=2, seed=1)
    want = model.predict(save_tile(tmp_path / "m.las", xyz, classes, IN_METRES))
    bare = model.predict(save_tile(tmp_path / "bare.las", xyz, classes))
    np.testing.assert_array_equal(bare.labels, want.labels)
    in_feet = save_tile(tmp_path / "ft.las", xyz / FOOT, classes, IN_FEET)
    for found in (model.predict(in_feet), model.predict(in_feet, divide=dict(xyz=1 / FOOT))):
        assert (found.labels == want.labels).mean() > 0.995
        assert np.median(np.abs(found.heights * FOOT - want.heights)) < 1e-3


def test_a_divisor_does_not_overrule_a_stated_unit_unasked(model, folder, tmp_path, capsys):
    xyz, _, classes = site(side=20, houses=[], density=2)
    in_metres = save_tile(tmp_path / "in/m.las", xyz, classes, IN_METRES)
    save_tile(tmp_path / "in/bare.las", xyz / FOOT, classes)
    with pytest.raises(ValueError, match=r"m\.las: its coordinate system has units of 1 m"):
        model.predict(in_metres, divide=dict(xyz=1 / FOOT))
    command = ["predict", str(folder / "run/latest.pth"), str(tmp_path / "in"), "--pictures=0"]
    command += ["--divide=xyz=3.28", f"--out={tmp_path}/out"]
    assert main(command) == 1 and "takes them for 0.3049 m" in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("out/*.las")] == ["bare.las"]
    assert main([*command, "--no-check"]) == 0


def test_a_tile_that_nobody_classified_is_not_trained_on(tmp_path):
    xyz, _, classes = site(side=40, houses=[(4, 4, 14, 10)], density=2)
    save_tile(tmp_path / "site/done.las", xyz, classes)
    save_tile(tmp_path / "site/field.las", xyz + 100, np.full_like(classes, GROUND))
    save_tile(tmp_path / "site/raw.las", xyz + 200, np.ones_like(classes))
    with pytest.warns(UserWarning, match=r"not classified.*left out: raw\.las$"):
        config = config_for(tmp_path / "site")
    assert "unclassified" not in config["classes"]
    assert config["train_dataset"]["exclude"] == config["val_dataset"]["exclude"] == ["raw.las"]


def test_a_folder_trains_in_its_commonest_unit(tmp_path):
    xyz, _, classes = site(side=40, houses=[(4, 4, 14, 10)], density=2)
    for name, unit, crs in (("a", FOOT, IN_FEET), ("b", FOOT, IN_FEET), ("c", 1, IN_METRES)):
        save_tile(tmp_path / f"mixed/{name}.las", (xyz + ord(name) * 100) / unit, classes, crs)
    config = config_for(tmp_path / "mixed")
    assert config["unit"] == FOOT and config["terrain"] and config["skip_noise"]
    assert config["fields"]["intensity"] == "local"
    dataset = build_section("val_dataset", config["val_dataset"] | {"split": "all"})
    tops = dict.fromkeys("abc", 0)
    for index, name in enumerate(dataset.ids):
        tops[name[0]] = max(tops[name[0]], dataset[index]["points"][:, 2].max())
    assert tops == pytest.approx(dict.fromkeys("abc", 18 / FOOT), rel=0.02)


def test_clouds_with_normals_are_not_reshaped():
    plain, normals = (
        " ".join(transforms(1, dict.fromkeys(f, 1))) for f in ([], ["nx", "ny", "nz"])
    )
    assert "Gables" in plain and "Tilt" in plain
    assert "Thin" in normals and not any(word in normals for word in ("Gables", "Tilt", "Stretch"))


def test_surroundings_are_scored_never_and_trained_on_only_if_not_held_out(folder):
    config = load_config(folder / "flat.py").resolved()

    def labelled(split):
        dataset = build_section("val_dataset", config["val_dataset"] | {"split": split})
        samples = [dataset[index] for index in range(len(dataset))]
        places = [
            s["points"][s["point_labels"] >= 0, :2] + s["meta"]["origin"][:2] for s in samples
        ]
        keys = np.round((np.concatenate(places) - CORNER[:2]) * 1e4) @ [1, 1j]
        return keys, sum(len(sample["points"]) for sample in samples)

    (train, _), (val, seen), (everything, _) = map(labelled, ("train", "val", "all"))
    assert len(everything) == len(set(everything)) == 7200 == len(set(train)) + len(val)
    assert not set(train) & set(val) and len(train) > 2 * len(set(train)) and seen > 2 * len(val)


def test_weights_fall_evenly_across_a_seam():
    xyz = np.c_[np.arange(0.5, 60), np.full(60, 15.0), np.zeros(60)]

    def run(pieces):
        for rows, origin in pieces:
            yield {"shares": np.tile([origin[0] < 30, origin[0] > 30], (len(rows), 1)) * 1.0}

    encoding = Encoding(block_size=10, block_overlap=5)
    found = label_blended(xyz, np.ones(60, bool), encoding, np.ones(2), 2, run)
    np.testing.assert_array_equal(found["labels"], xyz[:, 0] > 30)
    want = (0.5 + np.abs(xyz[:, 0] - 30) / 10).clip(0, 1)
    np.testing.assert_allclose(found["confidence"], want, rtol=1e-6)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (dict(terrain=True, block_size=9, block_overlap=3), "terrain needs a unit"),
        (dict(block_overlap=3), "needs a block_size"),
        (dict(fields={"intensity": "local"}), "needs terrain=True"),
        (dict(unit=0), "unit must be positive"),
    ],
)
def test_settings_that_do_not_fit_together(settings, words):
    with pytest.raises(ValueError, match=words):
        Encoding(**settings)
