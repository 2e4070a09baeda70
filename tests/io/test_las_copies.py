import os
import struct
import tracemalloc

import numpy as np
import pytest
from disk import full_disk, write
from las_files import (
    COUNT,
    LABELS,
    WAVEFORMS,
    descriptor,
    extra_bytes,
    las_bytes,
    laz_that_lazrs_lacks,
    random_points,
    record,
    unpacked_by_laszip,
)

from mmsparse import io
from mmsparse.io import las

laspy = pytest.importorskip("laspy")
VERSIONS = [(0, 1), (1, 0), (2, 2), (2, 3), (3, 4), (3, 5), (4, 1), *((4, n) for n in range(4, 11))]


def read_with_laspy(path):
    return laspy.read(path, laz_backend=laspy.LazBackend.Laszip)  # it starts no threads


def with_classes(points, point_format, labels):
    """The points as a copy must have them, by the bit positions of the LAS specification."""
    points = points.copy()
    if point_format < 6:
        free = (points[:, 15] < 128) & (points[:, 15] & 31 != 7)
        points[free, 15] = points[free, 15] & 0b11100000 | labels[free]
    else:
        free = (points[:, 15] & 4 == 0) & ~np.isin(points[:, 16], [7, 18])
        points[free, 16] = labels[free]
    return points


@pytest.mark.parametrize("minor, point_format", VERSIONS)
def test_a_copy_has_its_source_s_bytes_but_for_the_classes(
    tmp_path, monkeypatch, minor, point_format
):
    monkeypatch.setattr(las, "CHUNK_BYTES", 1000)
    parts = {
        "records": [record(b"survey", 1, b"notes"), extra_bytes(descriptor(b"a", 3, 6, 1, 999))],
        "extended": [record(b"survey", 2, b"more", "Q")] * (minor == 4),
    }
    points = random_points(point_format, extra=5)
    labelled = with_classes(points, point_format, LABELS)
    expected = las_bytes(labelled, point_format, minor, **parts)
    source = write(tmp_path / "a.las", las_bytes(points, point_format, minor, **parts))
    io.write_point_labels(source, tmp_path / "b.las", LABELS)
    assert (tmp_path / "b.las").read_bytes() == expected

    io.write_point_labels(source, tmp_path / "c.laz", LABELS[::-1])
    io.write_point_labels(tmp_path / "c.laz", tmp_path / "d.laz", LABELS)
    packed = (tmp_path / "d.laz").read_bytes()
    np.testing.assert_array_equal(unpacked_by_laszip(packed), labelled)
    if point_format in (4, 5, 9, 10):
        assert packed[struct.unpack_from("<Q", packed, 227)[0] + 60 :].startswith(WAVEFORMS)
    io.write_point_labels(tmp_path / "d.laz", tmp_path / "e.las", LABELS)
    assert (tmp_path / "e.las").read_bytes() == expected


@pytest.mark.parametrize(
    "point_format, settings, expected",
    [
        (1, {}, [2, 7, 2, 5, 7]),
        (6, {}, [2, 7, 18, 5, 7]),
        (6, {"field": "Classification"}, [2, 7, 18, 5, 7]),
        (6, {"keep_noise": False}, [2, 2, 2, 5, 7]),
        (6, {"field": "user_data"}, [2] * 5),
        (1, {"keep": [1, 64]}, [1, 7, 2, 5, 7]),
        (6, {"keep": [18], "field": "user_data"}, [2, 2, 18, 2, 2]),
    ],
)
def test_noise_and_withheld_points_keep_their_class(tmp_path, point_format, settings, expected):
    cloud = laspy.create(point_format=point_format)
    cloud.x, cloud.classification, cloud.withheld = np.arange(5), [1, 7, 18, 5, 7], [0, 0, 0, 1, 1]
    cloud.write(tmp_path / "a.las")
    io.write_point_labels(tmp_path / "a.las", tmp_path / "b.las", [2] * 5, **settings)
    copy = read_with_laspy(tmp_path / "b.las")
    assert list(copy[settings.get("field", "classification").lower()]) == expected
    assert list(copy.withheld) == [0, 0, 0, 1, 1]


