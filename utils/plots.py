"""The report's plots, as Vega-Lite specifications. Each function gives none if it has no rows.

A row may have a `tip`, which shows under the pointer, and a `link` to the items behind it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Rows = Sequence[Mapping[str, Any]]
Spec = dict[str, Any]
VERDICTS = ("correct", "cannot answer", "wrong", "unparsed")
_VERDICT_COLORS = ("#0072B2", "#BBBBBB", "#D55E00", "#CC79A7", "#555555")
_RUN = {"field": "run", "type": "nominal", "sort": None}
_WIDTH = 280


@dataclass(frozen=True)
class Link:
    """The items that a mark stands for."""

    run: str | None = None  # its full name
    groups: Mapping[str, str] = field(default_factory=dict)
    verdict: str | None = None
    item: str | None = None  # its id
    rival: str | None = None  # the items are then those on which its verdict is another
    rival_verdict: str | None = None


@dataclass(frozen=True)
class Plot:
    title: str
    rows: Rows
    spec: Spec
    run: str | None = None  # a plot of one run is shown when that run is chosen
    label_links: Mapping[str, Link] = field(default_factory=dict)  # for the labels on its axes
    has_many_marks: bool = False  # too many for the keyboard to stop at each


def _plot(title: str, rows: Rows, spec: Spec, **more: Any) -> list[Plot]:
    return [Plot(title, rows, spec, **more)] if rows else []


def _valued(rows: Rows) -> Rows:
    return [row for row in rows if row["value"] is not None]


def _number(name: str, title: str | None = None, *, percent: bool = False, **more: Any) -> Spec:
    axis = {"tickCount": 5} | ({"format": "~%"} if percent else {})
    return {"field": name, "type": "quantitative", "title": title or name, "axis": axis} | more


def _label(name: str, **more: Any) -> Spec:
    return {"field": name, "type": "nominal", "sort": None, "title": None} | more


def interval_row(
    label: str, kind: str, value: float | None, interval: Sequence[float] | None
) -> dict[str, Any]:
    """A value with its interval. Rows of one `kind` share a colour and a line of the legend."""
    low, high = interval or (None, None)
    return {"label": label, "run": kind, "value": value, "low": low, "high": high}


def intervals(title: str, rows: Rows, axis: str, bounds: tuple[float, float]) -> list[Plot]:
    """Rows from `interval_row`, coloured by their kind."""
    ends = zip(("domainMin", "domainMax"), bounds, strict=True)
    scale, percent = {end: x for end, x in ends if math.isfinite(x)}, bounds == (0, 1)
    layers = [
        {
            "mark": {"type": "rule", "size": 2},
            "encoding": {"x": _number("low", axis, percent=percent), "x2": {"field": "high"}},
        },
        {
            "mark": {"type": "point", "filled": True, "size": 80, "opacity": 1},
            "encoding": {"x": _number("value", axis, percent=percent, scale=scale)},
        },
    ]
    encoding = {"y": _label("label"), "color": _RUN | {"legend": {"direction": "horizontal"}}}
    size = {"width": _WIDTH, "height": {"step": 20 if len(rows) < 12 else 14}}
    return _plot(title, _valued(rows), size | {"encoding": encoding, "layer": layers})


def curves(
    title: str, rows: Rows, axis: str, *, percent: bool, x: str = "training step"
) -> list[Plot]:
    """Rows of run (the name of a series), step, value, low and high. `x` says what a step is."""
    y = _number("value", axis, percent=percent, scale={"zero": False})
    y["axis"] |= {"tickCount": 4}
    layers = [
        {
            "mark": {"type": "area", "opacity": 0.18},
            "encoding": {"y": y | {"field": "low"}, "y2": {"field": "high"}},
        },
        {"mark": "line", "encoding": {"y": y}},
        {"mark": {"type": "circle", "size": 45, "opacity": 1}, "encoding": {"y": y}},
    ]
    step = _number("step", x, scale={"zero": False, "nice": False, "padding": 8})
    step["axis"] |= {
        "tickCount": 4,
        "format": ",~f",
        "labelExpr": "datum.value % 1 ? '' : datum.label",
    }
    color = _RUN | ({} if len({row["run"] for row in rows}) > 1 else {"legend": None})
    spec = {"width": 230, "height": 95, "encoding": {"x": step, "color": color}, "layer": layers}
    return _plot(title, _valued(rows), spec)


def bars(title: str, rows: Rows, axis: str, *, percent: bool = False) -> list[Plot]:
    """Rows of label, run and value, with the runs side by side."""
    x = _number("value", axis, percent=percent)
    encoding = {"y": _label("label"), "yOffset": _RUN, "x": x, "color": _RUN}
    spec = {"width": _WIDTH, "height": {"step": 9}, "mark": "bar", "encoding": encoding}
    return _plot(title, _valued(rows), spec, label_links=_label_links(rows))


def _label_links(rows: Rows, run: str | None = None) -> dict[str, Link]:
    return {row["label"]: Link(run, row["link"].groups) for row in rows if "link" in row}


def verdict_shares(
    title: str, rows: Rows, run: str | None = None, verdicts: Sequence[str] = VERDICTS
) -> list[Plot]:
    """Rows of label, verdict and count. `verdicts` are a benchmark's words for the usual four,
    and may add a fifth."""
    colors = {"domain": list(verdicts), "range": list(_VERDICT_COLORS[: len(verdicts)])}
    encoding = {
        "y": _label("label"),
        "x": _number("count", "share of items", percent=True, stack="normalize"),
        "color": _label("verdict", scale=colors, legend={"direction": "horizontal"}),
        "order": {"field": "order", "type": "quantitative"},
    }
    ordered = [{**row, "order": verdicts.index(row["verdict"])} for row in rows]
    spec = {"width": _WIDTH, "height": {"step": 18}, "mark": "bar", "encoding": encoding}
    return _plot(title, ordered, spec, run=run, label_links=_label_links(rows, run))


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
    """Rows of run, x and y."""
    top = max([1, *(row["y"] or 0 for row in rows)])
    x_scale = {"type": "log"} if log_x else {"zero": from_zero}
    encoding = {
        "x": _number("x", x, scale=x_scale, axis={"tickCount": 2 if facet else 5}),
        "y": _number(
            "y", y, percent=percent, scale={"domainMax": top} if from_zero else {"zero": False}
        ),
        "color": _RUN,
    } | ({"facet": _label(facet, columns=3)} if facet else {})
    size = {"width": 120, "height": 120} if facet else {"width": _WIDTH + 60, "height": 200}
    mark = {"type": "circle", "size": 70 if len(rows) < 100 else 25, "opacity": 0.7}
    return _plot(
        title, rows, size | {"mark": mark, "encoding": encoding}, run=run, has_many_marks=True
    )


def heat_map(
    title: str, rows: Rows, x: str, y: str, *, measure: str = "score", run: str | None = None
) -> list[Plot]:
    """Rows of the two named labels, a value from 0 to 1, and its n."""
    legend = {"title": measure, "format": "~%", "direction": "horizontal", "gradientLength": 160}
    scale = {"domain": [0, 1], "scheme": "blues"}
    shade = {"field": "value", "type": "quantitative", "scale": scale, "legend": legend}
    ink = {"condition": {"test": "datum.value > 0.55", "value": "white"}, "value": "black"}
    layers = [
        {"mark": "rect", "encoding": {"color": shade}},
        *(
            {
                "mark": {"type": "text", "dy": shift, "fontSize": size},
                "encoding": {"text": {"field": name}, "color": ink},
            }
            for name, shift, size in (("share", -5, 12), ("size", 7, 9))
        ),
    ]
    axes = {"x": _label(x, title=x, axis={"labelAngle": -30}), "y": _label(y, title=y)}
    cells = [
        {**row, "share": f"{row['value']:.0%}", "size": f"n = {row['n']:,}"}
        for row in _valued(rows)
    ]
    size = {"width": {"step": 50}, "height": {"step": 32}}
    return _plot(title, cells, size | {"encoding": axes, "layer": layers}, run=run)
