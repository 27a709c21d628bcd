import pickle

import numpy as np
import pytest
from PIL import Image

from tellback import InputError
from tellback.utils import limits
from tellback.utils.media.images import check_images, open_lazily


def saved(tmp_path, image, name, **options):
    image.save(tmp_path / name, **options)
    return open_lazily(tmp_path / name)


def test_exif_orientation_is_applied_once(tmp_path):
    from transformers.image_utils import load_image

    exif = Image.Exif()
    exif[0x0112] = 6
    image = saved(tmp_path, Image.new("RGB", (40, 20)), "turned.jpg", exif=exif)
    assert image.size == load_image(image).size == (20, 40)
    assert np.asarray(image).shape == (40, 20, 3)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_becomes_white(tmp_path, mode):
    drawing = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    image = saved(tmp_path, drawing.convert(mode), "lines.png")
    assert np.asarray(image).tolist() == [[[0, 0, 0], [255, 255, 255]]]


@pytest.mark.parametrize(
    ("source", "name", "color"),
    [
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "print.jpg", (255, 0, 0)),
        (Image.new("I;16", (8, 8), 128 * 257), "deep.png", (128, 128, 128)),
        (Image.new("RGB", (8, 8), (0, 0, 255)), "web.webp", (0, 0, 255)),
    ],
)
def test_other_formats_keep_their_colour(tmp_path, source, name, color):
    assert saved(tmp_path, source, name).getpixel((4, 4)) == pytest.approx(color, abs=3)


@pytest.mark.parametrize("name", ["cut.png", "cut.jpg"])
def test_truncated_images_are_named(tmp_path, name):
    noise = Image.effect_noise((256, 256), 80)
    good = saved(tmp_path, noise, "good.png")
    noise.save(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(InputError, match=rf"^\S*{name}: .*readable"):
        check_images([good, open_lazily(path)])


def test_too_many_pixels_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 99)
    with pytest.raises(InputError, match="99 pixels"):
        check_images([saved(tmp_path, Image.new("L", (10, 10)), "large.png")])


def test_a_lazy_image_acts_as_a_real_one_and_pickles_its_pixels(tmp_path):
    real = Image.effect_noise((20, 10), 80).convert("RGB")
    lazy = saved(tmp_path, real, "noise.png")
    assert lazy.resize((5, 5)).tobytes() == real.resize((5, 5)).tobytes()
    assert lazy.convert("L").tobytes() == real.convert("L").tobytes()
    lazy.save(tmp_path / "again.png")
    assert Image.open(tmp_path / "again.png").tobytes() == real.tobytes()
    dumped = pickle.dumps(lazy)
    (tmp_path / "noise.png").unlink()
    assert pickle.loads(dumped).tobytes() == real.tobytes()
