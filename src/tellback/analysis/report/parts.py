"""Figures and tables as the template shows them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

from markupsafe import Markup

from tellback.analysis.report.addresses import items_address
from tellback.analysis.report.svg import to_svg
from tellback.utils.plots import Link, Plot
from tellback.utils.render.tables import Table, latex_float, to_csv


@dataclass(frozen=True)
class Figure:
    name: str  # of its file
    svg: Markup

    @classmethod
    def of(cls, plot: Plot, subtitle: str, section: str) -> "Figure":
        name = " ".join(filter(None, [section, plot.title, plot.run]))
        return cls(name, Markup(to_svg(plot, subtitle, partial(items_address, section))))


@dataclass(frozen=True)
class ShownTable:
    table: Table
    links: Mapping[str, str]  # an address for the first cell of a row

    @classmethod
    def of(
        cls, table: Table, section: str, run: str, groups: Mapping[str, Collection[str]]
    ) -> "ShownTable":
        """Where the rows are the labels of a group, each leads to its items."""
        group = table["columns"][0]
        labels = [row[0] for row in table["rows"] if row[0] in groups.get(group, ())]
        return cls(
            table, {label: items_address(section, Link(run, {group: label})) for label in labels}
        )

    @property
    def csv(self) -> str:
        return to_csv([self.table["columns"], *self.table["rows"]])

    @property
    def latex(self) -> str:
        return latex_float(self.table)