WIDTH, ECHO = descriptor(b"width", 3, 6, 1, 999), descriptor(b"echo", 2, 24, scale=0.5, offset=1)


@pytest.mark.parametrize("name", ["b.las", "b.laz"])
@pytest.mark.parametrize("undescribed", [0, 1, 12])
@pytest.mark.parametrize(
    "parts",
    [
        {"records": [extra_bytes(WIDTH, ECHO)]},
        {"records": [extra_bytes(WIDTH), extra_bytes(ECHO)]},
        {"records": [extra_bytes(WIDTH), extra_bytes(WIDTH, ECHO)]},
        {"extended": [extra_bytes(WIDTH, ECHO, length="Q")]},
    ],
    ids=["one record", "two", "repeated", "after the points"],
)
def test_a_new_field_follows_all_the_extra_bytes(tmp_path, parts, undescribed, name):
    points = random_points(9, 3 + undescribed)
    source, copy = write(tmp_path / "a.las", las_bytes(points, 9, **parts)), tmp_path / name
    before = io.read_points(source).fields
    np.testing.assert_array_equal(before["width"], points[:, 59:61].copy().view("<u2")[:, 0])
    np.testing.assert_array_equal(before["echo"], points[:, 61].view("i1") / 2 + 1)
    extra = {"sure": LABELS / 8}
    io.write_point_labels(source, copy, LABELS - 999, "Predicted", extra=extra)
    after = io.read_points(copy).fields
    np.testing.assert_equal(after, before | extra | {"predicted": LABELS - 999})
    np.testing.assert_array_equal(read_with_laspy(copy).sure, extra["sure"])
    np.testing.assert_array_equal(read_with_laspy(copy).predicted, LABELS - 999)
    data = copy.read_bytes()
    np.testing.assert_array_equal(unpacked_by_laszip(data)[:, :-8], points)
    assert data.count(WIDTH + ECHO) == 1
    assert data[struct.unpack_from("<Q", data, 227)[0] + 60 :].startswith(WAVEFORMS)


def test_labels_in_an_extra_field_restate_its_range_alone(tmp_path):
    def file(points, low, high):
        fields = extra_bytes(WIDTH, descriptor(b"label", 2, 6, low, high), ECHO)
        return las_bytes(points, 0, 2, [fields])

    points = random_points(0, 4)
    source = write(tmp_path / "a.las", file(points, -128, 127))
    io.write_point_labels(source, tmp_path / "b.las", LABELS - 3, "label")
    points[:, 22] = (LABELS - 3).astype("u1")
    assert (tmp_path / "b.las").read_bytes() == file(points, -1, 3)
    for field, problem in [("echo", "is scaled"), ("a" * 33, "32 bytes"), ("label", "not fit")]:
        with pytest.raises(ValueError, match=problem):
            io.write_point_labels(source, tmp_path / "c.las", LABELS + 200, field)


def test_copc_becomes_plain_laz(tmp_path):
    points, notes = random_points(6), record(b"survey", 2, b"notes", "Q")
    index = {"records": [record(b"copc", 1, bytes(160))]}
    index["extended"] = [record(b"copc", 1000, bytes(32), "Q"), notes]
    source = write(tmp_path / "a.las", las_bytes(points, 6, **index))
    io.write_point_labels(source, tmp_path / "b.las", LABELS)
    expected = las_bytes(with_classes(points, 6, LABELS), 6, extended=[notes])
    assert (tmp_path / "b.las").read_bytes() == expected


@pytest.mark.parametrize("suffix", [".wdp", ".WDZ"])
def test_waveform_files_are_copied_and_replace_nothing(tmp_path, suffix):
    source = write(tmp_path / "a.las", las_bytes(random_points(4), 4, 3))
    write(tmp_path / f"a{suffix}", WAVEFORMS)
    copy, side = tmp_path / "out/b.laz", tmp_path / f"out/b{suffix}"
    assert io.labelled_side_files(source, copy) == [side]
    for _ in range(2):
        io.write_point_labels(source, copy, LABELS)
        assert side.read_bytes() == WAVEFORMS
    copy.unlink()
    write(side, WAVEFORMS[::-1])
    with pytest.raises(ValueError, match=f"b{suffix}: is in the way"):
        io.write_point_labels(source, copy, LABELS)
    assert side.read_bytes() == WAVEFORMS[::-1] and os.listdir(side.parent) == [side.name]

    assert io.labelled_side_files(source, tmp_path / "a.laz") == []
    assert io.labelled_side_files(source, tmp_path / "b.label") == []
    write(source, las_bytes(random_points(1), 1, 3))
    assert io.labelled_side_files(source, copy) == []


