from .attention import pair_attention
from .pairs import PairList
from .stratified import stratified_pairs

__all__ = ["PairList", "pair_attention", "stratified_pairs"]
