"""Looking through what another project's checkpoint holds, which may be of any type."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor


def entry(record: Any, key: str) -> Any:
    """`record[key]`, or None where the file has no such dict or key."""
    return dict.get(record, key) if isinstance(record, dict) else None


def find_values(tree: Any, *keys: str) -> Iterator[Any]:
    """The values of `keys` in nested dicts and lists, the outermost first."""
    queue, seen = [tree], set()
    for node in queue:
        if isinstance(node, dict | list | tuple) and id(node) not in seen:
            seen.add(id(node))
            yield from (entry(node, key) for key in keys if entry(node, key) is not None)
            queue += node.values() if isinstance(node, dict) else node


def tensors_in(stored: Any, prefix: str = "") -> dict[str, Tensor]:
    """The tensors of a state_dict, by keys without `prefix`."""
    items = dict.items(stored) if isinstance(stored, dict) else ()
    return {str(key).removeprefix(prefix): one for key, one in items if isinstance(one, Tensor)}


def renamed(key: str, rules: Sequence[tuple[str, Any]]) -> str:
    """`key` after each (pattern, replacement) of `rules` in turn."""
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def some_keys(keys: list[str]) -> str:
    return keys[0] + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")
