"""The threads that read and write around `predict`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import laspy
import numpy as np
import pytest

from mmsparse.inference import pipeline
from mmsparse.inference.sources import Motion, Sources
from mmsparse.io import read_points


@pytest.fixture
def paths(tmp_path):
    for number in range(20):
        np.save(tmp_path / f"{number:02}.npy", np.ones((number + 1, 3)))
    return sorted(tmp_path.iterdir())


def run(paths, read, predict, write, in_groups):
    sources = Sources(paths, None, read, Motion()).each(paths)
    return list(pipeline.predict_sources(sources, predict, write, in_groups, in_order=False))


def test_each_fault_stays_with_its_own_cloud(paths):
    groups = []

    def predict(clouds, names):
        groups.append(len(clouds))
        if any(len(cloud) == 10 for cloud in clouds):
            raise FloatingPointError("predicting")
        return [len(cloud) for cloud in clouds]

    def write(source, cloud, found):
        if found == 18:
            raise OSError("writing")
        return f"{source.path.stem} {len(cloud)} {found}"

    paths[2].unlink()
    outcomes = run(paths, read_points, predict, write, in_groups=True)
    want = [f"{number:02} {number + 1} {number + 1}" for number in range(20)]
    want[2], want[9], want[17] = FileNotFoundError, FloatingPointError, OSError
    assert [one if isinstance(one, str) else type(one) for one in outcomes] == want
    assert groups == [1] * 7 + [8] + [1] * 8 + [4]


@pytest.mark.parametrize("large", [False, True])
def test_the_next_file_is_read_meanwhile_unless_it_is_large(paths, monkeypatch, large):
    monkeypatch.setattr(pipeline, "BYTES_UNDER_WAY", 1 if large else 2**20)
    second_is_read, seen = threading.Event(), []

    def read(path):
        if path == paths[1]:
            second_is_read.set()
        return read_points(path)

    def predict(clouds, names):
        seen.append(second_is_read.wait(0.05 if large else 30))
        return [None]

    assert run(paths[:2], read, predict, lambda *_: "", False) == ["", ""]
    assert seen == [not large, True]


def test_a_thread_reads_laz_as_the_main_one_does(tmp_path):
    las = laspy.create(point_format=6)
    las.x, las.y, las.z = np.random.default_rng(0).uniform(0, 99, (3, 60_000))
    las.write(whole := tmp_path / "whole.laz")
    data = bytearray(whole.read_bytes())
    (damaged := tmp_path / "cut.laz").write_bytes(data[: len(data) // 2])
    with ThreadPoolExecutor(1) as pool:
        np.testing.assert_array_equal(
            pool.submit(read_points, whole).result().xyz, read_points(whole).xyz
        )
        with pytest.raises(ValueError, match=r"cut\.laz: truncated"):
            pool.submit(read_points, damaged).result()
