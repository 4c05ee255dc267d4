"""Plain tables, which read the same on a terminal and in a log."""

from collections.abc import Sequence

Cell = str | int | float | None


def table(header: Sequence[str], rows: Sequence[Sequence[Cell]], digits: int = 4) -> str:
    """Columns of text are aligned left, and the others right."""
    lines = [list(header), *([_text(cell, digits) for cell in row] for row in rows)]
    for column in range(len(header)):
        width = max(len(line[column]) for line in lines)
        align = str.ljust if any(isinstance(row[column], str) for row in rows) else str.rjust
        for line in lines:
            line[column] = align(line[column], width)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def _text(cell: Cell, digits: int) -> str:
    if cell is None:
        return "-"
    if isinstance(cell, str):
        return cell
    return f"{cell:,}" if isinstance(cell, int) else f"{cell:.{digits}g}"
