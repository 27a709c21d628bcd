"""A plot as SVG that stands alone, drawn with no browser or network. Its labels stay text."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from html import escape
from itertools import cycle
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from tellback.analysis.report.drawing import RENDERER
from tellback.utils.plots import Link, Plot

# After Okabe and Ito, for people with colour blindness. Olive replaces black, for dark mode.
# The others are from Paul Tol's schemes.
_COLORS = (
    *("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999933"),
    *("#AA4499", "#44AA99", "#CC3311", "#6666CC", "#DDCC77", "#A6761D", "#888888"),
)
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
_ROW = "row "
_TITLE_LINE = 56
Address = Callable[[Link], str]


def to_svg(plot: Plot, subtitle: str, address: Address, checkpoints: Sequence[str]) -> str:
    """`checkpoints` are the labels of those that keep one colour throughout the page."""
    # Vega writes a mark's description into the SVG, which lets us find the mark's row.
    values = [
        {key: _drawable(value) for key, value in row.items() if key not in ("link", "tip")}
        | {"origin": f"{_ROW}{index}"}
        for index, row in enumerate(plot.rows)
    ]
    spec = _with_origins(_coloured(plot, checkpoints)) | {
        "data": {"values": values},
        "title": {"text": _lines(plot.title), "subtitle": _lines(subtitle)},
        "config": _CONFIG,
    }
    if (drawn := RENDERER.svg(spec)) is None:
        return f"<p>{escape(_drawable(plot.title))}: this figure could not be drawn.</p>"
    root = ElementTree.fromstring(drawn.replace(f' xmlns="{_NAMESPACE}"', "", 1))
    for parent in list(root.iter()):
        parent[:] = [_annotated(child, parent, plot, address) for child in parent]
    # A heat map's cell is three marks with one link, and the keyboard should stop there once.
    stops = set[str | None]()
    for anchor in root.iter("a"):
        if plot.has_many_marks or anchor.get("href") in stops:
            anchor.set("tabindex", "-1")
        stops.add(anchor.get("href"))
    root.attrib |= {"xmlns": _NAMESPACE, "role": "group", "aria-label": _drawable(plot.title)}
    return ElementTree.tostring(root, encoding="unicode")


def _coloured(plot: Plot, checkpoints: Sequence[str]) -> dict[str, Any]:
    """Any other series, such as a control, takes a colour from the far end of the palette."""
    colour = plot.spec.get("encoding", {}).get("color", {})
    if colour.get("field") != "run":
        return plot.spec
    fixed, spare = dict(zip(checkpoints, cycle(_COLORS))), cycle(reversed(_COLORS))
    names = list(dict.fromkeys(row["run"] for row in plot.rows))
    scale = {
        "domain": list(map(_drawable, names)),
        "range": [fixed.get(n) or next(spare) for n in names],
    }
    return plot.spec | {"encoding": plot.spec["encoding"] | {"color": colour | {"scale": scale}}}


def _with_origins(spec: dict[str, Any]) -> dict[str, Any]:
    if "layer" in spec:
        return spec | {"layer": list(map(_with_origins, spec["layer"]))}
    kind = spec["mark"] if isinstance(spec["mark"], str) else spec["mark"]["type"]
    if kind in ("line", "area"):  # one mark for many rows
        return spec
    return spec | {"encoding": spec["encoding"] | {"description": {"field": "origin"}}}


def _annotated(element: Element, parent: Element, plot: Plot, address: Address) -> Element:
    link, origin = None, element.get("aria-label", "")
    if origin.startswith(_ROW) and origin.removeprefix(_ROW).isdecimal():
        row = plot.rows[int(origin.removeprefix(_ROW))]
        link = row.get("link")
        for name in ("aria-label", "role", "aria-roledescription"):
            element.attrib.pop(name, None)
        if "tip" in row:
            SubElement(element, "title").text = _drawable(row["tip"])
    elif "role-axis-label" in parent.get("class", ""):
        link = _link_of(element.text or "", plot.label_links)
    if link is None:
        return element
    anchor = Element("a", {"href": address(link), "pointer-events": "all"})
    anchor.append(element)
    return anchor


def _link_of(shown: str, links: Mapping[str, Link]) -> Link | None:
    """Also matches a long label that the axis cut short."""
    start = shown.removesuffix("…")
    fitting = [link for label, link in links.items() if start != shown and label.startswith(start)]
    return links.get(shown) or (fitting[0] if len(fitting) == 1 else None)


def _lines(text: str) -> list[str]:
    return textwrap.wrap(_drawable(text), _TITLE_LINE)


def _drawable(value: Any) -> Any:
    """The renderer aborts the whole process on a character that XML forbids."""
    if not isinstance(value, str):
        return value
    return "".join(c if c.isprintable() else "\ufffd" for c in value[:200])
