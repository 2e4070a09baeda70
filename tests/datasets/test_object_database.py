import numpy as np
import pytest
from disk import full_disk, write
from lidar_files import box_at, label_line, points_in, write_kitti

from mmsparse.datasets import KittiDataset, object_database
from mmsparse.datasets.object_database import load_object_database

FRAMES = [[("Car", box_at(10, 0), 7), ("Van", box_at(20, 0), 8)], [], [("Car", box_at(9, 5), 9)]]


@pytest.fixture
def dataset(tmp_path):
    return KittiDataset(write_kitti(tmp_path, FRAMES), "train", ["Car"])


def sizes(dataset):
    return np.diff(load_object_database(dataset).offsets).tolist()


def test_it_is_built_once_and_outside_the_data(dataset, tmp_path, cache, monkeypatch):
    files = sorted(tmp_path.rglob("*"))
    built = load_object_database(dataset)
    np.testing.assert_allclose(built.points_of(1), points_in(box_at(9, 5), 9), atol=1e-5)
    assert sorted(tmp_path.rglob("*")) == files
    (stored,) = cache.iterdir()
    with np.load(stored, allow_pickle=False) as arrays:
        assert arrays["format_version"] == 2
    monkeypatch.delattr(object_database, "_build")
    np.testing.assert_equal(tuple(load_object_database(dataset)), tuple(built))


def test_check_builds_it(tmp_path, cache):
    paste = dict(type="PasteObjects", fill_to=dict(Car=3))
    KittiDataset(write_kitti(tmp_path, FRAMES), "train", pipeline=[paste]).check()
    assert len(list(cache.glob("objects-*.npz"))) == 1


def test_changed_data_replaces_it(dataset, tmp_path, cache):
    assert sizes(dataset) == [7, 9]
    write(tmp_path / "training/label_2/000000.txt", label_line("Car", box_at(20, 0)))
    assert sizes(dataset) == [8, 9]
    write(tmp_path / "ImageSets/train.txt", "000002")
    assert sizes(KittiDataset(tmp_path, "train", ["Car"])) == [9]
    assert len(list(cache.iterdir())) == 1


def test_other_classes_get_their_own(dataset, tmp_path):
    assert sizes(dataset) == [7, 9]
    assert sizes(KittiDataset(tmp_path, "train", ["Van"])) == [8]


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "version"])
def test_an_unfit_cache_is_rebuilt(dataset, cache, damage):
    expected = load_object_database(dataset)
    (path,) = cache.iterdir()
    content = bytearray(path.read_bytes())
    if damage == "version":
        with np.load(path) as stored:
            arrays = dict(stored, format_version=0, points=expected.points + 1)
        np.savez(path, **arrays)
    elif damage == "flipped":
        content[content.index(expected.points.tobytes())] ^= 0xFF
        path.write_bytes(content)
    else:
        path.write_bytes(content[: 0 if damage == "empty" else len(content) // 2])
    np.testing.assert_equal(tuple(load_object_database(dataset)), tuple(expected))


def test_a_full_disk_only_warns_and_leaves_no_cache(dataset, cache):
    with pytest.warns(UserWarning, match="cannot write the cache.*too large"), full_disk(500):
        assert len(load_object_database(dataset).boxes)
    assert not list(cache.iterdir())


def test_an_unwritable_cache_only_warns(dataset, cache, monkeypatch):
    monkeypatch.setenv("MMSPARSE_CACHE", str(write(cache / "a file", "")))
    with pytest.warns(UserWarning, match="set MMSPARSE_CACHE"):
        assert sizes(dataset) == [7, 9]
