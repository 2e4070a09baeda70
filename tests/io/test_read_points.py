import json
import os
import re
import struct

import numpy as np
import pytest
from cloud_files import CLOUDS, COUNT, INTENSITY, RESAVED, XYZ, lines, saved, write_cloud
from disk import write

from mmsparse.io import read_points


def assert_is_the_cloud(cloud):
    assert cloud.xyz.dtype == np.float64 and cloud.kept.all()
    np.testing.assert_allclose(cloud.xyz, XYZ, rtol=0, atol=1e-8)
    np.testing.assert_array_equal(cloud.fields["intensity"], INTENSITY)


def assert_as_expected(cloud, expected):
    assert len(cloud) == expected["points"]
    bounds = [cloud.xyz.min(0), cloud.xyz.max(0)]
    np.testing.assert_allclose(bounds, [expected["min"], expected["max"]], rtol=0, atol=2e-6)


@pytest.mark.parametrize("name", CLOUDS)
def test_every_format_keeps_projected_coordinates(tmp_path, name):
    assert_is_the_cloud(read_points(write(tmp_path / name.upper(), CLOUDS[name](XYZ))))


@pytest.mark.parametrize("way", RESAVED)
@pytest.mark.parametrize("name", ["headed.csv", "bare.xyz", "counted.pts", "ascii.pcd"])
def test_text_however_it_was_saved(tmp_path, name, way):
    text = CLOUDS[name](XYZ).decode().replace(",", " ")
    assert_is_the_cloud(read_points(write(tmp_path / name, RESAVED[way](text))))


@pytest.mark.parametrize("folder", ["formats", "airborne"])
def test_published_files(shared, folder):
    pytest.importorskip("laspy")
    for name, expected in json.loads(shared(f"data/{folder}/expected.json").read_text()).items():
        cloud = read_points(shared(f"data/{folder}/{name}"))
        assert_as_expected(cloud, expected)
        if "class_counts" in expected:
            ids, counts = np.unique(cloud.fields["classification"], return_counts=True)
            assert dict(zip(map(str, ids), counts, strict=True)) == expected["class_counts"]


@pytest.mark.parametrize("way", RESAVED)
def test_published_text_saved_again(shared, tmp_path, way):
    expected = json.loads(shared("data/formats/expected.json").read_text())
    names = [name for name in expected if name.endswith((".txt", ".csv", ".xyz", ".pts"))]
    assert names
    for name in names:
        text = re.sub("[ ,]+", " ", shared(f"data/formats/{name}").read_text().replace('"', ""))
        assert_as_expected(read_points(write(tmp_path / name, RESAVED[way](text))), expected[name])


@pytest.mark.parametrize(
    "text, fields",
    [
        (
            "//X Y Z R G B Scalar_Class\n1 2 3 4 5 6 7",
            {"red": 4, "green": 5, "blue": 6, "class": 7},
        ),
        ("id;Height (m);Northing;Easting\nP1;3;2;1", {"id": "P1"}),
        (",x,y,z,Return Number\n0,1,2,3,4", {"column_1": 0, "return_number": 4}),
        ("x [m] y [m] z [m] reflectance\n1 2 3 .5", {"intensity": 0.5}),
        ('x,y,z,label\n1,2,3,"tree, dead"', {"label": "tree, dead"}),
        ("x,y,z,a,b\n1,2,3,,5", {"a": np.nan, "b": 5}),
        ("1 2 3 4 5 6 7", {"red": 4, "green": 5, "blue": 6, "column_7": 7}),
        ("1 2 3 -4 5 6 7", {"intensity": -4, "red": 5, "green": 6, "blue": 7}),
        ("1 2 3 0 0.6 0.8", {"column_4": 0, "column_5": 0.6, "column_6": 0.8}),
        ("Scan 3 of 12 in 2024\n1,0 2,0 3,0", {}),
    ],
)
def test_columns_of_text(tmp_path, text, fields):
    cloud = read_points(write(tmp_path / "a.txt", text))
    assert cloud.xyz.tolist() == [[1, 2, 3]]
    np.testing.assert_equal({name: values[0] for name, values in cloud.fields.items()}, fields)


