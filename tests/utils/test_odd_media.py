"""Files with unusual headers. What passes the check before a run also decodes in it."""

import av
import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from support import write_lines
from support.clips import write_clip
from support.data import BLUE, GREEN, RED
from support.stand_ins import replace_back_ends
from tellback import InputError
from tellback.utils.files import digest, file_digest
from tellback.utils.media.clips import Sampling
from tellback.utils.media.frames import clip_digest, sample_frames
from tellback.utils.media.images import check_images, open_lazily, resolve_path

COLORS = {"R": RED, "G": GREEN, "B": BLUE, "W": (255, 255, 255)}


def quadrants(image):
    """Top left, top right, bottom left, bottom right."""
    pixels = [
        image.getpixel((image.width * x // 4, image.height * y // 4))
        for y in (1, 3)
        for x in (1, 3)
    ]
    return "".join(
        min(COLORS, key=lambda c: np.abs(np.subtract(COLORS[c], p)).sum()) for p in pixels
    )


def card():
    image = Image.new("RGB", (2, 2))
    image.putdata(list(COLORS.values()))
    return image.resize((64, 32), Image.Resampling.NEAREST)


def sequence(path, count=8):
    frames = sample_frames(path, Sampling(count))
    check_images(frames)
    return "".join(quadrants(frame)[0] for frame in frames)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation(tmp_path, orientation):
    (exif := Image.Exif())[274] = orientation
    card().save(tmp_path / "a.png", exif=exif)
    upright = open_lazily(tmp_path / "a.png").copy()
    assert upright.tobytes() == ImageOps.exif_transpose(Image.open(tmp_path / "a.png")).tobytes()
    assert not open_lazily(tmp_path / "a.png").source.decode().getexif()  # or it would turn twice


def test_odd_metadata_does_not_spoil_an_image(tmp_path):
    (notes := PngImagePlugin.PngInfo()).add_text("workflow", "x" * 3_000_000, zip=True)
    card().save(tmp_path / "long.png", pnginfo=notes)
    card().save(tmp_path / "garbled.png", exif=b"Exif\0\0not a directory")
    images = [open_lazily(tmp_path / name) for name in ("long.png", "garbled.png")]
    check_images(images)
    assert list(map(quadrants, images)) == ["RGBW", "RGBW"]


def test_floating_point_levels_are_scaled_or_refused(tmp_path):
    for name, top in {"fractions": 1, "kelvin": 3000}.items():
        Image.fromarray(np.array([[0, 0.2, 1]], "float32") * top).save(tmp_path / f"{name}.tiff")
    image = open_lazily(tmp_path / "fractions.tiff")
    assert np.asarray(image.copy())[0, :, 0].tolist() == [0, 51, 255]
    assert image.source.digest() == file_digest(tmp_path / "fractions.tiff")
    with pytest.raises(InputError, match=r"kelvin\.tiff: .*floating"):
        check_images([open_lazily(tmp_path / "kelvin.tiff")])


@pytest.mark.parametrize(
    ("turn", "flips", "expected"),
    [
        (0, (True, False), "GRWB"),
        (0, (False, True), "BWRG"),
        (90, (True, False), "WGBR"),
        (90, (False, True), "RBGW"),
    ],
)
def test_the_whole_display_matrix_applies(tmp_path, turn, flips, expected):
    write_clip(tmp_path / "a.mp4", [(card(), 500)], rotation=turn, flips=flips)
    assert quadrants(sample_frames(tmp_path / "a.mp4", Sampling(1))[0]) == expected


@pytest.mark.parametrize(("pixels", "is_scaled"), [(None, False), (10_000, False), (500, True)])
def test_a_clips_digest_is_its_files_unless_it_is_scaled(tmp_path, pixels, is_scaled):
    write_clip(path := tmp_path / "a.mp4", [(card(), 500)], flips=(True, False))
    frame = sample_frames(path, Sampling(1, pixels=pixels))[0].source
    expected = digest([file_digest(path), pixels]) if is_scaled else file_digest(path)
    assert clip_digest(frame.clip) == expected
    assert frame.digest() == digest([expected, frame.clip.times.positions[0]])


def transport_stream(path, colors):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 10, {"g": "10", "bf": "0"}, width=64, height=32)
        for color in (color for color in colors for _ in range(10)):
            container.mux(
                stream.encode(av.VideoFrame.from_image(Image.new("RGB", (64, 32), color)))
            )
        container.mux(stream.encode())
    return path


def test_joined_files_play_one_after_another(tmp_path):
    parts = [transport_stream(tmp_path / "part.ts", [c]).read_bytes() for c in COLORS.values()]
    (tmp_path / "joined.ts").write_bytes(b"".join(parts))
    assert sequence(tmp_path / "joined.ts") == "RRGGBBWW"


def test_a_recording_starts_at_its_first_keyframe(tmp_path):
    whole = transport_stream(tmp_path / "whole.ts", COLORS.values())
    with av.open(str(whole)) as source, av.open(str(tmp_path / "late.ts"), "w") as late:
        stream = late.add_stream_from_template(source.streams.video[0])
        for packet in [p for p in source.demux() if p.size][3:]:
            packet.stream = stream
            late.mux(packet)
    assert sequence(tmp_path / "late.ts", 6) == "GGBBWW"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("latin1_title.avi", "RRGGBBWW"),
        ("joined.ts", "RRGGBBWW"),
        ("starts_mid_gop.ts", "GGGBBWWW"),
        ("mirrored.mp4", "GRWB"),
        ("exif6_text_resolution.jpg", "BRWG"),
        ("exif_garbled.png", "RGBW"),
        ("long_text_chunk.png", "RGBW"),
    ],
)
def test_the_reference_files_reach_a_model_rightly(
    reference_data, cli, monkeypatch, tmp_path, name, expected
):
    path, is_clip = reference_data / "media" / name, name.endswith((".avi", ".ts", ".mp4"))
    row = {"id": 1, "video": str(path), "image": str(path), "questions": []}
    seen = replace_back_ends(monkeypatch, lambda _: "A picture.")
    done = cli(
        *("run", "video_caption" if is_clip else "captionqa_caption"),
        *("--data", write_lines(tmp_path / "set.jsonl", [row]), "--output_path", tmp_path / "run"),
        *("--model_args", f"pretrained={tmp_path}"),
    )
    assert (done.returncode, len(seen[0].colors)) == (0, 8 if is_clip else 1)
    first = sample_frames(path, Sampling(8))[0] if is_clip else open_lazily(path)
    assert (sequence(path) if len(expected) == 8 else quadrants(first)) == expected


def test_a_name_that_no_file_can_have_is_named(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        open_lazily(resolve_path("a\\" + "b" * 300, tmp_path))
