"""Text for the terminal. Names come from files, so none of it may act as a control code."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """The text with control codes, direction marks and undecodable bytes escaped as in Python."""
    return "".join(map(_printable_character, text))


def _printable_character(character: str) -> str:
    if character.isprintable():
        return character
    return ascii(character).strip("'")


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Indented lines with the cells in aligned columns."""
    printable_rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*printable_rows, strict=True)]

    lines = []
    for row in printable_rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  " + "  ".join(cells).rstrip())
    return "\n".join(lines)


def counted(count: int, noun: str) -> str:
    """The count with its noun, as in "1 file" and "2,000 files"."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"
