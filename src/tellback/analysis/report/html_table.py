"""A table as the report's template draws it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tellback.utils.render import latex
from tellback.utils.render.cells import Heading
from tellback.utils.render.tables import (
    Block,
    Table,
    group_into_blocks,
    has_blocks,
    list_headings,
    list_legend_and_footnotes,
    table_to_csv,
)


@dataclass(frozen=True)
class HtmlTable:
    """A table as the template draws it, with links and with text for its copy buttons."""

    table: Table
    links: Mapping[tuple[int, int], str] = field(default_factory=dict)  # by row and column
    copied_title: str = ""  # a fuller title for the CSV and LaTeX copies

    @property
    def headings(self) -> list[Heading]:
        return list_headings(self.table)

    @property
    def blocks(self) -> list[Block]:
        """The table's column groups, such as one for each benchmark, or none if it is flat."""
        return group_into_blocks(self.table) if has_blocks(self.table) else []

    @property
    def footer_lines(self) -> list[str]:
        return list_legend_and_footnotes(self.table)

    @property
    def csv(self) -> str:
        return table_to_csv(self._table_to_copy)

    @property
    def latex(self) -> str:
        return "\n".join(latex.render_floats(self._table_to_copy))

    @property
    def _table_to_copy(self) -> Table:
        """The table with the title that its CSV and LaTeX copies get."""
        return self.table | {"title": self.copied_title or self.table["title"]}
