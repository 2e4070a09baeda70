import numpy as np
import pytest
from viewer_pages import values_of

from mmsparse.visualization.columns import pack

RANDOM = np.random.default_rng(0)
STEPS = RANDOM.integers(0, 10**6, 500)


@pytest.mark.parametrize(
    "values, size",
    [
        (STEPS % 200 + 60_000, 1),
        (STEPS > 500_000, 1),
        ((STEPS % 300).astype(np.float32), 2),
        (STEPS - 500_000, 4),
        (STEPS.astype(np.uint64) + np.uint64(2**63), 8),
        (STEPS + 1_700_000_000_123_456_789, 8),
        (RANDOM.normal(size=500).astype(np.float32), 4),
        (RANDOM.normal(size=500).astype(np.float32).astype(np.float64), 4),
        (RANDOM.normal(size=500) + 6e6, 8),
        (np.r_[STEPS / 100, np.pi], 8),
        (np.array([1, np.nan, np.inf, 1e300]), 8),
        (np.array([1e-20, 3e-20]), 8),
        (np.full(500, 2.5), 4),
        (np.full(500, 7), 0),
        (np.zeros(0), 0),
    ],
)
def test_values_are_kept_exactly(values, size):
    column = pack("a", values)
    kept = values_of(column.describe(len(values)), len(values))
    assert column.size == size
    np.testing.assert_array_equal(kept.astype(values.dtype), values)


@pytest.mark.parametrize("decimals, offset", [(2, 6_277_000), (3, -770_000.5), (7, 48)])
def test_scaled_coordinates_keep_their_decimals_in_four_bytes(decimals, offset):
    values = STEPS * 10.0**-decimals + offset
    described = pack("x", values).describe(len(values))
    assert (described["size"], described["decimals"]) == (4, decimals)
    np.testing.assert_allclose(values_of(described, len(values)), values, rtol=1e-15)
