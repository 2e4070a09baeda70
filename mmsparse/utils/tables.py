"""Tables for the terminal."""

Cell = str | int | float | None
Table = list[list[Cell]]  # the first row is the header


def format_table(table: Table, width: float = float("inf")) -> str:
    """Aligns the first column to the left, and the others to the right.

    Columns past `width` characters go on in another table below.
    """
    names, *columns = zip(*([_text(cell) for cell in row] for row in table), strict=True)
    longest = max(map(len, names))
    first = [name.ljust(longest) for name in names]
    parts = [first]
    for column in columns:
        size = max(map(len, column)) + 2
        if parts[-1] is not first and len(parts[-1][0]) + size > width:
            parts.append(first)
        parts[-1] = [line + cell.rjust(size) for line, cell in zip(parts[-1], column, strict=True)]
    return "\n\n".join("\n".join(line.rstrip() for line in part) for part in parts)


def _text(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:.2f}"
    return "-" if cell is None else f"{cell:,}" if isinstance(cell, int) else cell
