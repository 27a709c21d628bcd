"""HDR clips, whose levels are worked out here from ITU-R BT.2100 and BT.2408."""

import json

import av
import numpy as np
import pytest

import tellback
from support.models import ScriptedLM
from tellback.utils.files import digest, file_digest
from tellback.utils.media import colours, frames
from tellback.utils.media.clips import Sampling

TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
LUMA = np.array([0.2627, 0.678, 0.0593])
PQ, HLG, SDR = 16, 18, 1


def levels(rgb, transfer):
    light = TO_BT2020 @ (np.array(rgb) / 255) ** 2.4  # 1 is white, which HDR shows at 203 nits
    if transfer == PQ:
        power = (light * 203 / 10_000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    elif transfer == HLG:
        scene = light * 0.203 * (light @ LUMA * 0.203) ** (-0.2 / 1.2)
        high = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), high)
    else:
        signal = light ** (1 / 2.4)
    y = signal @ LUMA
    return 64 + 876 * y, 512 + 896 * (signal[2] - y) / 1.8814, 512 + 896 * (signal[0] - y) / 1.4746


def write_clip(path, rgb, transfer):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 5, width=64, height=64, pix_fmt="yuv420p10le")
        tags = stream.codec_context
        tags.colorspace, tags.color_primaries, tags.color_trc, tags.color_range = 9, 9, transfer, 1
        for _ in range(2):
            frame = av.VideoFrame(64, 64, "yuv420p10le")
            for plane, level in zip(frame.planes, levels(rgb, transfer), strict=True):
                plane.update(np.full(plane.buffer_size // 2, round(level), "<u2").tobytes())
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def caption(clip, lm, folder):
    row = {"video": str(clip), "question": "Which?", "choices": ["a", "b"], "answer": "a"}
    options = {"frame_pixels": 32 * 32}  # scaled down, as a phone's clips are
    model = {"model": lm, "model_args": "model=m"}
    tellback.run("video_caption", data=[row], options=options, output_path=folder, **model)
    return json.loads((folder / "captions.json").read_text())[str(clip)]


@pytest.mark.parametrize("transfer", [HLG, PQ, SDR])
@pytest.mark.parametrize("rgb", [(200, 30, 30), (128, 128, 128), (224, 172, 140)])
def test_the_model_sees_the_true_colour(tmp_path, transfer, rgb):
    caption(write_clip(tmp_path / "a.mp4", rgb, transfer), lm := ScriptedLM(), tmp_path / "run")
    assert lm.seen[0].colors == [pytest.approx(rgb, abs=10)] * 2


def test_replies_about_unmapped_colours_are_not_reused(tmp_path, monkeypatch):
    clip = write_clip(tmp_path / "a.mp4", (200, 30, 30), HLG)
    with monkeypatch.context() as before:
        for module in (colours, frames):
            before.setattr(module, "needs_mapping", lambda _: False)
        for reply in ("Brown.", "Not asked for."):
            assert caption(clip, ScriptedLM(lambda _, r=reply: r), tmp_path / "run") == "Brown."
    clip.write_bytes(clip.read_bytes())  # which drops what was remembered of it, as new code does
    assert caption(clip, ScriptedLM(lambda _: "Red."), tmp_path / "run") == "Red."


def test_an_ordinary_clip_keeps_its_digest(clips):
    path = next(clips.parent.rglob("*.mp4"))
    (frame,) = frames.sample_frames(path, Sampling(1))
    position = frame.source.clip.times.positions[0]
    assert frame.source.digest() == digest([file_digest(path), position])
