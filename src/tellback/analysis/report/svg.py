"""Renders a plot as standalone SVG with links, without a browser or network."""

import textwrap
from collections.abc import Callable, Iterable, Mapping
from html import escape
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from tellback.analysis.report.drawing import RENDERER
from tellback.utils.plots import Link, Plot

# From Okabe and Ito's and Paul Tol's schemes for colour blindness, without the verdicts' colours.
_COLORS = (
    *("#0072B2", "#E69F00", "#AA4499", "#56B4E9", "#999933", "#6666CC", "#CC79A7", "#A6761D"),
    *("#DDCC77", "#77AADD", "#FFAABB", "#BBCC33"),
)
_KIND_COLORS = {"checkpoint": "#4A5F8A", "control": "#8C8C8C"}
# Further series get hues from blue to magenta. Steps of the golden ratio never repeat one.
_FIRST_HUE, _HUE_RANGE, _GOLDEN_RATIO = 205, 115, 0.618
_CONFIG = {
    "view": {"stroke": None},
    "padding": {"left": 20, "right": 20, "top": 5, "bottom": 5},  # room for a wider fallback font
    "font": "Helvetica, Arial, sans-serif",
    "title": {"anchor": "start", "fontSize": 13, "subtitleFontSize": 11},
    "axis": {"labelFontSize": 11, "titleFontSize": 11, "titleFontWeight": 400, "labelLimit": 220},
    "legend": {"orient": "bottom", "direction": "vertical", "title": None, "labelLimit": 320},
    "header": {"title": None, "labelFontSize": 11, "labelLimit": 320},
}
_NAMESPACE = "http://www.w3.org/2000/svg"
_ROW_PREFIX = "row "
_TITLE_WIDTH = 56
UrlBuilder = Callable[[Link], str]


class Palette:
    """Gives each series, such as a checkpoint or a control, one colour in the whole report."""

    def __init__(self, first_series: Iterable[str] = ()) -> None:
        """`first_series` get the colours that are easiest to tell apart."""
        self._colours: dict[str, str] = {}
        self._aliases: dict[str, str] = {}
        for name in first_series:
            self.get_colour(name)

    def add_alias(self, alias: str, name: str) -> None:
        self._aliases[alias] = name

    def get_colour(self, name: str) -> str:
        """Returns a series' colour. A new series gets a colour that no other has."""
        name, count = self._aliases.get(name, name), len(self._colours)
        if colour := _KIND_COLORS.get(name) or self._colours.get(name):
            return colour
        if count < len(_COLORS):
            self._colours[name] = _COLORS[count]
        else:
            hue = _FIRST_HUE + _HUE_RANGE * (count * _GOLDEN_RATIO % 1)
            self._colours[name] = f"hsl({hue:.1f}, 55%, {45 + 10 * (count % 3)}%)"
        return self._colours[name]


def render_plot(plot: Plot, subtitle: str, build_url: UrlBuilder, palette: Palette) -> str:
    """Renders a plot as SVG with tooltips and links."""
    # Vega writes a mark's description into the SVG, which lets us find the mark's row.
    values = [
        {key: _sanitize(value) for key, value in row.items() if key not in ("link", "tip")}
        | {"origin": f"{_ROW_PREFIX}{index}"}
        for index, row in enumerate(plot.rows)
    ]
    spec = _tag_marks(_assign_colours(plot, palette)) | {
        "data": {"values": values},
        "title": {"text": _wrap_title(plot.title), "subtitle": _wrap_title(subtitle)},
        "config": _CONFIG,
    }
    if (svg := RENDERER.render_svg(spec)) is None:
        return f"<p>{escape(_sanitize(plot.title))}: this figure could not be drawn.</p>"
    root = ElementTree.fromstring(svg.replace(f' xmlns="{_NAMESPACE}"', "", 1))
    for parent in list(root.iter()):
        parent[:] = [_add_tooltip_and_link(child, parent, plot, build_url) for child in parent]
    # A heat map's cell is three marks with one link, and the keyboard should stop there once.
    tab_stops = set[str | None]()
    for anchor in root.iter("a"):
        if plot.has_many_marks or anchor.get("href") in tab_stops:
            anchor.set("tabindex", "-1")
        tab_stops.add(anchor.get("href"))
    root.attrib |= {"xmlns": _NAMESPACE, "role": "group", "aria-label": _sanitize(plot.title)}
    return ElementTree.tostring(root, encoding="unicode")


def _assign_colours(plot: Plot, palette: Palette) -> dict[str, Any]:
    """Returns the plot's spec with the palette's colour for each series."""
    colour = plot.spec.get("encoding", {}).get("color", {})
    if colour.get("field") != "run":
        return plot.spec
    names = list(dict.fromkeys(row["run"] for row in plot.rows))
    scale = {
        "domain": list(map(_sanitize, names)),
        "range": list(map(palette.get_colour, names)),
    }
    return plot.spec | {"encoding": plot.spec["encoding"] | {"color": colour | {"scale": scale}}}


def _tag_marks(spec: dict[str, Any]) -> dict[str, Any]:
    """Returns the spec with each mark described by the index of its data row."""
    if "layer" in spec:
        return spec | {"layer": list(map(_tag_marks, spec["layer"]))}
    kind = spec["mark"] if isinstance(spec["mark"], str) else spec["mark"]["type"]
    if kind in ("line", "area"):  # one mark for many rows
        return spec
    return spec | {"encoding": spec["encoding"] | {"description": {"field": "origin"}}}


def _add_tooltip_and_link(
    element: Element, parent: Element, plot: Plot, build_url: UrlBuilder
) -> Element:
    """Adds its row's tooltip to an SVG element, and returns it wrapped in a link if it has one."""
    link, origin = None, element.get("aria-label", "")
    if origin.startswith(_ROW_PREFIX) and origin.removeprefix(_ROW_PREFIX).isdecimal():
        row = plot.rows[int(origin.removeprefix(_ROW_PREFIX))]
        link = row.get("link")
        for name in ("aria-label", "role", "aria-roledescription"):
            element.attrib.pop(name, None)
        if "tip" in row:
            SubElement(element, "title").text = _sanitize(row["tip"])
    elif "role-axis-label" in parent.get("class", ""):
        link = _find_label_link(element.text or "", plot.label_links)
    if link is None:
        return element
    anchor = Element("a", {"href": build_url(link), "pointer-events": "all"})
    anchor.append(element)
    return anchor


def _find_label_link(shown: str, links: Mapping[str, Link]) -> Link | None:
    """Returns the link of an axis label, including a long label that the axis truncated."""
    start = shown.removesuffix("…")
    matches = [link for label, link in links.items() if start != shown and label.startswith(start)]
    return links.get(shown) or (matches[0] if len(matches) == 1 else None)


def _wrap_title(text: str) -> list[str]:
    return textwrap.wrap(_sanitize(text), _TITLE_WIDTH)


def _sanitize(value: Any) -> Any:
    """Truncates a string and replaces its unprintable characters, which abort the renderer."""
    if not isinstance(value, str):
        return value
    return "".join(c if c.isprintable() else "\ufffd" for c in value[:200])
