import os

import numpy as np
import pytest
from cloud_files import CLOUDS, COUNT, LABELS, RESAVED, XYZ, lines, saved, write_cloud
from disk import full_disk, write

from mmsparse import io

SHARES = np.linspace(0, 1, COUNT, dtype=np.float32)


@pytest.mark.parametrize("name", CLOUDS)
def test_labels_are_added_then_replaced_and_all_else_is_kept(tmp_path, name):
    xyz = XYZ.copy()
    xyz[[0, 7], 1] = np.nan
    source = write_cloud(tmp_path, name, xyz)
    before = io.read_points(source)
    field = {"matrix.npy": "column_5"}.get(name, "classification" if ".la" in name else "label")
    for step, labels in enumerate([LABELS[before.kept], LABELS[before.kept][::-1]]):
        copy = tmp_path / str(step) / name
        io.write_point_labels(source, copy, labels, field if step else None, keep_noise=False)
        after, source = io.read_points(copy), copy
        np.testing.assert_array_equal(after.kept, before.kept)
        np.testing.assert_array_equal(after.xyz, before.xyz)
        np.testing.assert_equal(after.fields, before.fields | {field: labels})


@pytest.mark.parametrize("name", [name for name in CLOUDS if name != "matrix.npy"])
def test_extra_values_and_kept_classes_go_beside_the_labels(tmp_path, name):
    xyz = XYZ.copy()
    xyz[3, 1] = np.nan
    source, first, second = write_cloud(tmp_path, name, xyz), *(tmp_path / n / name for n in "12")
    kept = io.read_points(source).kept
    classes, sure, high = LABELS[kept], SHARES[kept], SHARES[kept] * -90
    io.write_point_labels(source, first, classes, keep_noise=False, extra={"Sure": sure / 2})
    before = io.read_points(first)
    np.testing.assert_array_equal(before.fields["sure"].astype("f4"), sure / 2)

    extra = {"sure": sure, "high": high}
    io.write_point_labels(first, second, classes + 20, "guess", keep=[2, 5], extra=extra)
    after = io.read_points(second)
    np.testing.assert_array_equal(after.xyz, before.xyz)
    guess = np.where(np.isin(classes, [2, 5]), classes, classes + 20)
    fields = after.fields | {key: after.fields[key].astype("f4") for key in extra}
    np.testing.assert_equal(fields, before.fields | extra | {"guess": guess})


@pytest.mark.parametrize(
    "name, options, problem",
    [
        ("matrix.npy", {"extra": {"sure": SHARES}}, "a plain array has no named fields"),
        ("named.npz", {"extra": {"intensity": SHARES}}, "intensity that is not of plain floats"),
        ("new.las", {"extra": {"intensity": SHARES}}, "intensity that is not of plain floats"),
        ("new.las", {"extra": {"sure": SHARES}, "field": "Sure"}, "must be different fields"),
        ("big.ply", {"extra": {"sure": SHARES[1:]}}, "has 40 points, but the values of sure"),
        ("big.ply", {"keep": [7]}, "no field label, so it has no classes to keep"),
        ("big.ply", {"extra": {"a": SHARES}, "field": "intensity"}, "big.ply: label -1 does not"),
        ("new.las", {"keep": [300], "field": "user_data"}, "does not fit user_data"),
    ],
)
def test_fields_that_a_cloud_cannot_have_are_refused(tmp_path, name, options, problem):
    labels = LABELS - (name == "big.ply")
    with pytest.raises(ValueError, match=problem):
        io.write_point_labels(write_cloud(tmp_path, name), tmp_path / f"2{name}", labels, **options)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize(
    "name, parts",
    [
        ("big.ply", [b"comment kept\n", b"intensity\nproperty int label\nelement face 1\n"]),
        ("ascii.ply", [b"\n3 0 1 2\n"]),
        ("compressed.pcd", [b"HEIGHT 2\nVIEWPOINT 1 2 3 1", b"TYPE F F F U U\n", b"_compressed\n"]),
        ("named.npz", [b"pose.npy"]),
    ],
)
def test_headers_and_other_elements_are_kept(tmp_path, name, parts):
    source, copy = write_cloud(tmp_path, name), tmp_path / "out" / name
    io.write_point_labels(source, copy, LABELS)
    assert all(part in copy.read_bytes() for part in parts)
    assert name != "big.ply" or copy.read_bytes()[-13:] == source.read_bytes()[-13:]


@pytest.mark.parametrize("way", RESAVED)
@pytest.mark.parametrize("name", ["headed.csv", "bare.xyz", "ascii.pcd"])
def test_text_is_written_back_however_it_was_saved(tmp_path, name, way):
    source = write(tmp_path / name, RESAVED[way](CLOUDS[name](XYZ).decode().replace(",", " ")))
    io.write_point_labels(source, tmp_path / "out" / name, LABELS, extra={"sure": SHARES})
    before, after = io.read_points(source), io.read_points(tmp_path / "out" / name)
    np.testing.assert_array_equal(after.fields.pop("sure").astype("f4"), SHARES)
    np.testing.assert_equal(after.fields, before.fields | {"label": LABELS})
    np.testing.assert_array_equal(after.xyz, before.xyz)


def test_text_keeps_its_title_digits_line_ends_and_dropped_rows(tmp_path):
    text = b"Caf\xe9\r\nX;Y;Z;Class\r\n1,50;2;3;77\r\n\r\nnan;0;0;9\r\n"
    io.write_point_labels(write(tmp_path / "a.csv", text), tmp_path / "b.csv", [10])
    assert (tmp_path / "b.csv").read_bytes() == text.replace(b"77", b"10")


