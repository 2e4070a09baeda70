import pytest
from lidar_files import box_at, write_kitti

from mmsparse.__main__ import main
from mmsparse.config.schema import build_section
from mmsparse.engine import load_config
from mmsparse.io import read_boxes


@pytest.fixture
def kitti(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmsparse.visualization.draw_cloud", lambda *args, **kwargs: None)
    frames = [[("Car", box_at(10 + 5 * n, i - 2), 60) for n in range(3)] for i in range(5)]
    root = write_kitti(tmp_path / "kitti", frames, scans="velodyne")
    (root / "ImageSets/train.txt").write_text("4\n1\n3\n")
    (root / "ImageSets/val.txt").write_text("000000\n")
    return root


@pytest.mark.parametrize("folder", ["kitti", "kitti/training"])
def test_the_config_has_the_folders_own_split(kitti, folder):
    with pytest.warns(UserWarning, match="in no list of a split: training/label_2/000002.txt"):
        assert main(["init", folder]) == 0
    config = load_config("kitti.py").resolved()
    assert config["classes"] == ["Car"]
    assert build_section("train_dataset", config["train_dataset"]).ids == [
        "000004",
        "000001",
        "000003",
    ]
    assert build_section("val_dataset", config["val_dataset"]).ids == ["000000"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_config_trains_tests_and_predicts(kitti):
    assert main(["init", "kitti"]) == 0
    assert main(["train", "kitti.py", "--max-steps", "1"]) == 0
    assert main(["test", "work_dirs/kitti/latest.pth"]) == 0
    scan = "kitti/training/velodyne/000002.bin"
    assert (
        main(["predict", "work_dirs/kitti/latest.pth", scan, "--min-score=0", "--pictures=0"]) == 0
    )
    assert set(read_boxes("predictions/000002.json").names) <= {"Car"}


def test_a_split_is_never_made_up(kitti, capsys):
    (kitti / "ImageSets/val.txt").unlink()
    assert main(["init", "kitti"]) == 1 and "val.txt: missing" in capsys.readouterr().err
