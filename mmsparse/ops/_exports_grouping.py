from .assign_score_withk import assign_score_withk
from .group_points import gather_points, grouping_operation, three_interpolate
from .query_and_group import QueryAndGroup
from .vector_attention import gather_rows, vector_aggregate, vector_subtract

__all__ = [
    "QueryAndGroup",
    "assign_score_withk",
    "gather_points",
    "gather_rows",
    "grouping_operation",
    "three_interpolate",
    "vector_aggregate",
    "vector_subtract",
]