@pytest.mark.parametrize(
    "name, field, label",
    [
        ("old.las", None, 32),
        ("new.laz", None, 256),
        ("new.las", None, -1),
        ("ascii.ply", "intensity", 256),
        ("binary.pcd", "intensity", -1),
        ("binary.pcd", None, 2**32),
        ("records.npy", None, 2**31),
    ],
)
def test_labels_that_do_not_fit_leave_the_destination_as_it_was(tmp_path, name, field, label):
    old = write(tmp_path / "out" / name, "old")
    with pytest.raises(ValueError, match=f"label {label} does not fit"):
        io.write_point_labels(write_cloud(tmp_path, name), old, np.full(COUNT, label), field)
    assert old.read_text() == "old" and os.listdir(old.parent) == [name]


@pytest.mark.parametrize(
    "name, labels, field, problem",
    [
        ("b.xyz", LABELS[1:], None, "has 40 points"),
        ("b.xyz", LABELS + 0.5, None, "whole numbers"),
        ("b.xyz", LABELS, "z", "cannot name"),
        ("b.xyz", LABELS, "a,b", "cannot name"),
        ("b.ply", LABELS, None, r"go in a \.xyz file"),
        ("b.label", LABELS + 2**16, None, "does not fit"),
    ],
)
def test_wrong_arguments(tmp_path, name, labels, field, problem):
    with pytest.raises(ValueError, match=problem):
        io.write_point_labels(write(tmp_path / "a.xyz", lines()), tmp_path / name, labels, field)


@pytest.mark.parametrize("name", ["a.xyz", "soft.xyz", "hard.xyz", "alias/a.xyz", "new/../a.xyz"])
def test_the_input_is_never_written_to(tmp_path, name):
    source = write(tmp_path / "a.xyz", lines())
    (tmp_path / "soft.xyz").symlink_to(source)
    (tmp_path / "hard.xyz").hardlink_to(source)
    (tmp_path / "alias").symlink_to(tmp_path)
    for pair in [(source, tmp_path / name), (tmp_path / "soft.xyz", source)]:
        with pytest.raises(ValueError, match="would overwrite"):
            io.write_point_labels(*pair, LABELS)
    assert source.read_text() == lines()


def test_a_bare_scan_gets_a_label_file_with_a_row_for_every_point(tmp_path):
    scan = write(tmp_path / "a.bin", np.float32([[1] * 4, [np.nan] * 4, [2] * 4]).tobytes())
    out = tmp_path / f"a{io.labelled_suffix(scan)}"
    io.write_point_labels(scan, out, [7, 300])
    assert np.fromfile(out, "<u4").tolist() == [7, 0, 300]
    assert io.read_point_labels(out, io.read_points(scan)).tolist() == [7, 300]


def test_a_scan_is_labelled_at_the_width_that_is_stated(tmp_path):
    scan = write(tmp_path / "a.bin", np.arange(12, dtype="<f4").tobytes())
    io.write_point_labels(scan, tmp_path / "a.label", [7, 3], width=6)
    assert np.fromfile(tmp_path / "a.label", "<u4").tolist() == [7, 3]


LABEL_TEXT = "".join(f"{label}\n" for label in LABELS)


@pytest.mark.parametrize(
    "name, contents",
    [
        ("a.label", (LABELS + (5 << 16)).astype("<u4").tobytes()),
        ("a.bin", LABELS.astype("i1").tobytes()),
        ("a.npy", saved(np.save, LABELS[:, None].astype("f4"))),
        ("a.txt", saved(np.savetxt, LABELS)),
        ("a.txt", " ".join(map(str, LABELS))),
        ("a.csv", "label\n" + LABEL_TEXT),
        ("a.csv", "Class;Remark\n" + LABEL_TEXT.replace("\n", ";checked\n")),
        *(("a.labels", resave(LABEL_TEXT)) for resave in RESAVED.values()),
    ],
    ids=lambda value: str(value)[:12],
)
def test_label_files(tmp_path, name, contents):
    labels = io.read_point_labels(write(tmp_path / name, contents))
    assert labels.dtype == np.int64 and labels.tolist() == LABELS.tolist()


def test_names_as_labels_and_faulty_label_files(tmp_path):
    names = io.read_point_labels(write(tmp_path / "a.txt", "Class\nlow tree\nroad\n"))
    assert names.tolist() == ["low tree", "road"]
    cloud = io.read_points(write_cloud(tmp_path, "bare.xyz"))
    for name, contents, problem in [
        ("a.txt", "1\n2\n\n2.5\n", "line 4: '2.5'"),
        ("a.txt", "1 2 3\n4 5 6\n", "line 1: expected one label"),
        ("a.csv", "label\nn/a\n1\n2\n", "line 2: 'n/a'"),
        ("a.csv", "1,checked\n2,checked\n", "line 1: expected one label"),
        ("a.bin", bytes(39), "39 labels for 40 points"),
        ("a.label", bytes(159), "truncated"),
    ]:
        with pytest.raises(ValueError, match=f"{name}.*{problem}"):
            io.read_point_labels(write(tmp_path / name, contents), cloud)


@pytest.mark.parametrize("name", CLOUDS)
def test_a_full_disk_is_named_by_the_writer_of_every_format(tmp_path, name):
    source = write_cloud(tmp_path, name)
    copy = write(tmp_path / f"copy{source.suffix}", b"old")
    io.write_point_labels(source, tmp_path / f"whole{source.suffix}", np.ones(COUNT))
    for size in (0, (tmp_path / f"whole{source.suffix}").stat().st_size - 20):
        with pytest.raises(OSError) as caught, full_disk(size):
            io.write_point_labels(source, copy, np.ones(COUNT))
        assert caught.value.filename == str(copy) and copy.read_bytes() == b"old"
