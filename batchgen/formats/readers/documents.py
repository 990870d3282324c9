"""`--input-format files`: a row for each text document, each image and each page of a PDF.

    id                  path        page  text
    notes.txt           notes.txt         Dear Ann, ...
    photo.jpg           photo.jpg   1
    2024/a.pdf#page=2   2024/a.pdf  2

An image is not among its row's cells, since outputs repeat those.
"""

import functools
import io
import os
from collections.abc import Callable, Iterator

from batchgen.formats.readers.files import InputChanged, InputFile, checked
from batchgen.formats.readers.pages import count_pages, has_pages, is_pdf
from batchgen.formats.readers.records import MAX_RECORD_SIZE, Record, Row, decoded, pieces
from batchgen.protocol.errors import BatchgenError, RequestError
from batchgen.protocol.images import MAX_FILE_BYTES, ImageInput, invalid_image

_IMAGE_EXTENSIONS = frozenset(
    """.png .jpg .jpeg .jpe .jfif .webp .tif .tiff .gif .bmp .ppm .pgm .pbm .avif .jp2 .pdf
    .heic .heif""".split()  # noqa: SIM905 (The last two fail their own row, not the folder.)
)
OUTSIDE = "it lies outside the allowed folders: name its folder with --allowed-local-media-path"


class FileRow(Row):
    image: ImageInput | None = None
    error: RequestError | None = None  # A file that cannot be read still has its id and path.


def is_image_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _IMAGE_EXTENSIONS


def is_inside(path: str, *folders: str | None) -> bool:
    """Whether a path, with all its links followed, leads into one of these folders."""
    real = os.path.realpath(path)
    roots = (os.path.realpath(folder) for folder in folders if folder is not None)
    return any(os.path.commonpath([real, root]) == root for root in roots)


def file_records(
    file: InputFile, path: str, encoding: str | None, allowed_folder: str | None
) -> Iterator[Record]:
    """`path` is the file's name in its rows. Counting records reads only files that have pages."""
    path = path.encode(errors="backslashreplace").decode()  # A name need not be UTF-8.

    def record(line: int, fill: Callable[[FileRow], None], size: int = 0) -> Record:
        def read() -> FileRow:
            row = FileRow(id=path, path=path)
            try:
                fill(row)
            except RequestError as error:
                row.error = error.detached()
            return row

        return Record(line, read, size)

    @functools.cache
    def data() -> bytes:
        return _content(file, path, MAX_FILE_BYTES)

    @functools.cache
    def whole() -> ImageInput:
        return ImageInput.of_bytes(data(), path)

    def fill_text(row: FileRow) -> None:
        content = checked(path, io.BytesIO(_content(file, path, MAX_RECORD_SIZE)).read)
        row["text"] = decoded("".join(pieces(content, encoding)))

    def fill_page(number: int, row: FileRow) -> None:
        row["page"] = number
        if pages > 1 or is_pdf(start):
            row["id"] = f"{path}#page={number}"
        row.image = whole().at_page(number, pages)

    try:
        if file.status and file.is_listed and not is_inside(file.name, file.root, allowed_folder):
            raise _unreadable(path, OUTSIDE)
        start = _content(file, path, None)
        pages = count_pages(data(), path) if has_pages(start) else 1
    except RequestError as error:
        failed = FileRow(id=path, path=path)
        failed.error = error.detached()
        yield Record.holding(1, failed)
        return
    if is_image_name(path) or has_pages(start):
        yield from (record(n, functools.partial(fill_page, n)) for n in range(1, pages + 1))
    else:
        yield record(1, fill_text, min(file.status.st_size, MAX_RECORD_SIZE) if file.status else 0)


def _content(file: InputFile, path: str, limit: int | None) -> bytes:
    """The whole file, or with no `limit` only its first bytes."""
    if file.is_listed and not file.repeatable:
        raise _unreadable(path, "it is not a regular file")
    too_large = _unreadable(path, f"it is over the limit of {limit or 0:,} bytes")
    if limit and file.status and file.status.st_size > limit:
        raise too_large
    try:
        with file.open(seeks=False) as content:
            data = content.read(limit + 1) if limit else content.peek()
    except InputChanged:
        raise
    except BatchgenError as error:
        raise _unreadable(path, str(error).removeprefix(f"cannot read {file.name}: ")) from None
    if limit and len(data) > limit:
        raise too_large
    return data


def _unreadable(path: str, fault: str) -> RequestError:
    error = invalid_image(path, fault)
    return error if is_image_name(path) else RequestError(str(error), "invalid_file")
