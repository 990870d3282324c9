"""Decodes an image to upright RGB pixels, as a viewer would show it on a white page."""

import contextlib
import io
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from batchgen.frontend.images.fetching import fetch
from batchgen.protocol.errors import RequestError, brief
from batchgen.protocol.images import MAX_PAGES, MAX_PIXELS, ImageInput, invalid_image

# Pillow knows many more. Some are rarely tested, and for EPS it would run Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "GIF", "BMP", "PPM", "AVIF", "JPEG2000")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_POINTS_PER_INCH = 72
_PDFIUM_LOCK = threading.Lock()  # PDFium is not thread-safe, even for separate documents.


def load_image(image: ImageInput) -> Image.Image:
    """Thread-safe. It may fetch a URL, and any failure is a `RequestError`: `invalid_image`."""
    data = fetch(image.url, image.allowed_hosts) if image.url else image.data
    if image.url and (pages := count_pages(data, image.name)) > 1:
        raise invalid_image(image.name, f"it has {pages} pages: download it, and give its path")
    with decoding(image.name):
        if is_pdf(data):
            return _drawn_page(data, image.page, image.dpi)
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.page > 1:
            picture.seek(image.page - 1)
        return upright_rgb(picture)


def count_pages(data: bytes, name: str) -> int:
    """Decodes nothing. Only a PDF or a TIFF has pages: of an animation, the first frame is used."""
    with decoding(name):
        pages = 1
        if is_pdf(data):
            with _opened_pdf(data) as document:
                pages = len(document)
        elif data.startswith(_TIFF_STARTS):
            picture = Image.open(io.BytesIO(data), formats=["TIFF"])
            with contextlib.suppress(EOFError):
                while pages <= MAX_PAGES:
                    picture.seek(pages)
                    pages += 1
        if pages > MAX_PAGES:
            raise ValueError(f"it has more than {MAX_PAGES:,} pages: split it")
        return pages


def is_pdf(data: bytes) -> bool:
    return data[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-")


def upright_rgb(picture: Image.Image) -> Image.Image:
    _check_size(*picture.size)
    picture = ImageOps.exif_transpose(picture)
    if picture.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown: save it with 8 or 16 bits")
    if picture.mode.startswith("I"):  # `convert` would clip 16 bits, and not scale them.
        values = np.asarray(picture)
        grey = (values.clip(0, 2**16 - 1) >> 8).astype(np.uint8)
        grey[values == picture.info.get("transparency", -1)] = 255
        picture = Image.fromarray(grey)
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


@contextlib.contextmanager
def decoding(name: str) -> Iterator[None]:
    """Turns a decoder's failure into that of the request."""
    try:
        yield
    except RequestError:
        raise
    except UnidentifiedImageError:
        kinds = ", ".join(_FORMATS)
        raise invalid_image(name, f"it is damaged, or is none of {kinds} and PDF") from None
    except Image.DecompressionBombError:
        raise invalid_image(name, f"it has over {MAX_PIXELS:,} pixels: scale it down") from None
    except Exception as error:  # Decoders raise all kinds for a damaged file.
        raise invalid_image(name, brief(error)) from None


def _check_size(width: int, height: int, remedy: str = "scale it down") -> None:
    if not width * height:
        raise ValueError("it has no pixels")
    if width * height > MAX_PIXELS:
        size = f"{width:,} x {height:,}"
        raise ValueError(f"it has {size} pixels, over the limit of {MAX_PIXELS:,}: {remedy}")


@contextlib.contextmanager
def _opened_pdf(data: bytes) -> Iterator[Any]:
    try:
        import pypdfium2
    except ImportError:
        raise ValueError("a PDF needs pypdfium2: pip install 'batchgen[pdf]'") from None
    with _PDFIUM_LOCK:
        try:
            document = pypdfium2.PdfDocument(data)
        except pypdfium2.PdfiumError as error:
            if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
                raise ValueError("the PDF is encrypted: save a copy with no password") from None
            raise ValueError("the PDF is damaged, or has no pages") from None
        with contextlib.closing(document):
            yield document


def _drawn_page(data: bytes, number: int, dpi: int) -> Image.Image:
    with _opened_pdf(data) as document:
        document.init_forms()  # Otherwise what was typed into a form is not drawn.
        page, scale = document[number - 1], dpi / _POINTS_PER_INCH
        width, height = (math.ceil(side * scale) for side in page.get_size())
        _check_size(width, height, "lower --pdf-dpi")
        with contextlib.closing(page.render(scale=scale)) as bitmap:
            picture: Image.Image = bitmap.to_pil().convert("RGB")  # a copy
            return picture
