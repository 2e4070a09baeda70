"""Tables for the terminal."""

Table = list[list[str | float | None]]  # the first row is the header


def format_table(table: Table) -> str:
    """Aligns the columns: the first to the left, the others to the right."""
    cells = [
        ["-" if c is None else f"{c:.2f}" if isinstance(c, float) else c for c in row]
        for row in table
    ]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, rest, widths)]).rstrip()
        for name, *rest in cells
    )