@pytest.mark.parametrize(
    "name, contents, problem",
    [
        ("a.txt", "1 2 3\n\n4 5\n", "line 3: 2 values, expected 3"),
        ("a.txt", "1 2 3\n4 five 6\n7 8 9\n", "line 2: 'five' is not a number"),
        ("a.txt", "1 two 3\n4 5 6\n7 8 9\n", "line 1: 'two' is not a number"),
        ("a.txt", "1.5 2.5\n4 5 6\n", "line 2: 3 values, expected 2"),
        ("a.txt", "1.5x 2.5y 3.5\n4 5 6\n7 8 9\n", "line 1: '1.5x' is not a number"),
        ("a.csv", "x,y,z\n1,5,2,5,3,5\n", "line 2: 6 values, but line 1 names 3"),
        ("a.csv", "x;y;z\n440,750;2.5;3\n", "line 2: '440,750' has a comma"),
        ("a.csv", 'x,y,z\n"1,000.5","2,000.5",3\n4,5,6\n7,8,9', "line 2: '1,000.5' is not"),
        ("a.csv", "x,y,z\n1,2,3\n#DIV/0!,5,6\n7,8,9", "line 3: '#DIV/0!' is not"),
        ("a.txt", '1 2 3\n4 " 6\n7 8 9', "line 2"),
        ("a.csv", "id,a,b,c\n1,2,3,4\n", "line 1: name three of the columns"),
        ("a.csv", "x,y,intensity\n1,2,3\n", "line 1: name three of the columns"),
        ("a.csv", "x,y,z,X\n1,2,3,4\n", "line 1: names a coordinate twice"),
        ("a.txt", "1 2 3\n".encode("utf-16"), "UTF-16"),
        ("a.txt", "", "empty"),
        ("a.txt", "1 2 3e200", "a coordinate is 3e"),
        ("a.pts", "3\n1 2 3\n", "line 1: truncated"),
        ("a.pcd", CLOUDS["ascii.pcd"](XYZ) + b"1 2 3 4\n", "line 52: .* there are 41"),
        ("a.pcd", CLOUDS["binary.pcd"](XYZ)[:-1], "truncated"),
        ("a.pcd", "FIELDS x y\nPOINTS 1\nDATA ascii\n1 2", "has no field z"),
        ("a.pcd", "FIELDS x y z\nSIZE 4 4\n", "line 2: 2 values for 3 fields"),
        ("a.ply", CLOUDS["ascii.ply"](XYZ).replace(b"uchar i", b"char i"), "line 1.: intensity is"),
        ("a.ply", CLOUDS["ascii.ply"](XYZ).replace(b"double", b"real"), "line 5"),
        ("a.npy", saved(np.save, np.array([{}])), "pickled"),
        ("a.npz", saved(np.savez, xyz=XYZ, extra=np.array([{}])), "pickled"),
        ("a.npz", saved(np.savez, xyz=XYZ, labels=np.zeros(3)), r"labels is \(3,\)"),
        ("a.npz", saved(np.savez, a=XYZ, b=XYZ), "name the coordinates"),
        ("a.npy", saved(np.save, np.zeros((3, 100))), "transpose"),
        ("a.bin", bytes(17), "truncated"),
        ("a.pcd.bin", bytes(32), "truncated"),
        ("a.rcs", "", "not a kind of cloud"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_faults_name_the_file_and_the_line(tmp_path, name, contents, problem):
    with pytest.raises(ValueError, match=f"{name}.*{problem}"):
        read_points(write(tmp_path / name, contents))


def test_what_is_no_ordinary_file_or_too_large(tmp_path):
    os.mkfifo(tmp_path / "pipe.ply")
    with pytest.raises(ValueError, match="not a file"):
        read_points(tmp_path / "pipe.ply")
    for name, size in [("a.xyz", 3 << 30), ("a.las", 9 << 30), ("a.bin", 1 << 30)]:
        os.truncate(write(tmp_path / name, ""), size)
        with pytest.raises(ValueError, match=f"{name}.*the limit is"):
            read_points(tmp_path / name)


def test_non_finite_points_are_left_out_with_their_fields(tmp_path):
    xyz = XYZ.copy()
    xyz[[1, 5], [0, 2]] = np.nan, np.inf
    cloud = read_points(write_cloud(tmp_path, "binary.pcd", xyz))
    assert np.flatnonzero(~cloud.kept).tolist() == [1, 5]
    np.testing.assert_array_equal(cloud.fields["intensity"], np.delete(INTENSITY, [1, 5]))


@pytest.mark.parametrize("kind", "UF")
def test_packed_colours_padding_and_vectors_of_pcd(tmp_path, kind):
    header = (
        f"FIELDS x y z _ rgb n _\nSIZE 4 4 4 1 4 2 1\nTYPE F F F U {kind} I U\n"
        "COUNT 1 1 1 2 1 2 0\nWIDTH 1\nDATA "
    )
    packed = struct.pack("<3f2xI2h", 1, 2, 3, 0xFF102030, -7, 8)
    word = 0xFF102030 if kind == "U" else repr(struct.unpack("<f", struct.pack("<I", 0x102030))[0])
    for body in (b"binary\n" + packed, f"ascii\n1 2 3 0 0 {word} -7 8".encode()):
        fields = read_points(write(tmp_path / "a.pcd", header.encode() + body)).fields
        found = {name: values[0] for name, values in fields.items()}
        assert found == {"red": 16, "green": 32, "blue": 48, "n_0": -7, "n_1": 8}


def test_ply_with_faces_ahead_of_its_vertices(tmp_path):
    header = (
        "ply\nformat {} 1.0\nelement face 2\nproperty list uchar short v\nelement vertex 1\n"
        "property float x\nproperty float y\nproperty float z\nend_header\n"
    )
    packed = struct.pack(">B1hB2h3f", 1, 0, 2, 0, 0, 1, 2, 3)
    for encoding, body in [("binary_big_endian", packed), ("ascii", b"1 0\n2 0 0\n1 2 3\n")]:
        path = write(tmp_path / "a.ply", header.format(encoding).encode() + body)
        assert read_points(path).xyz.tolist() == [[1, 2, 3]]


def test_several_scans_in_a_pts_file_and_none_in_a_csv(tmp_path):
    assert len(read_points(write(tmp_path / "a.pts", f"{COUNT}\n{lines()}" * 2))) == 2 * COUNT
    assert read_points(write(tmp_path / "a.csv", "x,y,z\n")).xyz.shape == (0, 3)
