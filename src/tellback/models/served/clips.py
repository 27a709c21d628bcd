"""A clip as a part of a chat message: only its chosen frames, in an MP4 as long as the clip."""

import base64
import io
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Any

from PIL import Image

from tellback.utils.media.clips import Times

_QUALITIES = (10, 18, 26, 34)  # x264's constant rate factors, from the best
_TICK = Fraction(1, 1000)


def video_part(frames: Sequence[Image.Image], times: Times, most_bytes: int) -> dict[str, Any]:
    for quality in _QUALITIES:
        if len(content := _encoded(frames, times, quality)) <= most_bytes:
            break
    url = f"data:video/mp4;base64,{base64.b64encode(content).decode()}"
    return {"type": "video_url", "video_url": {"url": url}}


def vllm_settings() -> dict[str, Any]:
    """Its server would sample the frames twice: in a family's own loader, and in the processor."""
    return {
        "media_io_kwargs": {"video": {"video_backend": "opencv", "num_frames": -1, "fps": -1}},
        "mm_processor_kwargs": {"do_sample_frames": False},
    }


def _starts(times: Times) -> list[float]:
    """Many decoders assume a steady rate. So where each frame lies in its own equal part of the
    clip, as it usually does, it fills that part."""
    span = times.duration / len(times.seconds)
    even = [index * span for index in range(len(times.seconds))]
    fits = all(
        abs(own - at - span / 2) <= 0.51 * span for own, at in zip(times.seconds, even, strict=True)
    )
    return even if fits else [0, *times.seconds[1:]]


def _encoded(frames: Sequence[Image.Image], times: Times, quality: int) -> bytes:
    import av

    bounds = [round(own / _TICK) for own in [*_starts(times), times.duration]]
    durations = {start: end - start for start, end in pairwise(bounds)}
    rate = Fraction(len(frames) / times.duration).limit_denominator(10_000)
    with av.open(content := io.BytesIO(), "w", format="mp4") as container:
        options = {"crf": str(quality), "preset": "veryfast", "bf": "0"}
        stream: Any = container.add_stream("libx264", rate, options)
        stream.width, stream.height = (max(2, side - side % 2) for side in frames[0].size)
        stream.time_base = stream.codec_context.time_base = _TICK
        packets = []
        for image, start in zip(frames, bounds, strict=False):
            frame: Any = av.VideoFrame.from_image(image.resize((stream.width, stream.height)))  # type: ignore[no-untyped-call]
            frame.pts, frame.time_base = start, _TICK
            packets += stream.encode(frame)
        for packet in [*packets, *stream.encode()]:
            packet.duration = durations[packet.pts]
            container.mux(packet)
    return content.getvalue()
