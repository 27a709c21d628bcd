"""A video frame in the colours of an ordinary screen, which are those that models were shown."""

import threading
from functools import lru_cache
from typing import Any

from PIL import Image

# The code points of ITU-T H.273.
_HDR_TRANSFERS = (16, 18)  # PQ and HLG
_WIDE_PRIMARIES = (9, 11, 12)  # BT.2020, DCI-P3 and Display P3
_mapping = threading.Lock()  # a filter graph takes one frame at a time


def needs_mapping(frame: Any) -> bool:
    return frame.color_trc in _HDR_TRANSFERS or frame.color_primaries in _WIDE_PRIMARIES


def as_rgb(frame: Any, width: int) -> Image.Image:
    from av.video.reformatter import VideoReformatter

    if needs_mapping(frame):
        layout = (
            f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
            f":colorspace={int(frame.colorspace)}:range={int(frame.color_range)}"
        )
        with _mapping:
            graph = _mapper(layout, frame.color_trc, frame.color_primaries)
            graph.push(frame)
            frame = graph.pull()
    # PyAV would keep a scaler for this thread. Its own threads do not survive a fork, so freeing it
    # would hang any forked child, such as a trainer's data loader.
    rgb: Any = VideoReformatter().reformat(frame, width, frame.height, "rgb24")
    image: Image.Image = rgb.to_image()
    return image


@lru_cache(maxsize=8)  # FFmpeg takes seconds to work out a mapping, and clips share a few
def _mapper(layout: str, transfer: int, primaries: int) -> Any:
    """Colours that an ordinary screen can show stay as they are, and brighter ones are clipped."""
    from av.filter import Graph

    graph: Any = Graph()
    graph.threads = 1  # so that it survives a fork
    target = "out_primaries=bt709:intent=relative_colorimetric"
    target += ":out_transfer=bt709" * (transfer in _HDR_TRANSFERS)
    steps = [("buffer", layout), ("scale", target), ("format", "rgb24"), ("buffersink", None)]
    graph.link_nodes(*(graph.add(*step) for step in steps)).configure()
    return graph
