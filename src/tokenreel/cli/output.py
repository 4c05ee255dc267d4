"""Plain tables, which read the same on a terminal and in a log."""

from collections.abc import Sequence

Cell = str | int | float | None


def table(header: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    """Columns of text are aligned left, and the others right."""
    lines = [list(header), *([_text(cell) for cell in row] for row in rows)]
    for column in range(len(header)):
        width = max(len(line[column]) for line in lines)
        align = str.ljust if rows and isinstance(rows[0][column], str) else str.rjust
        for line in lines:
            line[column] = align(line[column], width)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def _text(cell: Cell) -> str:
    if cell is None:
        return "-"
    return (
        cell if isinstance(cell, str) else f"{cell:,}" if isinstance(cell, int) else f"{cell:.4g}"
    )
