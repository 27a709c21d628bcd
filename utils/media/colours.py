"""Converts HDR and wide-gamut video frames to standard RGB, on which models were trained."""

import threading
from functools import lru_cache
from typing import Any

from PIL import Image

# The code points of ITU-T H.273.
_HDR_TRANSFERS = (16, 18)  # PQ and HLG
_WIDE_PRIMARIES = (9, 11, 12)  # BT.2020, DCI-P3 and Display P3
_filter_lock = threading.Lock()  # a filter graph takes one frame at a time


def needs_mapping(frame: Any) -> bool:
    """Returns whether a frame is HDR or wide-gamut, so that its colours must be converted."""
    return frame.color_trc in _HDR_TRANSFERS or frame.color_primaries in _WIDE_PRIMARIES


def convert_frame_to_rgb(frame: Any, width: int) -> Image.Image:
    """Returns a PyAV frame as a standard-range RGB image, stretched to `width`."""
    from av.video.reformatter import VideoReformatter

    if needs_mapping(frame):
        layout = (
            f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
            f":colorspace={int(frame.colorspace)}:range={int(frame.color_range)}"
        )
        with _filter_lock:
            graph = _build_colour_filter(layout, frame.color_trc, frame.color_primaries)
            graph.push(frame)
            frame = graph.pull()
    # PyAV would keep a scaler for this thread. Its own threads do not survive a fork, so freeing it
    # would hang any forked child, such as a trainer's data loader.
    rgb: Any = VideoReformatter().reformat(frame, width, frame.height, "rgb24")
    image: Image.Image = rgb.to_image()
    return image


@lru_cache(maxsize=8)  # FFmpeg takes seconds to work out a mapping, and clips share a few
def _build_colour_filter(layout: str, transfer: int, primaries: int) -> Any:
    """Builds an FFmpeg filter that maps colours to BT.709 and clips those that are too bright."""
    from av.filter import Graph

    graph: Any = Graph()
    graph.threads = 1  # so that it survives a fork
    target = "out_primaries=bt709:intent=relative_colorimetric"
    if transfer in _HDR_TRANSFERS:
        target += ":out_transfer=bt709"
    steps = [("buffer", layout), ("scale", target), ("format", "rgb24"), ("buffersink", None)]
    graph.link_nodes(*(graph.add(*step) for step in steps)).configure()
    return graph
