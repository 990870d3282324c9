"""Finds the data files in what `-i` names: a file, a folder, a glob or a URL."""

import functools
import glob
import json
import logging
import os
import re
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from batchgen.formats.readers.documents import is_image_name
from batchgen.formats.readers.files import STDIN, InputChanged, InputFile, public_name, reading
from batchgen.protocol.errors import BatchgenError

log = logging.getLogger("batchgen")

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather"), "arrow"),
    ".csv": "csv",
    ".txt": "text",
}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz|lz4)$")
_URL = re.compile(r"([\w+.-]+::)*[a-zA-Z][\w+.-]*://")
_UNESCAPED_PASSWORD = re.compile(r"://[^/?#@:]*:(?!:|\d*[/?#])[^/?#@]*[/?#].*@")
_HIDDEN = (".", "~$", "__MACOSX", "_temporary", "_spark_metadata")  # `~$` is Office's lock.
# What the Hub, `datasets`, Spark, Windows and batchgen itself leave beside the data.
_BOOKKEEPING = re.compile(
    r"(.*/)?((readme|licen[cs]e|citation)(\.(md|txt|rst|cff))?|dataset_(infos?|dict)\.json"
    r"|cache-\w+\.arrow|_[^./]*|_delta_log/.*|thumbs\.db|desktop\.ini"
    r"|[^/]*\.(lock|journal|manifest|batchgen-\w+))",
    re.IGNORECASE,
)
_TRANSIENT = re.compile(r"(\.batchgen-|(^|/)~\$)[^/]+$")  # A job or Office may remove these.
_SPLIT = re.compile(
    r"(?<![a-z])(?:train(?:ing)?|val(?:id|idation)?|dev|eval(?:uation)?|test(?:ing)?)(?![a-z])",
    re.IGNORECASE,
)
# The keys under which fsspec's file systems report what changes with a file's content.
_VERSION_KEYS = ("size", "ETag", "etag", "blob_id", "mtime", "created")
_HTTP_TIMEOUT = 300  # seconds of silence


class Listing(NamedTuple):
    files: list[InputFile]
    require_unchanged: Callable[[], None]  # Raises `InputChanged`.


def format_of(name: str) -> str | None:
    if is_image_name(name):
        return "files"
    return _FORMATS.get(os.path.splitext(_COMPRESSED.sub("", name.lower()))[1])


def files_of(
    argument: str, is_alone: bool, chosen_format: str | None, own: Sequence[Path]
) -> Listing:
    """`own` are files that this job wrote earlier, which a folder may hold too."""
    if _URL.match(argument) and not os.path.lexists(argument):
        if _UNESCAPED_PASSWORD.search(argument):
            raise BatchgenError("a URL's password holds /, ? or #: write them as %2F, %3F and %23")
        if argument.lower().startswith(("http://", "https://")):
            return Listing([_download(argument)], lambda: None)
        import fsspec  # A job on local files should not wait for this import.

        with reading(public_name(argument)):  # The error names any package that is missing.
            system, path = fsspec.url_to_fs(argument)
            if "file" not in system.protocol:
                return _remote_listing(system, path, public_name(argument), chosen_format)
        argument = path

    is_glob = glob.has_magic(argument) and not os.path.lexists(argument)
    if argument != STDIN and (is_glob or os.path.isdir(argument)):
        tops = glob.glob(os.path.expanduser(argument), recursive=True) if is_glob else [argument]
        with reading(argument):
            names = [name for top in tops for name in _walk(top) if not _TRANSIENT.search(name)]
        ours = {os.path.realpath(path) for path in own}
        names = [name for name in names if os.path.realpath(name) not in ours]
        files = {name: InputFile.local(name, is_alone=False) for name in names}
        chosen = _data_files(files, argument, is_glob, chosen_format)
    else:
        chosen = [InputFile.local(argument, is_alone)]

    def require_unchanged() -> None:
        for file in chosen:
            file.require_unchanged()

    return Listing(chosen, require_unchanged)


