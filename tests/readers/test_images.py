import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from hogwild import InputError
from hogwild.readers.images import read_image, usual_size
from tests.properties import damaged, seeded


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def palette_image():
    image = Image.new("P", (6, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(Image.new("RGB", (9, 7), (10, 200, 30))), (10, 200, 30)),
        (encoded(Image.new("L", (6, 4), 77)), (77, 77, 77)),
        (encoded(Image.new("1", (6, 4), 1)), (255, 255, 255)),
        (encoded(palette_image()), (10, 200, 30)),
        (encoded(palette_image(), "GIF"), (10, 200, 30)),
        (encoded(palette_image(), transparency=1), (255, 255, 255)),
        (encoded(Image.new("RGBA", (6, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("LA", (6, 4), (0, 128))), (127, 127, 127)),
        (encoded(Image.new("I;16", (6, 4), 0x4000)), (64, 64, 64)),
        (encoded(Image.new("CMYK", (6, 4), (255, 0, 255, 0)), "TIFF"), (0, 255, 0)),
        (encoded(Image.new("L", (640, 480), 128), "JPEG"), (128, 128, 128)),
    ],
    ids=["rgb", "grey", "bits", "palette", "gif", "clear palette", "rgba", "la", "16-bit", "cmyk", "large"],
)
def test_every_mode_becomes_rgb_of_the_wanted_size(content, colour):
    pixels = read_image(content, (2, 3), "a")
    assert pixels.shape == (3, 2, 3) and pixels.dtype == np.uint8
    assert (pixels.transpose(1, 2, 0) == colour).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_photograph_taken_on_its_side_is_turned_upright(tmp_path, format):
    image = Image.new("L", (32, 16))
    image.paste(255, (0, 0, 16, 16))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.save(tmp_path / "a", format, exif=exif)
    assert usual_size([(tmp_path / "a", "a")], 64) == (32, 16)
    pixels = read_image(tmp_path / "a", (32, 16))
    assert pixels[:, :12].min() > 240 and pixels[:, 20:].max() < 15


def test_the_usual_size_is_the_commonest_reduced_to_fit():
    images = [(encoded(Image.new("L", size)), "a") for size in [(5, 5), (200, 100), (200, 100)]]
    assert usual_size(images, 64) == (32, 64)


NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8))


@pytest.mark.parametrize(
    "content",
    [
        None,
        b"",
        b"<html>",
        encoded(NOISE)[:900],
        encoded(NOISE, "JPEG")[:900],
        encoded(Image.new("F", (2, 2)), "TIFF"),
        encoded(Image.new("I", (2, 2), 200), "TIFF"),
    ],
    ids=["missing", "empty", "text", "short png", "short jpeg", "float", "32-bit"],
)
def test_an_unreadable_image_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "broken.png").write_bytes(content)
    with pytest.raises(InputError, match=r"broken\.png"):
        read_image(tmp_path / "broken.png", (8, 8))


def test_too_many_pixels_are_refused_by_the_header():
    with pytest.raises(InputError, match="exceeds limit of 178956970 pixels"):
        read_image(b"P5 20000 20000 255 ", (8, 8), "a")


@pytest.mark.filterwarnings("ignore")
@seeded
@given(st.one_of(damaged(encoded(NOISE.resize((4, 4)), kind)) for kind in ["PNG", "JPEG", "GIF", "TIFF"]))
def test_a_damaged_image_is_read_or_named(content):
    try:
        assert read_image(content, (2, 3), "broken").shape == (3, 2, 3)
    except InputError as error:
        assert "broken" in str(error)
