"""The CPU convolution skips features that are zero, where enough of them are."""

import pytest
import torch
from comparisons import TOLERANCE, assert_near
from sparse_cases import random_sites
from torch_settings import on_thread_counts

from mmsparse.ops import KernelMap, sparse_conv
from mmsparse.ops.reference import layers as reference
from mmsparse.sparse import KernelSpec

pytestmark = pytest.mark.parametrize("kernel_device", ["baseline", "avx2", "avx512"], indirect=True)


def rectified(inputs, outputs, dtype=torch.float32, rows=90, shape=(4, 5, 6), size=3):
    spec = KernelSpec.make("submanifold", 3, size)
    kernel_map = random_sites(shape, 2, rows, "cpu").kernel_map(spec)[0]
    features = torch.randn(rows, inputs, dtype=dtype).relu()
    features[3], features[4] = 0, 1
    weight = torch.randn(outputs, spec.volume, inputs, dtype=dtype) * (spec.volume * inputs) ** -0.5
    return features, weight, kernel_map


def without_skipping(features, weight, kernel_map):
    """Adds many rows without a zero, which no output reads."""
    more = torch.cat([features, features.new_ones(9 * len(features), features.shape[1])])
    return sparse_conv(more, weight, KernelMap(kernel_map.table, len(more)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_skipping_changes_no_bit_at_any_width(kernel_device, dtype):
    widths = [20, 24, 27, 36, 44, 48, 55, 64, 70, 80, 88, 96, 104, 128, 140, 160, 176, 192, 200]
    for outputs, inputs in zip(widths, [32, 47, 64, 65, 96, 130] * 4, strict=False):
        features, weight, kernel_map = rectified(inputs, outputs, dtype)
        got = sparse_conv(features, weight, kernel_map)
        want = reference.sparse_conv(features.double(), weight.double(), kernel_map)
        assert_near(got, want, TOLERANCE[dtype])
        assert torch.equal(got, without_skipping(features, weight, kernel_map))


def test_many_blocks_and_offsets_on_any_number_of_threads(kernel_device):
    features, weight, kernel_map = rectified(40, 200, rows=1500, shape=(20, 20, 20), size=(3, 3, 5))
    one, three = on_thread_counts((1, 3), lambda: sparse_conv(features, weight, kernel_map))
    assert torch.equal(one, three)
    want = reference.sparse_conv(features.double(), weight.double(), kernel_map)
    assert_near(one, want, TOLERANCE[torch.float32])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_values_that_are_not_finite_still_show(kernel_device, value):
    features, weight, kernel_map = rectified(64, 96)
    features[7, 5] = value
    faulty = ~sparse_conv(features, weight, kernel_map).isfinite()
    assert torch.equal(faulty, (kernel_map.table == 7).any(1, keepdim=True).expand_as(faulty))

    features[:, 5], weight[90, 13, 5] = 0, value
    faulty = sparse_conv(features, weight, kernel_map).isnan()
    assert torch.equal(faulty, (torch.arange(96) == 90).expand_as(faulty))
