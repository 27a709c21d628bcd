import random
from fractions import Fraction

import av
from PIL import Image

from support import write_lines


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


def noise(seed):
    rng = random.Random(seed)
    grain = Image.frombytes("RGB", (64, 32), rng.randbytes(3 * 64 * 32))
    return Image.blend(grain, Image.new("RGB", (64, 32), tuple(rng.randbytes(3))), 0.7)


def write_set(folder, clips):
    """`clips` gives, by name, each frame's seed and its milliseconds on screen."""
    for name, frames in clips.items():
        write_clip(folder / f"{name}.mp4", [(noise(seed), ms) for seed, ms in frames])
    asked = [
        {"question": f"Which is {when}?", "choices": ["one", "other"], "answer": "one"}
        for when in ("first", "last")
    ]
    rows = [{"id": name, "video": f"{name}.mp4", "questions": asked} for name in clips]
    return write_lines(folder / "questions.jsonl", rows)
