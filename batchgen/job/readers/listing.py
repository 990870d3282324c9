"""From what `-i` names (a file, a folder, a glob or a URL) to the files that hold the data."""

import glob
import logging
import os
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from batchgen.data.errors import BatchgenError, brief
from batchgen.job.readers.files import STDIN, InputFile, Pipe, RemoteFile, local_input, reading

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
# What the Hub, `datasets`, Spark and batchgen itself leave beside the data.
_BESIDE_THE_DATA = re.compile(
    r"(readme|licen[cs]e)(\.txt|\.rst)?|dataset_(infos?|dict)\.json|cache-\w+\.arrow"
    r"|_[^.]*|.*\.(md|py|ya?ml|cff|lock|journal|manifest|batchgen-\w+)",
    re.IGNORECASE,
)
_SPLIT = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test)(?![a-z])")
_SILENT_SECONDS = 300  # before a web server is given up


def format_of(name: str) -> str | None:
    return _FORMATS.get(os.path.splitext(_COMPRESSED.sub("", name.lower()))[1])


def files_of(
    argument: str, is_alone: bool, chosen_format: str | None, own: Sequence[Path]
) -> list[InputFile]:
    """`own` are files that an earlier run of this job wrote, which a folder may hold too."""
    system = None
    if _URL.match(argument) and not os.path.lexists(argument):
        if argument.lower().startswith(("http://", "https://")):
            return [_download(argument)]
        system, path = _file_system(argument)
        if "file" in system.protocol:
            argument, system = path, None
    with reading(_public(argument)):
        found = _remote_files(system, path, argument) if system else _local_files(argument)
    if found is None:
        named = RemoteFile(_public(argument), system, path) if system else None
        return [named or local_input(argument, is_alone)]

    names = [name for name in sorted(found) if not any(_is_same(name, path) for path in own)]
    files = []
    for name in _data_among(names, argument, chosen_format):
        file = RemoteFile(name, system, found[name]) if system else local_input(name, False)
        file.is_listed, file.partition = True, _partition(name, argument)
        files.append(file)
    return files


def _local_files(argument: str) -> dict[str, str] | None:
    """The path of each file by its name, or None if `argument` is itself a file's name."""
    if argument == STDIN or os.path.isfile(argument):
        return None
    if os.path.isdir(argument):
        matches = [argument]
    elif glob.has_magic(argument) and not os.path.lexists(argument):
        matches = glob.glob(os.path.expanduser(argument), recursive=True)
    else:
        return None
    return {path: path for match in matches for path in _walk(match, ())}


def _walk(path: str, above: tuple[str, ...]) -> Iterator[str]:
    """Links are followed, since the Hub's cache is made of them."""
    if not os.path.isdir(path):
        yield path
    elif (real := os.path.realpath(path)) not in above:
        for name in os.listdir(path):
            if not _is_hidden(name):
                yield from _walk(os.path.join(path, name), (*above, real))


def _remote_files(system: Any, path: str, url: str) -> dict[str, str] | None:
    if system.isfile(path) if glob.has_magic(path) else not system.isdir(path):
        system.info(path)  # This raises if there is no such file.
        return None
    found = set()
    for match, facts in system.glob(path, detail=True).items():
        inside = system.find(match) if facts["type"] == "directory" else [match]
        found |= {one for one in inside if not any(map(_is_hidden, one[len(match) :].split("/")))}
    shown = (one for one in found if not _is_hidden(one.rpartition("/")[2]))
    return {f"{url.partition('://')[0]}://{one.lstrip('/')}": one for one in shown}


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "_temporary"))


def _is_same(name: str, path: Path) -> bool:
    return os.path.exists(name) and path.exists() and path.samefile(name)


def _data_among(names: list[str], argument: str, chosen_format: str | None) -> list[str]:
    """The files that are likeliest to be data. A warning names any that might be, and are not."""
    outputs = {name.removesuffix(".manifest") for name in names if name.endswith(".manifest")}

    def doubt(name: str) -> tuple[bool, int]:
        kind = format_of(name)
        rank = 3 if kind is None else 0 if kind == chosen_format else 2 if kind == "text" else 1
        return rank == 3, rank + 2 * (name in outputs)

    where, is_glob = _public(argument), glob.has_magic(argument)
    # A glob such as `*.md` asks for the very files that a folder leaves out.
    candidates = _without_companions(names) or (names if is_glob else [])
    doubts = {name: doubt(name) for name in candidates}
    least = min(doubts.values(), default=None)
    if not names and is_glob:
        raise BatchgenError(f"no file matches {where}")
    if least is None or (least[0] and not (chosen_format or is_glob)):
        found = f"It has {_some(list(doubts))}: pass --input-format" if doubts else ""
        raise BatchgenError(
            f"{where} has no file with the extension of a data set. {found}".strip()
        )

    data = [name for name in doubts if doubts[name] == least]
    if others := [name for name in doubts if doubts[name] != least]:
        log.warning("Not read: %s. To run such a file, give it its own -i.", _some(others))
    if len(data) > 1:
        log.info("Reading %s files: %s", f"{len(data):,}", _some(data))
    if len(splits := _splits(data)) > 1:
        log.warning(
            "%s has the splits %s, and all of them run. For one, give its folder or a glob.",
            where,
            " and ".join(splits),
        )
    return data


def _without_companions(names: list[str]) -> list[str]:
    saved = {os.path.dirname(name) for name in names if name.endswith("dataset_info.json")}

    def is_companion(folder: str, name: str) -> bool:
        return bool(_BESIDE_THE_DATA.fullmatch(name)) or (name == "state.json" and folder in saved)

    return [name for name in names if not is_companion(*os.path.split(name))]


def _splits(names: list[str]) -> list[str]:
    """Such as `train` and `test`, in the part of each path that tells it from the others."""
    common = len(os.path.commonpath(names))
    found = (_SPLIT.findall(os.path.normpath(name)[common:].lower()) for name in names)
    return sorted({words[-1] for words in found if words})


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more


def _partition(name: str, argument: str) -> dict[str, str | None]:
    """Spark, DuckDB and pandas move a column into the names of folders, as Hive does."""
    folders = (part for part in name.split("/")[:-1] if part not in argument.split("/"))
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    null = "__HIVE_DEFAULT_PARTITION__"
    return {key: None if text == null else urllib.parse.unquote(text) for key, text in pairs}


def _file_system(url: str, **settings: Any) -> Any:
    import fsspec  # A job on local files should not wait for it.

    try:
        return fsspec.url_to_fs(url, **settings)
    except Exception as error:  # A missing package is named in the message, which is the remedy.
        raise BatchgenError(f"cannot read {_public(url)}: {brief(error)}") from None


def _download(url: str) -> InputFile:
    """Not every web server sends a part of a file, or keeps a connection open for a long job."""

    def opened() -> Any:
        import aiohttp

        timeout = aiohttp.ClientTimeout(connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
        settings = {"timeout": timeout, "trust_env": True}  # The latter finds a proxy.
        system, _ = _file_system(url, client_kwargs=settings)
        return system.open(url, "rb", block_size=0)

    file = Pipe(re.split("[?#]", _public(url))[0], opened)  # A query may hold a signature.
    file.make_repeatable()
    return file


def _public(url: str) -> str:
    """Without a password."""
    return re.sub(r"(?<=://)[^/@]*:[^/@]*@", "", url)
