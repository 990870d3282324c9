"""A request's images, as plain data that can be sent to another machine.

`Request.images` has them in the order of their placeholders in the prompt. In a conversation, each
has a part `{"type": "image"}` in a message's content, which the chat template turns into the
model's placeholder. A raw prompt spells the placeholders itself.
"""

import hashlib
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from batchgen.protocol.errors import RequestError

MAX_FILE_BYTES = 2**28
MAX_FETCHED_BYTES = 2**26  # Lower, since each thread that prepares images may hold one.
MAX_PIXELS = 80_000_000  # A3 at 600 dpi has 70 million.
MAX_PAGES = 10_000  # in one file
MAX_IMAGES = 256  # in one request
PDF_DPI = 144


@dataclass(frozen=True, kw_only=True)
class ImageInput:
    """One image, not yet decoded. `frontend.images.loading.load_image` gives its pixels.

    Images with equal digests are the same image. No other field may decide what is shared.
    """

    digest: str  # of its content, or of its URL
    name: str  # for messages. It holds no secret.
    data: bytes = field(default=b"", repr=False)  # a whole file, which all its pages share
    page: int = 1
    pages: int = 1
    dpi: int = PDF_DPI
    url: str | None = field(default=None, repr=False)  # in place of `data`
    allowed_hosts: tuple[str, ...] = ()  # for the URL. If empty, any public address is allowed.

    @classmethod
    def of_bytes(cls, data: bytes, name: str = "the image") -> "ImageInput":
        return cls(digest=hashlib.sha256(data).hexdigest(), name=name, data=data)

    @classmethod
    def of_url(cls, url: str, allowed_hosts: tuple[str, ...] = ()) -> "ImageInput":
        digest = hashlib.sha256(ascii(url).encode()).hexdigest()
        name = without_secrets(url)
        return cls(digest=f"url-{digest}", name=name, url=url, allowed_hosts=allowed_hosts)

    @property
    def held_bytes(self) -> int:
        """Its share of the memory that its file takes."""
        return len(self.data) // self.pages


def invalid_image(name: str, fault: str) -> RequestError:
    return RequestError(f"cannot read {name}: {fault}", "invalid_image")


def without_secrets(url: str) -> str:
    """A URL without its user, password, query and fragment, any of which may grant access."""
    try:
        parts = urlsplit(url)
        _ = parts.port  # It raises if a password with a slash in it was taken for a port.
    except ValueError:
        return "a URL"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
