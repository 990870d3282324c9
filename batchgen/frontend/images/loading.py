"""Decodes an image to upright RGB pixels, as a viewer would show it on a white page."""

import contextlib
import io
import math
from dataclasses import replace

import numpy as np
from PIL import Image, ImageOps

from batchgen.formats.readers.pages import IMAGE_FORMATS, count_pages, decoding, is_pdf, opened_pdf
from batchgen.frontend.images.fetching import fetch
from batchgen.protocol.images import MAX_PIXELS, ImageInput, invalid_image

_POINTS_PER_INCH = 72


def with_data(image: ImageInput) -> ImageInput:
    """Fetch an image that has only its URL."""
    return replace(image, data=fetch(image.url, image.allowed_hosts)) if image.url else image


def load_image(image: ImageInput) -> Image.Image:
    """Thread-safe. It needs the image's `data`. Any failure is an `invalid_image`."""
    data = image.data
    if image.url and (pages := count_pages(data, image.name)) > 1:
        raise invalid_image(image.name, f"it has {pages} pages: download it, and give its path")
    with decoding(image.name):
        if is_pdf(data):
            picture = _drawn_page(data, image.page, image.dpi)
        else:
            picture = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
            if image.page > 1:
                picture.seek(image.page - 1)
            picture = upright_rgb(picture)
        if image.max_side:
            picture.thumbnail((image.max_side, image.max_side))
        return picture


def upright_rgb(picture: Image.Image) -> Image.Image:
    """Returns a new image. The size is checked before any pixel is decoded."""
    _check_size(*picture.size, "scale it down")
    picture = ImageOps.exif_transpose(picture)
    if picture.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown: save it with 8 or 16 bits")
    if picture.mode.startswith("I"):  # `convert` would clip 16 bits, and not scale them.
        values = np.asarray(picture)
        grey = (values.clip(0, 2**16 - 1) >> 8).astype(np.uint8)
        if "transparency" in picture.info:
            grey[values == picture.info["transparency"]] = 255
        picture = Image.fromarray(grey)
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _check_size(width: int, height: int, remedy: str) -> None:
    if not width * height:
        raise ValueError("it has no pixels")
    if width * height > MAX_PIXELS:
        size = f"{width:,} x {height:,}"
        raise ValueError(f"it has {size} pixels, over the limit of {MAX_PIXELS:,}: {remedy}")


def _drawn_page(data: bytes, number: int, dpi: int) -> Image.Image:
    with opened_pdf(data) as document:
        document.init_forms()  # Otherwise what was typed into a form is not drawn.
        page, scale = document[number - 1], dpi / _POINTS_PER_INCH
        width, height = (math.ceil(side * scale) for side in page.get_size())
        _check_size(width, height, "lower --pdf-dpi")
        with contextlib.closing(page.render(scale=scale)) as bitmap:
            picture: Image.Image = bitmap.to_pil().convert("RGB")  # a copy
            return picture
