"""The report's plots: Vega-Lite, drawn to SVG with no browser or network."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Rows = Sequence[dict[str, Any]]
# Okabe and Ito's colours, which people with colour blindness can tell apart.
_COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000"]
_VERDICTS = {
    "correct": "#0072B2",
    "cannot answer": "#BBBBBB",
    "wrong": "#D55E00",
    "unparsed": "#000000",
}
_CONFIG = {
    "view": {"stroke": None},
    "font": "Helvetica, Arial, sans-serif",
    "axis": {"labelFontSize": 11, "titleFontSize": 11, "titleFontWeight": 400, "labelLimit": 190},
    "legend": {"orient": "bottom", "direction": "vertical", "title": None, "labelLimit": 320},
    "header": {"title": None, "labelFontSize": 11, "labelLimit": 320},
    "range": {"category": _COLORS},
}
_RUN = {"field": "run", "type": "nominal", "sort": None}
_WIDTH = 280


@dataclass(frozen=True)
class Plot:
    title: str
    source: str  # a data address; an image runs no script, whatever its labels hold


def _plot(title: str, rows: Rows, spec: dict[str, Any]) -> list[Plot]:
    import vl_convert

    if not rows:
        return []
    values = [{key: _drawable(value) for key, value in row.items()} for row in rows]
    whole = {"data": {"values": values}, "config": _CONFIG} | spec
    svg = vl_convert.vegalite_to_svg(whole, allowed_base_urls=[])
    return [Plot(title, "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode())]


def _drawable(value: Any) -> Any:
    """The renderer aborts the whole process on a character that XML forbids."""
    if not isinstance(value, str):
        return value
    return "".join(c if c.isprintable() else "\ufffd" for c in value[:200])


def _number(name: str, title: str | None = None, **more: Any) -> dict[str, Any]:
    return {"field": name, "type": "quantitative", "title": title or name} | more


def _label(name: str, **more: Any) -> dict[str, Any]:
    return {"field": name, "type": "nominal", "sort": None, "title": None} | more


def interval_row(
    label: str, run: str, value: float | None, interval: Sequence[float] | None
) -> dict[str, Any]:
    low, high = interval or (None, None)
    return {"label": label, "run": run, "value": value, "low": low, "high": high}


def intervals(title: str, rows: Rows, axis: str, bounds: tuple[float, float]) -> list[Plot]:
    """Rows of label, run, value, low and high. A control has no interval and no run."""
    ends = zip(("domainMin", "domainMax"), bounds, strict=True)
    scale = {end: bound for end, bound in ends if math.isfinite(bound)}
    layers = [
        {
            "mark": {"type": "rule", "size": 2},
            "encoding": {"x": _number("low", axis), "x2": {"field": "high"}},
        },
        {
            "mark": {"type": "point", "filled": True, "size": 80, "opacity": 1},
            "encoding": {"x": _number("value", axis, scale=scale)},
        },
    ]
    color = _RUN | {"legend": None, "condition": {"test": "!datum.run", "value": "#888888"}}
    spec = {"width": _WIDTH, "encoding": {"y": _label("label"), "color": color}, "layer": layers}
    return _plot(title, [row for row in rows if row["value"] is not None], spec)


def bars(title: str, rows: Rows, axis: str) -> list[Plot]:
    """Rows of label, run and value, with the runs side by side."""
    encoding = {"y": _label("label"), "yOffset": _RUN, "x": _number("value", axis), "color": _RUN}
    spec = {"width": _WIDTH, "height": {"step": 12}, "mark": "bar", "encoding": encoding}
    return _plot(title, [row for row in rows if row["value"] is not None], spec)


def verdict_shares(title: str, rows: Rows) -> list[Plot]:
    """Rows of label, verdict and count."""
    colors = {"domain": list(_VERDICTS), "range": list(_VERDICTS.values())}
    encoding = {
        "y": _label("label"),
        "x": _number("count", "share of questions", stack="normalize"),
        "color": _label("verdict", scale=colors, legend={"direction": "horizontal"}),
        "order": _number("order"),
    }
    ordered = [row | {"order": list(_VERDICTS).index(row["verdict"])} for row in rows]
    return _plot(title, ordered, {"width": _WIDTH, "mark": "bar", "encoding": encoding})


def scatter(
    title: str, rows: Rows, x: str, y: str, *, log_x: bool = False, facet: str = ""
) -> list[Plot]:
    """Rows of run, x and y."""
    encoding = {
        "x": _number(
            "x", x, scale={"type": "log"} if log_x else {}, axis={"tickCount": 2 if facet else 5}
        ),
        "y": _number("y", y, scale={"domainMax": max([1, *(row["y"] or 0 for row in rows)])}),
        "color": _RUN,
    } | ({"facet": _label(facet, columns=3)} if facet else {})
    size = {"width": 120, "height": 120} if facet else {"width": _WIDTH + 60, "height": 200}
    mark = {"type": "circle", "size": 70 if len(rows) < 100 else 25, "opacity": 0.7}
    return _plot(title, rows, size | {"mark": mark, "encoding": encoding})


def heat_map(title: str, rows: Rows, x: str, y: str) -> list[Plot]:
    """Rows of the two named labels, and a value from 0 to 1."""
    shade = _number("value", scale={"domain": [0, 1], "scheme": "blues"}, legend=None)
    ink = {"condition": {"test": "datum.value > 0.55", "value": "white"}, "value": "black"}
    layers = [
        {"mark": "rect", "encoding": {"color": shade}},
        {"mark": "text", "encoding": {"text": _number("value", format=".2f"), "color": ink}},
    ]
    axes = {"x": _label(x, axis={"labelAngle": -30}), "y": _label(y)}
    return _plot(
        title, rows, {"width": _WIDTH, "height": {"step": 26}, "encoding": axes, "layer": layers}
    )
