"""One small cloud in every format, written without the code under test."""

import io
import struct

import numpy as np
import pytest
from disk import write

COUNT = 40
_random = np.random.default_rng(0)
XYZ = (_random.uniform(-50, 50, (COUNT, 3)) + np.array([500_000, 5_400_000, 300])).round(3)
INTENSITY = _random.integers(0, 200, COUNT)
LABELS = _random.integers(0, 9, COUNT)


def records(xyz=XYZ, order="<"):
    layout = [*((axis, f"{order}f8") for axis in "xyz"), ("intensity", "u1")]
    return np.rec.fromarrays([*xyz.T, INTENSITY], dtype=layout)


def lines(xyz=XYZ, separator=" "):
    return "".join(separator.join(map(str, row)) + "\n" for row in records(xyz).tolist())


def ply(encoding, xyz=XYZ):
    header = (
        f"ply\nformat {encoding} 1.0\ncomment kept\nelement vertex {COUNT}\nproperty double x\n"
        "property double y\nproperty double z\nproperty uchar intensity\nelement face 1\n"
        "property list uchar int vertex_indices\nend_header\n"
    )
    if encoding == "ascii":
        return f"{header}{lines(xyz)}3 0 1 2\n".encode()
    order = ">" if "big" in encoding else "<"
    return header.encode() + records(xyz, order).tobytes() + struct.pack(f"{order}B3i", 3, 0, 1, 2)


def pcd(encoding, xyz=XYZ):
    header = (
        "# .PCD v0.7\nVERSION 0.7\nFIELDS x y z intensity\nSIZE 8 8 8 1\nTYPE F F F U\n"
        f"COUNT 1 1 1 1\nWIDTH {COUNT // 2}\nHEIGHT 2\nVIEWPOINT 1 2 3 1 0 0 0\nPOINTS {COUNT}\n"
        f"DATA {encoding}\n"
    ).encode()
    points = records(xyz)
    if encoding != "binary_compressed":
        return header + (lines(xyz).encode() if encoding == "ascii" else points.tobytes())
    data = b"".join(points[name].tobytes() for name in points.dtype.names)
    stored = pytest.importorskip("lzf").compress(data, 2 * len(data))
    return header + struct.pack("<II", len(stored), len(data)) + stored


def las(point_format, compress):
    laspy = pytest.importorskip("laspy")
    header = laspy.LasHeader(
        point_format=point_format, version="1.4" if point_format > 5 else "1.2"
    )
    header.scales, header.offsets = [0.001] * 3, [500_000, 5_400_000, 0]
    header.vlrs.append(laspy.VLR("LASF_Projection", 2112, "", b'LOCAL_CS["site",UNIT["m",1]]\0'))
    data = laspy.LasData(header)
    data.xyz, data.intensity, data.key_point = XYZ, INTENSITY, np.arange(COUNT) % 2
    if point_format > 5:
        data.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("survey", 7, "", b"notes")])
    file = io.BytesIO()
    data.write(file, do_compress=compress, laz_backend=laspy.LazBackend.Lazrs)
    return file.getvalue()


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


# Each takes the coordinates, which may be NaN in all but LAS.
CLOUDS = {
    "ascii.ply": lambda xyz: ply("ascii", xyz),
    "little.ply": lambda xyz: ply("binary_little_endian", xyz),
    "big.ply": lambda xyz: ply("binary_big_endian", xyz),
    "ascii.pcd": lambda xyz: pcd("ascii", xyz),
    "binary.pcd": lambda xyz: pcd("binary", xyz),
    "compressed.pcd": lambda xyz: pcd("binary_compressed", xyz),
    "old.las": lambda _: las(3, False),
    "new.las": lambda _: las(6, False),
    "old.laz": lambda _: las(3, True),
    "new.laz": lambda _: las(7, True),
    "records.npy": lambda xyz: saved(np.save, records(xyz)),
    "matrix.npy": lambda xyz: saved(np.save, np.column_stack([xyz, INTENSITY])),
    "named.npz": lambda xyz: saved(
        np.savez_compressed, xyz=xyz, Intensity=INTENSITY, pose=np.eye(4)
    ),
    "headed.csv": lambda xyz: f"X,Y,Z,Intensity\n{lines(xyz, ',')}".encode(),
    "bare.xyz": lambda xyz: lines(xyz).encode(),
    "counted.pts": lambda xyz: f"{COUNT}\n{lines(xyz)}".encode(),
}


def write_cloud(folder, name, xyz=XYZ):
    return write(folder / name, CLOUDS[name](xyz))


# Ways in which people and their programs save a text of fields and single spaces again.
RESAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "upper": str.upper,
    "lower": str.lower,
    "no last end": str.rstrip,
    "blank rows": lambda text: "\n" + text.replace("\n", "\n \n"),
    "title": lambda text: "Survey of plot 7, 12 May 2024\n\n" + text,
    "commas": lambda text: text.replace(" ", ","),
    "commas and spaces": lambda text: text.replace(" ", ", "),
    "tabs": lambda text: text.replace(" ", "\t"),
    "bars": lambda text: text.replace(" ", " | "),
    "aligned": lambda text: text.replace(" ", "    ").replace("\n", " \n  "),
    "decimal commas": lambda text: text.replace(" ", ";").replace(".", ","),
    "spreadsheet": lambda text: "Plot;;;\n;;;\n" + text.replace(" ", ";").replace("\n", ";\n"),
    "one quoted column": lambda text: "".join(f'"{line}"\n' for line in text.splitlines()),
    "trailing commas": lambda text: text.replace("\n", ",\n"),
    "quoted": lambda text: "".join(
        ",".join(f'"{cell}"' for cell in line.split()) + "\n" for line in text.splitlines()
    ),
}
