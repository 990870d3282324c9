"""Files that have pages: PDFs, through pypdfium2, and TIFFs. Also the errors of all decoders."""

import contextlib
import io
import threading
from collections.abc import Iterator
from typing import Any

from batchgen.protocol.errors import RequestError, brief
from batchgen.protocol.images import MAX_PAGES, MAX_PIXELS, invalid_image

# Pillow knows many more. Some are rarely tested, and for EPS it would run Ghostscript.
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "GIF", "BMP", "PPM", "AVIF", "JPEG2000")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PDFIUM_LOCK = threading.Lock()  # PDFium is not thread-safe, even for separate documents.


def is_pdf(start: bytes) -> bool:
    return start[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-")


def has_pages(start: bytes) -> bool:
    """An animation has none: its first frame is used."""
    return is_pdf(start) or start.startswith(_TIFF_STARTS)


def count_pages(data: bytes, name: str) -> int:
    """Decodes no pixel."""
    if not has_pages(data):
        return 1
    with decoding(name):
        if is_pdf(data):
            with opened_pdf(data) as document:
                pages = len(document)
        else:
            pages = _count_frames(data)
        if pages > MAX_PAGES:
            raise ValueError(f"it has more than {MAX_PAGES:,} pages: split it")
        return pages


def _count_frames(data: bytes) -> int:
    """Stops just past the limit."""
    from PIL import Image

    picture, frames = Image.open(io.BytesIO(data), formats=["TIFF"]), 1
    with contextlib.suppress(EOFError):
        while frames <= MAX_PAGES:
            picture.seek(frames)
            frames += 1
    return frames


@contextlib.contextmanager
def opened_pdf(data: bytes) -> Iterator[Any]:
    """No other thread uses PDFium during this block. Closing the document closes its pages."""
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


@contextlib.contextmanager
def decoding(name: str) -> Iterator[None]:
    """Turns a decoder's failure into that of the request."""
    from PIL import Image, UnidentifiedImageError  # A job on text should not wait for these.

    try:
        yield
    except RequestError:
        raise
    except UnidentifiedImageError:
        kinds = ", ".join(IMAGE_FORMATS)
        raise invalid_image(name, f"it is damaged, or is none of {kinds} and PDF") from None
    except Image.DecompressionBombError:
        raise invalid_image(name, f"it has over {MAX_PIXELS:,} pixels: scale it down") from None
    except Exception as error:  # Decoders raise all kinds for a damaged file.
        raise invalid_image(name, brief(error)) from None
