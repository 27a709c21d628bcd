from fractions import Fraction

import av
from PIL import Image


def write_clip(
    path, frames, codec="mpeg4", rotation=0, flips=(False, False), size=(64, 32), **options
):
    """`frames` are (colour or image, milliseconds on screen)."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=1000, width=size[0], height=size[1])
        if rotation or any(flips):
            stream.set_display_rotation(rotation, hflip=flips[0], vflip=flips[1])
        container.start_encoding()
        now, durations, packets = 0, {}, []
        for picture, milliseconds in frames:
            image = Image.new("RGB", size, picture) if isinstance(picture, tuple) else picture
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base, durations[now] = now, Fraction(1, 1000), milliseconds
            packets += stream.encode(frame)
            now += milliseconds
        for packet in [*packets, *stream.encode()]:
            packet.duration = durations[packet.pts]
            container.mux(packet)
    return path


def nearest_primary(color):
    return ["red", "green", "blue"][color.index(max(color))]
