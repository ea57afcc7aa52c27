"""Text for the terminal. Names come from files, so none of it may act as a control code."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """The text with control codes, direction marks and undecodable bytes escaped as in Python."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def table(rows: Sequence[Sequence[str]], indent: str = "  ") -> str:
    """Rows in aligned columns."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
