"""From the images that a row names or holds to the `ImageInput`s of its request.

Local files are read here, on the machine that reads the input, so a worker needs none of them and
a request's key can follow their content. A row is not trusted: it may name only files under the
allowed folders.
"""

import base64
import dataclasses
import io
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

from batchgen.formats.fields import structured
from batchgen.formats.readers.documents import OUTSIDE, is_inside
from batchgen.formats.readers.pages import count_pages, decoding, is_pdf
from batchgen.formats.readers.source import Input
from batchgen.protocol.conversation import ImageSource, Message, has_images, parts_of
from batchgen.protocol.errors import RequestError, shown
from batchgen.protocol.images import (
    HIDDEN,
    IMAGE_FIELDS,
    LOW_DETAIL_SIDE,
    MAX_FILE_BYTES,
    MAX_IMAGES,
    PDF_DPI,
    ImageInput,
    invalid_image,
    is_web_url,
    without_secrets,
)
from batchgen.protocol.prompt import Chat, Prompt
from batchgen.protocol.python_arguments import python_prompt

_DESCRIPTORS = ("/dev", "/dev/fd", "/proc/self/fd")  # An input such as /dev/stdin has no folder.
_EMBEDDED = "the embedded image"
_OTHER_URL = re.compile(r"[a-zA-Z][\w+.-]*://")
# How PNG, JPEG, WebP, GIF, TIFF and PDF begin in base64, as a table's text holds them.
_BASE64 = re.compile(r"(iVBORw0K|/9j/|UklGR|R0lGOD|SUkqA|TU0AK|JVBERi0)[A-Za-z0-9+/=\s]{32,}")
_JSON_CELL = re.compile(r'\s*(\[\s*["{\]]|\{\s*")')


@dataclass(frozen=True, kw_only=True)
class ImageReader:
    folder: str | None = None  # that paths are relative to
    allowed_folder: str | None = None
    allowed_hosts: tuple[str, ...] = ()
    dpi: int = PDF_DPI

    @classmethod
    def for_file(cls, name: str | None, given: Input | None, dpi: int) -> "ImageReader":
        """For the rows of one input file. `name` is None if the job has only that file."""
        if given is None:
            return cls(dpi=dpi)
        name = name or next(iter(given.files), "").removeprefix("file://")
        folder = os.path.dirname(os.path.abspath(name))
        has_folder = os.path.isfile(name) and folder not in _DESCRIPTORS
        return cls(
            folder=folder if has_folder else None,
            allowed_folder=given.allowed_folder,
            allowed_hosts=given.allowed_hosts,
            dpi=dpi,
        )

    def from_python(self, given: object) -> tuple[Prompt, tuple[ImageInput, ...]]:
        """Checks a prompt that Python code gave, and reads its images."""
        cells = []
        if isinstance(given, Mapping) and not given.keys().isdisjoint(IMAGE_FIELDS):
            cells = own_images(given)
            given = {key: value for key, value in given.items() if key not in IMAGE_FIELDS}
        return self.attach(python_prompt(given), cells)

    def attach(self, prompt: Prompt, cells: Sequence[Any]) -> tuple[Prompt, tuple[ImageInput, ...]]:
        """Returns the prompt with a bare part for each image, and the images in that order.

        The images in `cells` fill the conversation's parts that name none. If it has no such part,
        they go before the text of the user's last message. A raw prompt is returned as it is.
        """
        if not (cells or (isinstance(prompt, Chat) and has_images(prompt.messages))):
            return prompt, ()
        loose = list(each_image(cells))
        images: list[ImageInput] = []

        def add(source: ImageSource) -> list[dict[str, Any]]:
            """Returns a part for each page."""
            pages = self._pages(source.value)
            if source.is_low_detail:
                pages = [page.scaled_to(LOW_DETAIL_SIDE) for page in pages]
            images.extend(pages)
            if len(images) > MAX_IMAGES:
                raise RequestError(
                    f"a request may have {MAX_IMAGES} images or pages: for a request for each "
                    "page, pass the file itself with -i",
                    "invalid_image",
                )
            if sum(image.held_bytes for image in images) > MAX_FILE_BYTES:
                fault = f"a request's images may have {MAX_FILE_BYTES:,} bytes in all"
                raise RequestError(fault, "invalid_image")
            return [{"type": "image"} for _ in pages]

        if not isinstance(prompt, Chat):
            for value in loose:
                add(ImageSource(value))
            return prompt, tuple(images)

        messages = _with_sources(prompt.messages, loose)
        for number, message in enumerate(messages):
            if has_images([message]):
                groups = [add(p["image"]) if "image" in p else [p] for p in message["content"]]
                messages[number] = message | {"content": [p for group in groups for p in group]}
        return prompt._replace(messages=messages), tuple(images)

    def _pages(self, value: Any) -> list[ImageInput]:
        if isinstance(value, ImageInput):
            return [self._drawn(value)]
        if isinstance(value, Mapping):  # `datasets` has `bytes` and `path`, and OpenAI has `url`.
            named = [value[key] for key in ("bytes", "path", "url") if value.get(key)]
            if not named:
                raise invalid_image("an image", "its object has no bytes, path or url")
            return self._pages(named[0])
        if isinstance(value, str) and is_web_url(value):
            if value.endswith(HIDDEN):
                fault = "an output hid its query or password: take the URL from that job's input"
                raise invalid_image(without_secrets(value), fault)
            return [ImageInput.of_url(value.strip(), self.allowed_hosts, self.dpi)]
        whole = ImageInput.of_bytes(*self._content(value))
        count = count_pages(whole.data, whole.name)
        return [self._drawn(whole.at_page(page, count)) for page in range(1, count + 1)]

    def _drawn(self, page: ImageInput) -> ImageInput:
        return page.drawn_at(self.dpi) if is_pdf(page.data) else page

    def _content(self, value: Any) -> tuple[bytes, str]:
        """The bytes of an image's file, and its name for messages."""
        if isinstance(value, bytes | bytearray):
            return bytes(value), _EMBEDDED
        if isinstance(value, os.PathLike):  # Only a program can give this, and never a data set.
            return _file_content(os.fspath(value), str(value)), str(value)
        if not isinstance(value, str):
            return _encoded(value), _EMBEDDED
        if value.startswith("%PDF-"):  # A table's reader has decoded these bytes as UTF-8.
            return value.encode(errors="replace"), _EMBEDDED
        if value[:5].lower() == "data:":
            header, _, payload = value.partition(",")
            with decoding(_EMBEDDED):
                data = unquote_to_bytes(payload)
                return _from_base64(data) if header.endswith("base64") else data, _EMBEDDED
        if _BASE64.fullmatch(value):
            return _from_base64(value.encode()), _EMBEDDED
        if value.startswith("file://"):
            value = unquote(value.removeprefix("file://").removeprefix("localhost"))
        elif _OTHER_URL.match(value):
            raise invalid_image(without_secrets(value), "only http and https URLs are fetched")
        name = value if len(value) < 256 and value.isprintable() else shown(value)
        with decoding(name):
            return _file_content(self._allowed_path(value), name), name

    def _allowed_path(self, written: str) -> str:
        """The same error is given whether or not a forbidden file exists."""
        base = self.allowed_folder if self.folder is None else self.folder
        if base is None:
            raise ValueError("the input is not a local file: pass --allowed-local-media-path")
        path = os.path.realpath(os.path.join(base, written))
        if not is_inside(path, self.folder, self.allowed_folder):
            raise ValueError(OUTSIDE)
        return path


