"""Reading the text of another project's config, without running it."""

import ast
from typing import Any

MAX_CONFIG_LENGTH = 1_000_000  # real ones have about 15,000 characters


def read_config(text: str) -> dict[str, Any]:
    """The top-level values of a config's text, which is parsed and never run."""
    values: dict[str, Any] = {}
    try:
        if len(text) > MAX_CONFIG_LENGTH:
            raise ValueError(f"it is past the limit of {MAX_CONFIG_LENGTH:,} characters")
        for statement in ast.parse(text).body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    values[name] = _value(value, values)
    except (MemoryError, RecursionError, SyntaxError, ValueError) as error:
        raise ValueError(
            f"its stored config cannot be read ({error}). If you know that the two configs agree,"
            " save its state_dict alone and convert that"
        ) from error
    return values


def _value(node: ast.expr, known: dict[str, Any]) -> Any:
    """Whatever would have to be computed is kept as its text."""
    match node:
        case ast.Name(id=name) if name in known:
            return known[name]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item, known) for item in items]
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return {keyword.arg: _value(keyword.value, known) for keyword in keywords}
        case ast.Dict(keys=keys, values=items):
            pairs = zip(keys, items, strict=True)
            return {k.value: _value(v, known) for k, v in pairs if isinstance(k, ast.Constant)}
    try:
        return ast.literal_eval(node)
    except (TypeError, ValueError):
        return ast.unparse(node)
