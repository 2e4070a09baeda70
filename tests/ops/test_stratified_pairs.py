import pytest
import torch

from mmsparse.ops import stratified_pairs
from mmsparse.ops.reference import attention as reference


def listed(xyz, offset, sampled, *sizes, device="cpu"):
    given = (torch.as_tensor(x).to(device) for x in (xyz, offset, sampled))
    pairs = stratified_pairs(*given, *sizes)
    return pairs.queries.cpu(), pairs.keys.cpu(), pairs.rel_idx.cpu()


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("kind", ["float32", "float64", "lattice", "crowded"])
def test_pairs_match_the_reference(kernel_device, kind, shifted):
    xyz = torch.randn(300, 3, dtype=torch.float64 if kind == "float64" else torch.float32)
    if kind == "lattice":  # on the faces of windows and bins, and with repeats
        xyz = (xyz * 5).round() / 10 + 1e-4 * torch.randint(2, (300, 3))
    window = 6.4 if kind == "crowded" else 0.8
    given = xyz, torch.tensor([0, 120, 120, 299, 300]), torch.randint(300, (90,))
    got = listed(*given, window, 0.05, shifted, device=kernel_device)
    want = reference.stratified_pairs(*given, window, 0.05, shifted)
    assert len(want[0]) > 600
    torch.testing.assert_close(got, want)


def test_a_list_worked_out_by_hand(device):
    xyz = [[x, 0.1, 0.1] for x in (0.1, 0.7, 1.2, 1.9, 2.1)]
    queries, keys, rel_idx = listed(xyz, [5], [2, 4], 1.0, 0.5, device=device)
    assert queries.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 3, 3, 4]
    assert keys.tolist() == [0, 1, 2, 0, 1, 2, 2, 3, 2, 3, 4]
    assert rel_idx[:, 0].tolist() == [3, 2, 1, 5, 3, 2, 3, 2, 5, 3, 3]
    assert rel_idx[:, 1:].eq(3).all()
    queries, keys, _ = listed(xyz, [5], [2, 4], 1.0, 0.5, True, device=device)
    assert queries.tolist() == [0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4]
    assert keys.tolist() == [0, 1, 2, 1, 2, 4, 3, 4, 2, 3, 4, 2]


@pytest.mark.parametrize("offset", [[], [0], [0, 0]])
def test_no_points(device, offset):
    offset, none = torch.tensor(offset, dtype=torch.int32), torch.zeros(0, dtype=torch.int64)
    got = listed(torch.zeros(0, 3), offset, none, 1.0, 0.1, device=device)
    assert [x.shape for x in got] == [(0,), (0,), (0, 3)]


@pytest.mark.parametrize(
    ("x", "offset", "sampled", "message"),
    [
        (torch.nan, [4], [0], r"point 2, \[nan"),
        (-torch.inf, [4], [0], r"point 2, \[-inf"),
        (1e12, [4], [0], r"point 2, .* is not within 2\^31 windows"),
        (0, [3], [0], r"offset must rise to the 4 rows of xyz, got \[3\]"),
        (0, [3, 2, 4], [0], "offset must rise"),
        (0, [4], [1, 4], r"sampled must hold rows in \[0, 4\), got 4"),
        (0, [4], [-1], "got -1"),
    ],
)
def test_faulty_input_is_named(device, x, offset, sampled, message):
    xyz = torch.rand(4, 3)
    xyz[2, 0] = x
    with pytest.raises(ValueError, match=message):
        listed(xyz, offset, sampled, 1.0, 0.1, device=device)


def test_impossible_sizes_are_refused():
    for sizes, message in (
        ((0, 0.1), "window_size must be a positive"),
        ((1.0, torch.nan), "quant_size must be a positive"),
        ((0.1, 1.0), "must give 2 to"),
        ((1.0, 1e-9), "must give 2 to"),
        ((1.0, 0.1), "make more than 1073741823 pairs"),
    ):
        with pytest.raises(ValueError, match=message):
            listed(torch.zeros(70_000, 3), [70_000], torch.arange(70_000), *sizes)
