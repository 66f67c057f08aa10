"""Reports that print well in a terminal and in a notebook."""

from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def __str__(self) -> str:
        cells = [[str(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        return "\n" + "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

    def html(self) -> str:
        def line(row: Sequence[Any], tag: str) -> str:
            cells = "".join(f'<{tag} style="text-align: left">{escape(str(cell))}</{tag}>' for cell in row)
            return f"<tr>{cells}</tr>"

        return f"<table>{line(self.header, 'th')}{''.join(line(row, 'td') for row in self.rows)}</table>"


class Printable:
    def blocks(self) -> Sequence[str | Table]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(map(str, self.blocks()))

    def _repr_html_(self) -> str:
        return "".join(x.html() if isinstance(x, Table) else f"<p>{escape(x)}</p>" for x in self.blocks())
