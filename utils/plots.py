"""The report's plots, as Vega-Lite specifications. Each function returns a list of one plot, or of
none without rows. A row may have a `tip` (a tooltip) and a `link` to its items."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Rows = Sequence[Mapping[str, Any]]
Spec = dict[str, Any]
VERDICTS = ("correct", "cannot answer", "wrong", "unparsed")
PARTLY_CORRECT, UNFINISHED = "partly correct", "unfinished"
# Verdicts have colours that no checkpoint has. page.css gives the items' marks the same ones.
_VERDICT_COLORS = ("#007F73", "#BBBBBB", "#CC3311", "#882255")
_FURTHER_VERDICT_COLORS = {PARTLY_CORRECT: "#99D8C9", UNFINISHED: "#3D2B1F"}
_OTHER_VERDICT_COLOR = "#666666"
_RUN = {"field": "run", "type": "nominal", "sort": None}
_WIDTH = 280


@dataclass(frozen=True)
class Link:
    """The items that the report shows when a mark is clicked."""

    run: str | None = None  # the run's full name
    groups: Mapping[str, str] = field(default_factory=dict)
    verdict: str | None = None
    item: str | None = None  # the item's id
    score: str | None = None  # only the items behind this score; by default, the figure's own
    rival: str | None = None  # a second run
    comparison: Literal["shared", "scores"] | None = None  # both runs have the item, or differ
    cause: str | None = None  # only items on which the runs lost different amounts for this cause


@dataclass(frozen=True)
class Plot:
    title: str
    rows: Rows
    spec: Spec
    run: str | None = None  # a plot of one run is shown when that run is chosen
    label_links: Mapping[str, Link] = field(default_factory=dict)  # for the labels on its axes
    has_many_marks: bool = False  # too many for the keyboard to stop at each


def _make_plot(title: str, rows: Rows, spec: Spec, **fields: Any) -> list[Plot]:
    """Returns a list of one plot, or an empty list if there are no rows."""
    return [Plot(title, rows, spec, **fields)] if rows else []


def _drop_null_values(rows: Rows) -> Rows:
    return [row for row in rows if row["value"] is not None]


def _encode_number(
    name: str, title: str | None = None, *, percent: bool = False, **overrides: Any
) -> Spec:
    """Returns the Vega-Lite encoding of a numeric field."""
    axis = {"tickCount": 5} | ({"format": "~%"} if percent else {})
    return {"field": name, "type": "quantitative", "title": title or name, "axis": axis} | overrides


def _encode_label(name: str, **overrides: Any) -> Spec:
    """Returns the Vega-Lite encoding of a categorical field."""
    return {"field": name, "type": "nominal", "sort": None, "title": None} | overrides


def interval_row(
    label: str, kind: str, value: float | None, interval: Sequence[float] | None
) -> dict[str, Any]:
    """Builds a row for `intervals`. Rows of one `kind` share a colour and a legend entry."""
    low, high = interval or (None, None)
    return {"label": label, "run": kind, "value": value, "low": low, "high": high}


def intervals(title: str, rows: Rows, axis: str, bounds: tuple[float, float]) -> list[Plot]:
    """Plots points with their intervals, from rows that `interval_row` built."""
    ends = zip(("domainMin", "domainMax"), bounds, strict=True)
    scale, percent = {end: x for end, x in ends if math.isfinite(x)}, bounds == (0, 1)
    layers = [
        {
            "mark": {"type": "rule", "size": 2},
            "encoding": {
                "x": _encode_number("low", axis, percent=percent),
                "x2": {"field": "high"},
            },
        },
        {
            "mark": {"type": "point", "filled": True, "size": 80, "opacity": 1},
            "encoding": {"x": _encode_number("value", axis, percent=percent, scale=scale)},
        },
    ]
    color = _RUN | {"legend": {"direction": "horizontal"}}
    encoding = {"y": _encode_label("label"), "color": color}
    size = {"width": _WIDTH, "height": {"step": 20 if len(rows) < 12 else 14}}
    spec = size | {"encoding": encoding, "layer": layers}
    return _make_plot(title, _drop_null_values(rows), spec)


def curves(
    title: str, rows: Rows, axis: str, *, percent: bool, x: str = "training step"
) -> list[Plot]:
    """Plots lines with error bands, from rows of run (the series), step, value, low and high. A
    row's optional `note` is written above its point."""
    y = _encode_number("value", axis, percent=percent, scale={"zero": False})
    y["axis"] |= {"tickCount": 4}
    layers = [
        {
            "mark": {"type": "area", "opacity": 0.18},
            "encoding": {"y": y | {"field": "low"}, "y2": {"field": "high"}},
        },
        {"mark": "line", "encoding": {"y": y}},
        {"mark": {"type": "circle", "size": 45, "opacity": 1}, "encoding": {"y": y}},
    ]
    if any("note" in row for row in rows):
        mark = {"type": "text", "dy": -9, "fontSize": 9}
        text = {"y": y, "text": {"field": "note"}, "color": {"value": "#778"}}
        layers.append({"mark": mark, "encoding": text})
    step = _encode_number("step", x, scale={"zero": False, "nice": False, "padding": 8})
    whole_numbers_only = "datum.value % 1 ? '' : datum.label"
    step["axis"] |= {"tickCount": 4, "format": ",~f", "labelExpr": whole_numbers_only}
    legend = {"symbolOpacity": 1} if len({row["run"] for row in rows}) > 1 else None
    color = _RUN | {"legend": legend}
    spec = {"width": 230, "height": 95, "encoding": {"x": step, "color": color}, "layer": layers}
    return _make_plot(title, _drop_null_values(rows), spec)


