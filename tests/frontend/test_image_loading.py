"""Ordinary images give the pixels that a viewer shows, and broken ones fail by name."""

import random
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageFile

from batchgen.formats.readers import pages
from batchgen.frontend.images.loading import load_image
from batchgen.protocol.errors import RequestError
from batchgen.protocol.images import ImageInput
from pictures import BLUE, GREEN, RED, WHITE, pdf, png, saved, tiff

NOISE = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)


def loaded(data):
    picture = load_image(ImageInput.of_bytes(data, "a.png"))
    assert picture.mode == "RGB"
    return np.asarray(picture)


def failure(data):
    with pytest.raises(RequestError, match=r"^cannot read a\.png: ") as raised:
        loaded(data)
    assert raised.value.code == "invalid_image"
    return str(raised.value)


@pytest.mark.parametrize("form", ["PNG", "WEBP", "TIFF", "BMP", "PPM", "JPEG2000"])
def test_lossless_formats_keep_every_pixel(form):
    assert (loaded(saved(Image.fromarray(NOISE), form, lossless=True)) == NOISE).all()


@pytest.mark.parametrize("form", ["PNG", "WEBP", "TIFF"])
def test_exif_rotation(form):
    mirrored = NOISE[:, ::-1]
    upright = {2: mirrored, 3: np.rot90(NOISE, 2), 6: np.rot90(NOISE, -1), 8: np.rot90(NOISE)}
    for orientation, expected in upright.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(Image.fromarray(NOISE), form, exif=exif, lossless=True)
        assert np.array_equal(loaded(data), expected)


@pytest.mark.parametrize(
    ("mode", "value", "form", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, WHITE),
        ("RGBA", (255, 0, 0, 128), "PNG", {}, (255, 127, 127)),
        ("LA", (0, 0), "PNG", {}, WHITE),
        ("P", 0, "GIF", {"transparency": 0}, WHITE),
        ("RGB", RED, "PNG", {"transparency": RED}, WHITE),
        ("L", 90, "JPEG", {}, (90, 90, 90)),
        ("1", 1, "TIFF", {"compression": "group4"}, WHITE),
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, RED),
        ("I;16", 0x8080, "PNG", {}, (128, 128, 128)),
        ("I;16", 0x8080, "PNG", {"transparency": 0x8080}, WHITE),
        ("I;16B", 0x4040, "TIFF", {}, (64, 64, 64)),
        ("I;16", 0x8080, "PPM", {}, (128, 128, 128)),
    ],
)
def test_colour_modes(mode, value, form, options, expected):
    assert (loaded(saved(Image.new(mode, (8, 8), value), form, **options)) == expected).all()


def test_pages_are_drawn_on_many_threads():
    order = [RED, GREEN, BLUE] * 8
    images = [
        ImageInput.of_bytes(data).at_page(page, len(order))
        for data in (pdf(*order), tiff(*order))
        for page in range(1, len(order) + 1)
    ]
    with ThreadPoolExecutor(8) as pool:
        assert [one.getpixel((1, 1)) for one in pool.map(load_image, images)] == 2 * order
    assert len({image.digest for image in images}) == len(images)
    assert load_image(images[0]).size == (72, 36)
    assert load_image(images[0].drawn_at(300)).size == (150, 75)


def test_broken_files_fail_by_name():
    for form in ("PNG", "JPEG", "WEBP", "TIFF", "BMP"):
        data = saved(Image.fromarray(NOISE), form)
        failure(data[: len(data) * 3 // 4])
    assert "none of PNG" in failure(b"") and "none of PNG" in failure(b"<html>Log in</html>")
    assert "none of PNG" in failure(saved(Image.fromarray(NOISE), "EPS"))
    assert "encrypted" in failure(pdf(RED, is_encrypted=True))
    assert "damaged" in failure(pdf(RED)[:40])
    assert "floats" in failure(saved(Image.new("F", (2, 2)), "TIFF"))


@pytest.mark.filterwarnings("ignore")
def test_damage_never_raises_another_error():
    rng, outcomes = random.Random(0), set()
    forms = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
    for whole in (*(saved(Image.fromarray(NOISE), form) for form in forms), tiff(RED), pdf(RED)):
        for _ in range(30):
            data = bytearray(whole)
            data[rng.randrange(min(len(data), 400))] = rng.randrange(256)
            try:
                outcomes.add(loaded(bytes(data)).ndim)
            except RequestError as error:
                outcomes.add(error.code)
    assert outcomes == {3, "invalid_image"}


def test_limits_are_checked_before_decoding(monkeypatch):
    def claiming(width, height):
        header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
        return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]

    data, three_pages = png(RED), [pdf(RED, RED, RED), tiff(RED, RED, RED)]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("it was decoded"))
    assert "9,000 x 9,000 pixels, over the limit" in failure(claiming(9000, 9000))
    assert "over 80,000,000 pixels" in failure(claiming(10**5, 10**5))
    assert "--pdf-dpi" in failure(pdf(RED, points=(14400, 14400)))
    for data in three_pages:
        monkeypatch.setattr(pages, "MAX_PAGES", 3)
        assert pages.count_pages(data, "a") == 3
        monkeypatch.setattr(pages, "MAX_PAGES", 2)
        with pytest.raises(RequestError, match="more than 2 pages"):
            pages.count_pages(data, "a")
