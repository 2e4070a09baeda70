"""Sweeps, from `extract` by way of training to `predict`."""

import os
from pathlib import Path

import numpy as np
import pytest
from toy_checkpoints import save_lively

from mmsparse.__main__ import main
from mmsparse.datasets import FolderDataset, join_sweeps, simulate_drive
from mmsparse.engine import load_config
from mmsparse.inference import load_model
from mmsparse.io import PointCloud, read_boxes, write_boxes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_pole_stays_in_its_place_while_the_sensor_drives_and_turns():
    turned = np.array([[0, -1, 0, 4e6 + 2], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    before = np.eye(4)
    before[0, 3] = 4e6
    now = PointCloud(np.array([[1.0, -3, 7]]), {"intensity": np.array([1]), "t": np.ones(1)}, None)
    earlier = PointCloud(np.array([[5.0, 1, 7]]), {"intensity": np.array([2])}, None)
    cloud = join_sweeps([now, earlier], [10**18 + 250_000_000, 10**18], [turned, before])
    np.testing.assert_allclose(cloud.xyz, [[1, -3, 7]] * 2, atol=1e-8)
    fields = {name: values.tolist() for name, values in cloud.fields.items()}
    assert fields == {"intensity": [1, 2], "sweep_age": [0, 0.25]}
    with pytest.raises(ValueError, match="for every sweep"):
        join_sweeps([now, earlier], [1, 0], [turned, None])


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth = simulate_drive("drive.mcap", frames=9, beams=8, azimuths=128, radius=10)
    assert main(["extract", "drive.mcap", "-o", "site", "--every=4", "--sweeps=2"]) == 0
    for index in (0, 4, 8):
        write_boxes(f"site/labels/drive_{index:06}.json", truth[index])
    return Path("site")


def test_training_and_prediction_see_the_same_points(site, capsys):
    assert main(["init", "site", "--sweeps=2"]) == 0
    config = load_config("site.py", {"voxel_size": [0.4, 0.4, 0.4]})
    settings = {
        key: value for key, value in config.resolved()["val_dataset"].items() if key != "type"
    }
    first, _, last = (sample["points"] for sample in FolderDataset(**settings | {"split": "all"}))
    assert set(first[:, 4]) == {0}
    np.testing.assert_allclose(np.unique(last[:, 4]), [0, 0.1, 0.2])

    model = load_model(save_lively(config, Path("model.pth")))
    assert model.encoding.fields == {"intensity": 1}
    expected = model.predict(last).boxes
    assert len(expected)

    def last_boxes(*words):
        options = ["--min-score=0", "--pictures=0", f"--out={'_'.join(words)}.out"]
        assert main(["predict", "model.pth", *words, *options]) == 0
        return read_boxes(next(Path(options[2][6:]).rglob("drive_000008.json")), wrap=False).boxes

    for source in ("drive.mcap", "site"):
        np.testing.assert_allclose(last_boxes(source), expected, atol=1e-3)
    alone = model.predict(last[last[:, 4] == 0]).boxes
    np.testing.assert_allclose(last_boxes("site", "--sweeps=0"), alone, atol=1e-3)

    os.remove("site/poses.csv")
    assert main(["predict", "model.pth", "site"]) == 1
    assert "--poses none for a sensor that stands still" in capsys.readouterr().err


def test_what_sweeps_lack_is_named(site):
    def dataset(**settings):
        return FolderDataset(site, "all", ["Car"], **settings)

    with pytest.raises(FileNotFoundError, match="drive_000001, which is not there"):
        dataset(sweeps=3)
    moved, still = (dataset(sweeps=1, poses=poses).load(1)["points"] for poses in (None, "none"))
    np.testing.assert_allclose(still[:, 0] - moved[:, 0], 5 * moved[:, 3], atol=1e-5)
    os.remove("site/poses.csv")
    with pytest.raises(ValueError, match=r"no poses\.csv"):
        dataset(sweeps=1)
    with pytest.raises(ValueError, match="no time stamps"):
        dataset(sweeps=1, poses="none")


def test_fine_tuning_keeps_the_checkpoints_sweeps(site, capsys):
    def sweeps(*words):
        assert main(["init", "site", "--from=model.pth", "-o", "tuned.py", *words]) == 0
        return load_config("tuned.py").resolved()["train_dataset"].get("sweeps", 0)

    assert main(["init", "site", "--sweeps=2"]) == 0
    save_lively(load_config("site.py", {"voxel_size": [0.4, 0.4, 0.4]}), Path("model.pth"))
    assert sweeps() == 2
    (site / "poses.csv").unlink()
    assert main(["init", "site", "--from=model.pth"]) == 1
    assert "--sweeps 0" in capsys.readouterr().err and sweeps("--sweeps=0") == 0
