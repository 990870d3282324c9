"""A request's images, as plain data that can be sent to another machine.

`Request.images` has them in the order of their placeholders in the prompt. In a conversation, each
has a part `{"type": "image"}` in a message's content, which the chat template turns into the
model's placeholder. A raw prompt spells the placeholders itself.
"""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from batchgen.protocol.errors import RequestError, UsageError

MAX_FILE_BYTES = 2**28
MAX_FETCHED_BYTES = 2**26  # Lower, since several are fetched at once.
MAX_PIXELS = 80_000_000  # A3 at 600 dpi has 70 million.
MAX_PAGES = 10_000  # in one file
MAX_IMAGES = 256  # in one request
PDF_DPI = 144
LOW_DETAIL_SIDE = 512  # pixels, as OpenAI defines `"detail": "low"`
IMAGE_FIELDS = ("image", "images", "multi_modal_data")  # of a line, or of a prompt in Python
HIDDEN = "?<hidden>"  # ends a URL whose secrets an output has left out
_WEB_URL = re.compile(r"\s*https?://", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class ImageInput:
    """One image, not yet decoded. `frontend.images.loading.load_image` gives its pixels.

    Images with equal digests are the same image. No other field may decide what is shared.
    """

    digest: str  # in hexadecimal: of its content or its URL, and of how it is drawn
    name: str  # for messages. It holds no secret.
    data: bytes = field(default=b"", repr=False)  # a whole file, which all its pages share
    page: int = 1
    pages: int = 1
    dpi: int = PDF_DPI
    max_side: int | None = None  # A larger image is scaled down to this.
    url: str | None = field(default=None, repr=False)  # where `data` is still to come from
    allowed_hosts: tuple[str, ...] = ()  # for the URL. If empty, any public address is allowed.

    @classmethod
    def of_bytes(cls, data: bytes, name: str = "the image") -> "ImageInput":
        return cls(digest=hashlib.sha256(data).hexdigest(), name=name, data=data)

    @classmethod
    def of_url(
        cls, url: str, allowed_hosts: tuple[str, ...] = (), dpi: int = PDF_DPI
    ) -> "ImageInput":
        digest = _digest("url", url, dpi)
        name = without_secrets(url)
        return cls(digest=digest, name=name, url=url, allowed_hosts=allowed_hosts, dpi=dpi)

    def at_page(self, page: int, pages: int) -> "ImageInput":
        if pages == 1:
            return self
        digest, name = _digest(self.digest, "page", page), f"page {page} of {self.name}"
        return replace(self, digest=digest, name=name, page=page, pages=pages)

    def drawn_at(self, dpi: int) -> "ImageInput":
        return replace(self, digest=_digest(self.digest, "dpi", dpi), dpi=dpi)

    def scaled_to(self, side: int) -> "ImageInput":
        return replace(self, digest=_digest(self.digest, "side", side), max_side=side)

    @property
    def held_bytes(self) -> int:
        """Its share of the memory that its file takes."""
        return len(self.data) // self.pages


def _digest(*facts: object) -> str:
    """Another function than for content, so that no file can have the same digest."""
    return hashlib.blake2b(ascii(facts).encode(), digest_size=32).hexdigest()


def is_web_url(text: str) -> bool:
    return bool(_WEB_URL.match(text))


def checked_hosts(hosts: Iterable[str]) -> tuple[str, ...]:
    """As `urlsplit` spells them."""
    checked = tuple(
        host.lower().strip("[]") for host in ([hosts] if isinstance(hosts, str) else hosts)
    )
    for host in checked:
        if not re.fullmatch(r"[\w.-]+|[0-9a-f]*(:[0-9a-f.]*){2,}", host):
            raise UsageError(
                "--allowed-media-domains takes one host, such as images.example.com, with no "
                "scheme, port or wildcard. Repeat the flag for more."
            )
    return checked


def invalid_image(name: str, fault: str) -> RequestError:
    return RequestError(f"cannot read {name}: {fault}", "invalid_image")


def without_secrets(url: str) -> str:
    """A URL without its user, password, query and fragment, any of which may grant access."""
    try:
        parts = urlsplit(url.strip())
        _ = parts.port  # It raises if a password with a slash in it was taken for a port.
    except ValueError:
        return "a URL"
    public = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    return public.encode(errors="backslashreplace").decode()
