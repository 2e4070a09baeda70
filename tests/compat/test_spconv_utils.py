import numpy as np
import pytest
import torch

from mmsparse.compat.spconv import utils

GRID = [0.5, 0.25, 1.0], [0, -1, -1, 2, 0, 1.5]  # 2.5 cells along z, which round up


def cloud(count):
    points = torch.rand(count, 4) * 3.5 - 1.2
    points[::50, 1] = torch.nan
    return points


@pytest.mark.parametrize("count", [0, 1, 2000])
@pytest.mark.parametrize("empty_mean", [False, True])
def test_voxels_are_the_same_with_ids(device, count, empty_mean):
    generator, points = utils.PointToVoxel(*GRID, 4, 30, 5, device), cloud(count).to(device)
    *voxels, ids = generator.generate_voxel_with_id(points, empty_mean=empty_mean)
    assert generator.grid_size == [3, 4, 4]
    torch.testing.assert_close(voxels, list(generator(points, empty_mean=empty_mean)))
    cells = utils.gather_features_by_pc_voxel_id(voxels[1], ids, -7)
    assert (cells[ids < 0] == -7).all()
    assert torch.equal(cells[ids >= 0, 2], (points[ids >= 0, 0] * 2).int())


def test_the_numpy_generators():
    points = cloud(500)
    want = [part.numpy() for part in utils.PointToVoxel(*GRID, 4, 30, 5)(points)]
    grid, array = [np.array(part) for part in GRID], points.double().numpy()
    named = utils.VoxelGeneratorV2(*grid, max_num_points=5, max_voxels=30).generate(array)
    assert named["voxel_point_mask"].sum() == want[2].sum() and named["voxel_num"] == len(want[0])
    for got in (
        utils.VoxelGenerator(*grid, 5).generate(array, 30),
        [named[key] for key in ("voxels", "coordinates", "num_points_per_voxel")],
        [part.numpy() for part in utils.Point2VoxelCPU3d(*grid, 4, 30, 5).point_to_voxel(array)],
    ):
        assert all(map(np.array_equal, got, want))


class Scans(torch.utils.data.Dataset):
    def __init__(self):
        self.clouds, self.generator = [cloud(300), cloud(400)], utils.PointToVoxel(*GRID, 4, 30, 5)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.generator(self.clouds[index])


def test_in_data_loader_workers():
    scans = Scans()
    want = [scans[0], scans[1]]
    loader = torch.utils.data.DataLoader(scans, None, num_workers=2, multiprocessing_context="fork")
    torch.testing.assert_close(list(loader), want)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="coors_range_xyz must be 6"):
        utils.PointToVoxel(GRID[0], [0, 0, 1, 1], 4, 30, 5)
    with pytest.raises(ValueError, match="sizes must be positive"):
        utils.PointToVoxel([0.5, 0, 1], GRID[1], 4, 30, 5)
    with pytest.raises(ValueError, match=r"pc must have shape \(P, 5\)"):
        utils.PointToVoxel(*GRID, 5, 30, 5)(cloud(3))