@pytest.mark.parametrize("kind", ["unchunked", "version 4"])
def test_the_oldest_and_newest_laz_open(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(las, "CHUNK_BYTES", 1000)
    data, points = laz_that_lazrs_lacks(kind)
    source = write(tmp_path / "a.laz", data)
    xyz = points[:, :12].copy().view("<i4") * 0.01 + [5, 6, 7]
    np.testing.assert_array_equal(io.read_points(source).xyz, xyz)
    io.write_point_labels(source, tmp_path / "b.laz", LABELS)
    copied = unpacked_by_laszip((tmp_path / "b.laz").read_bytes())
    np.testing.assert_array_equal(copied, with_classes(points, data[104] & 63, LABELS))
    with pytest.raises(ValueError, match=r"a\.laz: truncated"):
        io.read_points(write(source, data[:-500]))


def test_points_that_crash_laszip_give_an_error(tmp_path):
    data = bytearray(laz_that_lazrs_lacks("unchunked")[0])
    second_point = struct.unpack_from("<I", data, 96)[0] + 28
    data[second_point:] = b"\xff" * 40
    with pytest.raises(ValueError, match=r"a\.laz: truncated, damaged"):
        io.read_points(write(tmp_path / "a.laz", data))


def test_the_count_is_the_one_that_the_header_gives(tmp_path):
    data = bytearray(las_bytes(random_points(1), 1))
    data[247:255] = bytes(8)
    assert len(io.read_points(write(tmp_path / "a.las", data))) == COUNT
    data[107:111] = bytes(4)
    with pytest.raises(ValueError, match="counts no points"):
        io.read_points(write(tmp_path / "a.las", data))


@pytest.mark.parametrize("point_format", [1, 6])
def test_a_file_without_points_is_copied(tmp_path, point_format):
    source = write(
        tmp_path / "a.las", las_bytes(random_points(point_format, count=0), point_format)
    )
    io.write_point_labels(source, tmp_path / "b.laz", [])
    assert len(io.read_points(tmp_path / "b.laz")) == len(read_with_laspy(tmp_path / "b.laz")) == 0


def test_a_copy_is_written_in_chunks_and_a_disk_that_fills_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(las, "CHUNK_BYTES", 1 << 16)
    points, labels = random_points(8, count=60_000), np.arange(60_000) % 7
    source = write(tmp_path / "a.las", las_bytes(points, 8))
    for name in ["b.laz", "c.las"]:
        tracemalloc.start()
        io.write_point_labels(source, source := tmp_path / name, labels)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < points.nbytes / 3
    assert source.read_bytes() == las_bytes(with_classes(points, 8, labels), 8)
    with pytest.raises(OSError) as caught, full_disk(100_000):
        io.write_point_labels(source, tmp_path / "d.laz", labels)
    assert caught.value.filename == str(tmp_path / "d.laz")


def test_published_files_read_as_in_laspy_and_keep_their_bytes(shared, tmp_path):
    sources = sorted(shared("data/formats").glob("*.la[sz]"))
    assert sources
    for source in sources:
        cloud, theirs, copy = (
            io.read_points(source),
            read_with_laspy(source),
            tmp_path / source.name,
        )
        np.testing.assert_array_equal(cloud.xyz, theirs.xyz)
        io.write_point_labels(source, copy, cloud.fields["classification"])
        if source.suffix == ".las":
            assert copy.read_bytes() == source.read_bytes()
        else:
            points = unpacked_by_laszip(copy.read_bytes(), len(cloud))
            assert points.tobytes() == theirs.points.array.tobytes()
