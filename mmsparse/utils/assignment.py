"""Pairing the rows and columns of a small table."""

import numpy as np
from scipy.optimize import linear_sum_assignment


def best_pairs(gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of the pairs with the greatest total gain. A gain of 0 is no pair."""
    rows, columns = linear_sum_assignment(gains, maximize=True)
    real = gains[rows, columns] > 0
    return rows[real], columns[real]
