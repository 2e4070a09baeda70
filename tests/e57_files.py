"""E57 files with any fields and poses."""

import numpy as np
from pye57 import E57, libe57


def write_e57(path, scans):
    """Each scan has arrays by E57's names, and perhaps a `pose` of w, x, y, z and a translation."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with E57(str(path), "w") as e57:
        file = e57.image_file
        for prefix in ("nor", "las"):
            file.extensionsAdd(prefix, f"urn:{prefix}")
        for scan in scans:
            arrays = {name: np.array(values) for name, values in scan.items() if name != "pose"}
            node, prototype = libe57.StructureNode(file), libe57.StructureNode(file)
            if "pose" in scan:
                node.set("pose", _pose(file, scan["pose"]))
            for name, values in arrays.items():
                whole = values.dtype.kind in "iu"
                leaf = (
                    libe57.IntegerNode(file, 0, 0, 65535) if whole else libe57.FloatNode(file, 0.0)
                )
                prototype.set(name, leaf)
            points = libe57.CompressedVectorNode(file, prototype, libe57.VectorNode(file, True))
            node.set("points", points)
            e57.data3d.append(node)
            arrays = {name: values.astype(float) for name, values in arrays.items()}
            buffers = libe57.VectorSourceDestBuffer()
            for name, values in arrays.items():
                buffers.append(libe57.SourceDestBuffer(file, name, values, len(values), True, True))
            writer = points.writer(buffers)
            writer.write(len(values))
            writer.close()
    return path


def cartesian(xyz):
    return dict(
        zip(("cartesianX", "cartesianY", "cartesianZ"), np.array(xyz, float).T, strict=True)
    )


def _pose(file, values):
    pose = libe57.StructureNode(file)
    for part, names, numbers in (
        ("rotation", "wxyz", values[:4]),
        ("translation", "xyz", values[4:]),
    ):
        node = libe57.StructureNode(file)
        for name, number in sorted(zip(names, numbers, strict=True), reverse=True):  # any order
            node.set(name, libe57.FloatNode(file, float(number)))
        pose.set(part, node)
    return pose
