from .curves import serialize
from .search import (
    ball_query,
    furthest_point_sample,
    knn,
    packed_furthest_point_sample,
    packed_knn,
    three_nn,
)

__all__ = [
    "ball_query",
    "furthest_point_sample",
    "knn",
    "packed_furthest_point_sample",
    "packed_knn",
    "serialize",
    "three_nn",
]
