"""Small folders of labelled clouds, as users have them."""

import numpy as np

FAR = np.array([512_345.678, 5_412_345.678, 300.0])  # projected coordinates
SIZES = {"Forklift": (2.4, 1.2, 2.0), "traffic cone": (1.0, 1.0, 1.2)}


def yard(seed, side=16.0, count=4):
    """(P, 4) points of a floor with objects on it, their (G, 7) boxes and their names."""
    rng = np.random.default_rng(seed)
    points = [rng.uniform([-side / 2, -side / 2, -1.02], [side / 2, side / 2, -1], (600, 3))]
    places = (np.stack(np.divmod(rng.permutation(16)[:count], 4), 1) - 1.5) * side / 4.5
    boxes, names = [], [list(SIZES)[index % 2] for index in range(count)]
    for name, (x, y) in zip(names, places, strict=True):
        yaw, size = rng.uniform(-3, 3), np.array(SIZES[name])
        u, v, w = (rng.uniform([-0.48, -0.48, 0.02], [0.48, 0.48, 0.98], (80, 3)) * size).T
        cos, sin = np.cos(yaw), np.sin(yaw)
        points.append(np.stack([x + u * cos - v * sin, y + u * sin + v * cos, w - 1], 1))
        boxes.append([x, y, -1, *size, yaw])
    xyz = np.concatenate(points)
    return np.column_stack([xyz, rng.uniform(0, 255, len(xyz))]), np.reshape(boxes, (-1, 7)), names


def save(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(contents, str):
        path.write_text(contents)
    else:
        np.save(path, contents)
    return path


def box_lines(boxes, names):
    rows = zip(boxes.tolist(), names, strict=True)
    return "".join(f"{' '.join(map(repr, box))} {name}\n" for box, name in rows)


def detection_folder(root, frames=5, change=lambda boxes, names: (boxes, names)):
    for index in range(frames):
        points, boxes, names = yard(index)
        save(root / f"points/{index}.npy", points)
        save(root / f"labels/{index}.txt", box_lines(*change(boxes, names)))
    return root


def tile(seed=0, side=60.0, count=6000):
    """Sloping ground (2) under a canopy (5), far from the origin: xyz and labels."""
    rng = np.random.default_rng(seed)
    xyz, high = rng.uniform(0, [side, side, 0.1], (count, 3)), rng.random(count) < 0.3
    xyz[:, 2] += 0.05 * xyz[:, 0] + high * rng.uniform(6, 9, count)
    return xyz + FAR, np.where(high, 5, 2)


def save_csv(path, xyz, **fields):
    rows = zip(*xyz.T.tolist(), *(np.asarray(v).tolist() for v in fields.values()), strict=True)
    lines = [",".join(["x", "y", "z", *fields]), *(",".join(map(str, row)) for row in rows)]
    return save(path, "\n".join(lines) + "\n")