def bars(title: str, rows: Rows, axis: str, *, percent: bool = False) -> list[Plot]:
    """Plots horizontal bars from rows of label, run and value, with the runs side by side."""
    x = _encode_number("value", axis, percent=percent)
    encoding = {"y": _encode_label("label"), "yOffset": _RUN, "x": x, "color": _RUN}
    spec = {"width": _WIDTH, "height": {"step": 9}, "mark": "bar", "encoding": encoding}
    return _make_plot(title, _drop_null_values(rows), spec, label_links=_link_labels(rows))


def _link_labels(rows: Rows, run: str | None = None) -> dict[str, Link]:
    """Maps each row's label to a link to that label's groups of items."""
    return {row["label"]: Link(run, row["link"].groups) for row in rows if "link" in row}


def plot_verdict_shares(
    title: str, rows: Rows, run: str | None = None, verdicts: Sequence[str] = VERDICTS
) -> list[Plot]:
    """Plots stacked bars of each verdict's share, from rows of label, verdict and count. `verdicts`
    are a benchmark's words for the usual four. Any other verdict is listed only if it occurs."""
    by_verdict = dict(zip(verdicts, _VERDICT_COLORS, strict=True))
    for verdict in sorted({row["verdict"] for row in rows} - by_verdict.keys()):
        by_verdict[verdict] = _FURTHER_VERDICT_COLORS.get(verdict, _OTHER_VERDICT_COLOR)
    verdicts = list(by_verdict)
    colors = {"domain": verdicts, "range": list(by_verdict.values())}
    encoding = {
        "y": _encode_label("label"),
        "x": _encode_number("count", "share of items", percent=True, stack="normalize"),
        "color": _encode_label("verdict", scale=colors, legend={"direction": "horizontal"}),
        "order": {"field": "order", "type": "quantitative"},
    }
    ordered = [{**row, "order": verdicts.index(row["verdict"])} for row in rows]
    spec = {"width": _WIDTH, "height": {"step": 18}, "mark": "bar", "encoding": encoding}
    return _make_plot(title, ordered, spec, run=run, label_links=_link_labels(rows, run))


def scatter(
    title: str,
    rows: Rows,
    x: str,
    y: str,
    *,
    log_x: bool = False,
    percent: bool = False,
    facet: str = "",
    run: str | None = None,
    from_zero: bool = True,
) -> list[Plot]:
    """Plots points from rows of run, x and y. `x` and `y` are the titles of the axes."""
    top = max([1, *(row["y"] or 0 for row in rows)])
    x_scale = {"type": "log"} if log_x else {"zero": from_zero}
    encoding = {
        "x": _encode_number("x", x, scale=x_scale, axis={"tickCount": 2 if facet else 5}),
        "y": _encode_number(
            "y", y, percent=percent, scale={"domainMax": top} if from_zero else {"zero": False}
        ),
        "color": _RUN,
    } | ({"facet": _encode_label(facet, columns=3)} if facet else {})
    size = {"width": 120, "height": 120} if facet else {"width": _WIDTH + 60, "height": 200}
    mark = {"type": "circle", "size": 70 if len(rows) < 100 else 25, "opacity": 0.7}
    spec = size | {"mark": mark, "encoding": encoding}
    return _make_plot(title, rows, spec, run=run, has_many_marks=True)


def heat_map(
    title: str, rows: Rows, x: str, y: str, *, measure: str = "score", run: str | None = None
) -> list[Plot]:
    """Plots a heat map from rows of the labels named `x` and `y`, value (0 to 1) and n."""
    legend = {"title": measure, "format": "~%", "direction": "horizontal", "gradientLength": 160}
    scale = {"domain": [0, 1], "range": ["#F0FAF8", _VERDICT_COLORS[0]]}
    shade = {"field": "value", "type": "quantitative", "scale": scale, "legend": legend}
    text_color = {"condition": {"test": "datum.value > 0.8", "value": "white"}, "value": "black"}
    layers = [
        {"mark": "rect", "encoding": {"color": shade}},
        *(
            {
                "mark": {"type": "text", "dy": shift, "fontSize": size},
                "encoding": {"text": {"field": name}, "color": text_color},
            }
            for name, shift, size in (("share", -5, 12), ("size", 7, 9))
        ),
    ]
    gaps = {"paddingInner": 0.12}  # these leave room for the outline of the keyboard's focus
    x_axis = _encode_label(x, title=x, axis={"labelAngle": -30}, scale=gaps)
    axes = {"x": x_axis, "y": _encode_label(y, title=y, scale=gaps)}
    cells = [
        {**row, "share": f"{row['value']:.0%}", "size": f"n = {row['n']:,}"}
        for row in _drop_null_values(rows)
    ]
    size = {"width": {"step": 54}, "height": {"step": 36}}
    return _make_plot(title, cells, size | {"encoding": axes, "layer": layers}, run=run)
