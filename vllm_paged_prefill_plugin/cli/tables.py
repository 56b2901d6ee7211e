"""Markdown tables, which read well on a terminal too and can be printed a row at a time."""

from collections.abc import Iterable, Sequence


class Table:
    """A left-aligned label and right-aligned figures, in columns whose widths are known before the first row."""

    def __init__(self, headings: Sequence[str], samples: Iterable[Sequence[str]]) -> None:
        """Each column is as wide as its heading and its cells in the rows of `samples`."""
        self.headings = headings
        self.label_width, *self.widths = (max(map(len, column)) for column in zip(headings, *samples, strict=True))

    def header(self) -> str:
        rule = ["-" * self.label_width, *("-" * (width - 1) + ":" for width in self.widths)]
        return f"{self.row(*self.headings)}\n{self.row(*rule)}"

    def row(self, label: str, *figures: str) -> str:
        cells = [label.ljust(self.label_width), *map(str.rjust, figures, self.widths)]
        return f"| {' | '.join(cells)} |"


def markdown(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    table = Table(headings, rows)
    return "\n".join([table.header(), *(table.row(*row) for row in rows)])


def cell(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)