def _walk(path: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Links are followed, since the Hub's cache is made of them."""
    if not os.path.isdir(path):
        yield path
    elif (real := os.path.realpath(path)) not in above:
        for name in os.listdir(path):
            if not name.startswith(_HIDDEN):
                yield from _walk(os.path.join(path, name), (*above, real))


def _remote_listing(system: Any, path: str, url: str, chosen_format: str | None) -> Listing:
    """Calls to a store are slow and rationed, so no file is asked about on its own.

    The store is listed once to find the files, and once more to check them when the job ends.
    """
    is_glob = glob.has_magic(public_name(f"://{path}")) and not system.isfile(path)
    is_file = not is_glob and system.info(path)["type"] != "directory"

    def versions() -> dict[str, list[object]]:
        found = {}
        tops = system.glob(path, detail=True) if is_glob else {path: system.info(path)}
        for top, facts in tops.items():
            inside = system.find(top, detail=True) if facts["type"] == "directory" else {top: facts}
            for one, facts in inside.items():
                parts = [*one[len(top) :].split("/"), one.rpartition("/")[2]]
                if is_file or not any(part.startswith(_HIDDEN) for part in parts):
                    found[one] = [facts.get(key) for key in _VERSION_KEYS]
        return found

    before = versions()
    scheme = url.partition("://")[0]
    paths = {
        url if is_file else public_name(f"{scheme}://{one.lstrip('/')}"): one for one in before
    }
    files = {name: InputFile(name, functools.partial(system.open, paths[name])) for name in paths}
    for name, file in files.items():
        file.is_output = f"{name}.manifest" in files
    chosen = [*files.values()] if is_file else _data_files(files, url, is_glob, chosen_format)

    def require_unchanged() -> None:
        with reading(url):
            system.invalidate_cache()
            after = versions()
        for file in chosen:
            if after.get(paths[file.name]) != before[paths[file.name]]:
                raise InputChanged(file.name)

    return Listing(chosen, require_unchanged)


def _data_files(
    files: dict[str, InputFile], where: str, is_glob: bool, chosen_format: str | None
) -> list[InputFile]:
    """All that a folder or a glob holds, except for bookkeeping and batchgen's own outputs."""
    current = sorted(files.keys() - _superseded(files))
    names = [name for name in current if not _BOOKKEEPING.fullmatch(name)]
    # Outputs are the input only if there is nothing else, as when one job feeds the next.
    names = [name for name in names if not files[name].is_output] or names
    if is_glob and not names:  # A glob such as `*/README.md` asks for these very files.
        names = sorted(files)
    if not names:
        raise BatchgenError(f"no file matches {where}" if is_glob else f"{where} has no data file")
    is_documents = chosen_format == "files" or all(map(is_image_name, names))
    if not (is_documents or (is_glob and chosen_format)):
        _require_one_kind(names, where, is_glob, chosen_format)
    if not (is_documents or is_glob):  # A document's row has its path, which shows any split.
        _require_one_split(names, where)
    if len(names) > 1:
        log.info("Reading %s files: %s", f"{len(names):,}", _some(names))
    root = os.path.dirname(re.split(r"[*?[]", os.path.expanduser(where))[0]) if is_glob else where
    for name in names:
        files[name].is_listed = True
        files[name].root = root
        files[name].partition = _partition(name, where)
    return [files[name] for name in names]


def _superseded(files: dict[str, InputFile]) -> set[str]:
    """`save_to_disk` leaves an earlier save's shards behind. Its state.json lists the current."""
    superseded = set()
    for name, file in files.items():
        folder = name.removesuffix("state.json")
        if folder != name and f"{folder}dataset_info.json" in files:
            with reading(name), file.open(seeks=False) as state:
                shards = {folder + shard["filename"] for shard in json.load(state)["_data_files"]}
            if missing := sorted(shards - files.keys()):
                raise BatchgenError(f"{name} lists shards that are missing: {_some(missing)}")
            beside = (one for one in files if os.path.dirname(one) == os.path.dirname(name))
            superseded |= {name, *(one for one in beside if one.endswith(".arrow"))} - shards
        elif "/_delta_log/" in name and name.endswith(".json"):
            with file.open(seeks=False) as actions:
                if any(action.startswith(b'{"remove"') for action in actions):
                    raise BatchgenError(
                        f"{name} removes rows from a Delta table, whose folder still holds them: "
                        "export the table as plain Parquet"
                    )
    return superseded


def _require_one_kind(
    names: list[str], where: str, is_glob: bool, chosen_format: str | None
) -> None:
    """Plain text or an unknown extension beside other data may be requests or may be notes."""
    wanted = {*_FORMATS.values()} - {"text", "files"}
    if chosen_format:
        wanted = {"jsonl" if chosen_format == "json" else chosen_format}
    data = [name for name in names if format_of(name) in wanted]
    first_format = next(filter(None, map(format_of, names)), None)
    data = data or [name for name in names if format_of(name) == first_format]
    if others := sorted({*names} - {*data}):
        extension = "".join(Path(data[0]).suffixes[-2 if _COMPRESSED.search(data[0]) else -1 :])
        pattern = f"{where}{extension}" if is_glob else f"{where.rstrip('/')}/**/*{extension}"
        raise BatchgenError(
            f"{where} holds {_some(others)} beside {_some(data)}. Choose files with a glob, such "
            f"as -i '{pattern}', and give any others their own -i. For a row for each file, pass "
            "--input-format files."
        )
    if not (format_of(names[0]) or chosen_format or is_glob):
        raise BatchgenError(
            f"{where} has no known extension. It has {_some(names)}: pass --input-format"
        )


def _require_one_split(names: list[str], where: str) -> None:
    """A split is named in the part of each path that differs from the other paths."""
    common = len(os.path.commonpath(names))
    found = [_SPLIT.findall(os.path.normpath(name)[common:]) for name in names]
    shared = set(found[0]).intersection(*found)  # as `eval` is by train_eval and test_eval
    own = ([word for word in words if word not in shared] or words for words in found)
    splits = sorted({words[-1] for words in own if words})
    if len(splits) > 1:
        folder = where.rstrip("/")
        raise BatchgenError(
            f"{where} has the splits {' and '.join(splits)}. Choose one with a glob, such as "
            f"-i '{folder}/**/*{splits[0]}*', or run them all with -i '{folder}/*'."
        )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more


def _partition(name: str, argument: str) -> dict[str, str | None]:
    """Spark, DuckDB and pandas move a column into the names of folders, as Hive does."""
    folders = (part for part in name.split("/")[:-1] if part not in argument.split("/"))
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    null = "__HIVE_DEFAULT_PARTITION__"
    return {key: None if text == null else urllib.parse.unquote(text) for key, text in pairs}


def _download(url: str) -> InputFile:
    """It is read once, as a stream: not every server sends ranges or keeps a connection open."""

    def opener() -> Any:
        import aiohttp
        import fsspec

        timeout = aiohttp.ClientTimeout(connect=_HTTP_TIMEOUT, sock_read=_HTTP_TIMEOUT)
        settings = {"timeout": timeout, "trust_env": True}  # `trust_env` finds a proxy.
        return fsspec.filesystem("http", client_kwargs=settings).open(url, "rb", block_size=0)

    file = InputFile(public_name(url), opener, is_stream=True)
    file.make_repeatable()
    return file