def own_images(fields: Mapping[str, Any]) -> list[Any]:
    """The cells of a line's `IMAGE_FIELDS`."""
    media = structured("multi_modal_data", fields.get("multi_modal_data")) or {}
    if not isinstance(media, Mapping):
        raise RequestError('multi_modal_data must be an object, such as {"image": ...}')
    if others := [kind for kind, value in media.items() if kind != "image" and value is not None]:
        fault = f"multi_modal_data has {shown(others[0])}, but only image is supported"
        raise RequestError(fault, "unsupported")
    return list(each_image([fields.get("image"), fields.get("images"), media.get("image")]))


def each_image(cells: Sequence[Any]) -> Iterator[Any]:
    """A cell holds an image, a list of them, or nothing. In a CSV, a list is JSON text."""
    for cell in cells:
        if isinstance(cell, str) and _JSON_CELL.match(cell):
            cell = structured("the image's cell", cell)
        if getattr(cell, "dtype", None) == "object":  # as pandas holds a list
            cell = cell.tolist()
        for value in cell if isinstance(cell, list | tuple) else [cell]:
            if value is not None and not (isinstance(value, str) and not value.strip()):
                yield value


def _with_sources(given: list[Message], loose: list[Any]) -> list[Message]:
    """A copy of the messages in which every image part names its image."""
    messages = [
        m | {"content": [*map(dict, m["content"])]} if has_images([m]) else m for m in given
    ]
    parts = [part for m in messages if has_images([m]) for part in m["content"] if "image" in part]
    empty = [part for part in parts if part["image"].value is None]
    if empty and len(empty) != len(loose):
        raise RequestError(
            f"the messages have {len(empty)} image parts that name no image, and {len(loose)} "
            "images are given beside them: give one for each, in images or with --image-field",
            "invalid_image",
        )
    for place, part in enumerate(empty):
        index = part["image"].index
        if index not in (None, *range(len(loose))):
            raise RequestError(f"an image part has the index {shown(index)}, which no image has")
        part["image"] = dataclasses.replace(
            part["image"], value=loose[place if index is None else index]
        )
    if loose and not empty:
        asking = [number for number, message in enumerate(messages) if message["role"] == "user"]
        if not asking:
            raise RequestError("the conversation has no user message to hold the images")
        message = messages[asking[-1]]
        added = [{"type": "image", "image": ImageSource(value)} for value in loose]
        others = parts_of(message) if message["content"] else []
        messages[asking[-1]] = message | {"content": added + others}
    return messages


def _file_content(path: str, name: str) -> bytes:
    try:
        if not stat.S_ISREG((status := os.stat(path)).st_mode):  # Opening a pipe would block.
            raise invalid_image(name, "it is not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise invalid_image(name, f"it is over the limit of {MAX_FILE_BYTES:,} bytes")
        with open(path, "rb") as file:
            return file.read(status.st_size)
    except OSError as error:
        raise invalid_image(name, str(error.strerror)) from None


def _from_base64(text: bytes) -> bytes:
    try:
        return base64.b64decode(text.replace(b"-", b"+").replace(b"_", b"/") + b"==")
    except ValueError:
        raise invalid_image(_EMBEDDED, "its base64 is damaged") from None


def _encoded(value: Any) -> bytes:
    """A PIL image or an array, as a file with no compression."""
    from PIL import Image

    from batchgen.frontend.images.loading import upright_rgb

    with decoding(_EMBEDDED):
        if hasattr(value, "__array_interface__") and not isinstance(value, Image.Image):
            value = Image.fromarray(value)
        if not isinstance(value, Image.Image):
            kind = type(value).__name__
            raise ValueError(f"it must be a path, a URL, bytes or a PIL image, not {kind}")
        upright_rgb(value).save(file := io.BytesIO(), "PPM")
        return file.getvalue()
