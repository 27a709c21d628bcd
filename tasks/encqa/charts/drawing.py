"""Builds a chart's Vega-Lite specification, and renders it as a PNG."""

import re
from typing import Any

from tellback.tasks.encqa.charts import counts
from tellback.tasks.encqa.charts.design import NOMINAL, Design
from tellback.tasks.encqa.charts.quantities import GRID_VALUES, LEGEND_VALUES

Spec = dict[str, Any]

_INK, _PLOT_SIDE, _LARGEST_DIAMETER = "#0072B2", 260, 44
_TEXT = {"labelFontSize": 14, "titleFontSize": 14}
_CONFIG = {
    "font": "Liberation Sans",  # vl-convert carries it, so every machine draws the same
    "axis": _TEXT,
    "legend": _TEXT,
    "header": {"labelFontSize": 16, "labelFontWeight": "bold", "labelAngle": 0, "title": None},
    "view": {"stroke": "#888888"},
}


def build_spec(design: Design, rows: list[dict[str, Any]]) -> Spec:
    """Builds the Vega-Lite specification of a chart of these rows."""
    if design.encoding in NOMINAL:
        view = _build_count_view(design)
    else:
        view = _build_quantity_view(design.encoding, rows)
    encoding = view["encoding"]
    if "panel" in rows[0]:
        encoding["column"] = {"field": "panel", "type": "nominal"}
    return {"data": {"values": rows}, "config": _CONFIG, "padding": 10} | view


def _build_value_axis(field: str, values: tuple[int, ...] = GRID_VALUES) -> Spec:
    axis = {"values": [0, *values], "labelOverlap": False, "labelFlush": False}
    return {
        "field": field,
        "type": "quantitative",
        "scale": {"domain": [0, 105], "nice": False},
        "axis": axis,
    }


def _build_quantity_view(encoding: str, rows: list[dict[str, Any]]) -> Spec:
    """Builds the Vega-Lite view that shows values by position, length, area or colour."""
    dot = {"type": "circle", "size": 130, "color": _INK, "opacity": 1}
    if "P" in rows[0]:
        x, y = _build_value_axis("P", LEGEND_VALUES), _build_value_axis("Q", LEGEND_VALUES)
        axes = {"x": x, "y": y}
        return {"width": _PLOT_SIDE, "height": _PLOT_SIDE, "mark": dot, "encoding": axes}
    paired = "variable" in rows[0]
    variable = {"field": "variable", "type": "nominal", "title": None}
    step = 28 if paired else 52
    channels: Spec = {
        "x": {"field": "label", "type": "ordinal", "title": None, "axis": {"labelAngle": 0}}
    }
    view = {"width": {"step": step}, "encoding": channels}
    if encoding in ("position", "length"):
        channels["y"] = _build_value_axis("value", (50, 100) if paired else GRID_VALUES)
        if paired:
            channels["row"] = variable
        bar = {"type": "bar", "color": _INK, "width": {"band": 0.7}}
        height = _PLOT_SIDE // 2 if paired else _PLOT_SIDE
        return view | {"height": height, "mark": dot if encoding == "position" else bar}
    diameter = step - 3 if paired else _LARGEST_DIAMETER
    # A question that compares patterns names no value, so it needs no legend.
    legend: Spec = {
        "values": list(LEGEND_VALUES),
        "type": "symbol",
        "orient": "bottom",
        "direction": "horizontal",
    }
    circle = {"type": "circle", "opacity": 1, "color": _INK}
    value: Spec = {"field": "value", "type": "quantitative"}
    if encoding == "area":
        scale: Spec = {"domain": [0, 100], "range": [0, diameter**2]}
        channels["size"] = value | {"scale": scale, "legend": None if paired else legend}
    else:
        circle |= {"size": diameter**2, "stroke": "#555555", "strokeWidth": 1}
        scale = {"domain": [0, 100], "range": ["#F7FBFF", "#08204B"], "interpolate": "lab"}
        channels["color"] = value | {
            "scale": scale,
            "legend": None if paired else legend | {"symbolSize": 900},
        }
    if paired:
        channels["y"] = variable
    return view | {"height": 90, "mark": circle}


def _build_count_view(design: Design) -> Spec:
    """Builds the Vega-Lite view of scattered marks whose colour or shape is to be counted."""
    channel, styles = (
        ("shape", counts.SHAPES) if design.encoding == "shape" else ("color", counts.COLORS)
    )
    place = {"type": "quantitative", "scale": {"domain": [0, 1]}, "axis": None}
    scale = {"domain": list(styles), "range": list(styles.values())}
    diameter = 0.62 * _PLOT_SIDE / counts.compute_grid_side(design)
    return {
        "width": _PLOT_SIDE,
        "height": _PLOT_SIDE,
        "mark": {
            "type": "point",
            "filled": True,
            "opacity": 1,
            "size": round(diameter**2),
            "color": "#333333",
        },
        "encoding": {
            "x": place | {"field": "x"},
            "y": place | {"field": "y"},
            channel: {"field": "kind", "type": "nominal", "scale": scale, "legend": None},
        },
    }


def render_png(spec: Spec, longer_side: int) -> bytes:
    import vl_convert

    svg = vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])
    svg_side = max(map(float, re.findall(r' (?:width|height)="([\d.]+)"', svg[: svg.index(">")])))
    return vl_convert.svg_to_png(svg, scale=(longer_side + 0.01) / svg_side)
