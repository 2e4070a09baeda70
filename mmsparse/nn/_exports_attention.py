from .stratified import StratifiedAttention

__all__ = ["StratifiedAttention"]
