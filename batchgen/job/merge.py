"""Join the outputs of shards. Whatever can be refused is, before a line is written."""

import contextlib
import dataclasses
import datetime
import io
import itertools
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

from batchgen.formats.disk import DRAFT_SUFFIX, digest_of, stamp
from batchgen.formats.writers.formats import PLAIN, OutputFormat, format_for
from batchgen.formats.writers.stored import StoredOutput
from batchgen.job.convert import convert, destination
from batchgen.job.resume.manifest import InputFingerprint, load_manifest
from batchgen.job.resume.output import EXPORTS_SUFFIX, companions
from batchgen.job.resume.progress import PROGRESS_SUFFIX
from batchgen.job.shards import Shard, shard_from
from batchgen.protocol.defaults import DATE_VARIABLE, Defaults
from batchgen.protocol.errors import BatchgenError, UsageError, differences

log = logging.getLogger("batchgen")

_MISSING_SHOWN = 10


class Merged(NamedTuple):
    shards: int
    requests: int
    failed: int


class _Part(NamedTuple):
    path: Path
    stamp: list[int] | None
    shard: Shard
    settings: dict[str, Any]  # all but --shard
    defaults: Defaults
    environments: list[dict[str, Any]]
    whole: InputFingerprint
    failed: int


def merge_shards(
    paths: list[Path],
    output: Path | None,
    overwrite: bool,
    name: str | None = None,
    flat: bool = False,
) -> Merged:
    """An `output` of None is stdout. `name` and `flat` are the flags for its format."""
    working_files = (DRAFT_SUFFIX, PROGRESS_SUFFIX, EXPORTS_SUFFIX)
    paths = [path for path in paths if path.suffix not in working_files] or paths
    beside = {companion for path in paths for companion in companions(path)}
    target = output or Path("/dev/stdout")
    for path in (*paths, *beside):
        if path.is_file() and target.exists() and path.samefile(target):
            raise BatchgenError(
                f"{target} is also named as a shard, or belongs to one: write somewhere else"
            )

    # A pattern such as part-* also names the shards' journals and manifests.
    parts = [_read_part(path) for path in paths if path.resolve() not in beside]
    parts.sort(key=lambda part: part.shard.index)
    first_of_version: dict[int, _Part] = {}
    for part in parts:
        _require_same_job(parts[0], part)
        _require_same_job(first_of_version.setdefault(part.whole.version, part), part)
    _require_each_once(parts)
    _warn_of_environments(parts)
    if len(first_of_version) > 1:
        log.warning(
            "%s and %s were finished by different releases, so only the lengths of their inputs "
            "were compared.",
            *(part.path for part in first_of_version.values()),
        )

    categories: dict[str, Any] = {}
    stored = [
        StoredOutput(io.BufferedReader(_Reopened(part.path)), str(part.path), categories)
        for part in parts
    ]
    form = format_for(output, name, flat, _common_format(parts, stored))
    with destination(output, form, overwrite) as writer:
        shards = [(one, part.shard) for one, part in zip(stored, parts, strict=True)]
        convert(shards, parts[0].settings.get("--id-field"), writer)
        for part in parts:
            if stamp(part.path) != part.stamp:
                raise BatchgenError(f"{part.path} changed while it was being read")
    return Merged(len(parts), parts[0].whole.requests, sum(part.failed for part in parts))


def _read_part(path: Path) -> _Part:
    if path.is_dir():
        raise BatchgenError(f"{path} is a folder: name the shards' output files")
    # A pattern finds only the journal and manifest of a shard that has no output yet.
    owner = path.with_suffix("") if path.suffix in (".journal", ".manifest") else path
    place = companions(owner)[1]
    manifest, before = load_manifest(place, remedy="copy it again"), stamp(path)
    if manifest is None and not path.exists():
        raise BatchgenError(f"{path} does not exist")
    if manifest is None:
        raise BatchgenError(
            f"{path} has no {place.name} beside it: a shard is written with --shard and "
            "--output-file, and is copied together with its manifest"
        )
    shard, finished = manifest.settings.pop("--shard", None), manifest.finished
    if shard is None:
        raise BatchgenError(f"{owner} is not a shard: it was made without --shard")
    if not finished:
        raise BatchgenError(f"{owner} (shard {shard}) is unfinished: run its command again")
    if owner != path:
        raise BatchgenError(f"{path} is not a shard's output: name {owner}")
    if digest_of(path) not in manifest.outputs:  # By content: a copy has another time and inode.
        raise BatchgenError(
            f"{path} was changed after batchgen wrote it, or is not whole: copy it again, or "
            "delete it and run its command again"
        )
    with contextlib.suppress(UsageError):
        if whole := finished.whole_input:
            shard, failed = shard_from(str(shard)), finished.totals.failed
            environments = [manifest.environment, *manifest.earlier_environments]
            settings, defaults = manifest.settings, manifest.defaults
            return _Part(path, before, shard, settings, defaults, environments, whole, failed)
    raise BatchgenError(f"the manifest of {path} is damaged: copy it again")


def _require_same_job(first: _Part, other: _Part) -> None:
    both = f"{first.path} and {other.path}"
    if first.shard.count != other.shard.count:
        raise BatchgenError(f"{both} are of different splits: {first.shard} and {other.shard}")
    wording = "is {} in one and {} in the other"
    if changes := differences(first.settings, other.settings, wording):
        raise BatchgenError(f"{both} have different settings: {'; '.join(changes.values())}")
    changes = differences(vars(first.defaults), vars(other.defaults), wording)
    changes.pop("date", None)  # It matters only where prompts hold it, which is checked below.
    if changes:
        raise BatchgenError(
            f"{both} were begun by releases with different defaults "
            f"({'; '.join(changes.values())}): run the older shard again with --overwrite"
        )
    a, b = first.whole, other.whole
    if a.date and b.date and a.date != b.date:
        midnight = datetime.datetime.fromisoformat(a.date).replace(tzinfo=datetime.UTC)
        raise BatchgenError(
            f"the chat template wrote different dates into the prompts of {both}: {a.date} and "
            f"{b.date}. Run the second again with --overwrite, and with "
            f"{DATE_VARIABLE}={midnight.timestamp():.0f} in the environment."
        )
    if a.requests != b.requests or (a.version == b.version and a.fingerprint != b.fingerprint):
        sizes = f" ({a.requests:,} and {b.requests:,} requests)" if a.requests != b.requests else ""
        raise BatchgenError(
            f"{both} were made from different input{sizes}: "
            "run every shard again on the same file and --limit."
        )
    if a.model_name != b.model_name:
        raise BatchgenError(
            f"{both} hold OpenAI results that name the model {a.model_name!r} and {b.model_name!r}:"
            " run one again with the other's --model. Finished results are reused."
        )


def _require_each_once(parts: list[_Part]) -> None:
    for one, other in itertools.pairwise(parts):
        if one.shard == other.shard:
            raise BatchgenError(f"shard {one.shard} is given twice: {one.path} and {other.path}")
    count, present = parts[0].shard.count, {part.shard.index for part in parts}
    if lacking := count - len(parts):
        absent = (f"{index}/{count}" for index in range(count) if index not in present)
        listed = ", ".join(itertools.islice(absent, _MISSING_SHOWN))
        if lacking > _MISSING_SHOWN:
            listed += f" and {lacking - _MISSING_SHOWN:,} more"
        subject = f"shard {listed} is" if lacking == 1 else f"shards {listed} are"
        raise BatchgenError(f"{subject} missing: name the outputs of all {count:,}")


def _warn_of_environments(parts: list[_Part]) -> None:
    """As with a job that resumes elsewhere, the results are sound but may differ in rounding."""
    seen = parts[0].environments[:1]
    for part in parts:
        for environment in (e for e in part.environments if e not in seen):
            seen.append(environment)
            moves = "; ".join(differences(seen[0], environment, "is {} and {}").values())
            log.warning(
                "%s and %s ran on different devices or versions, so their rounding may differ: %s.",
                parts[0].path,
                part.path,
                moves,
            )


def _common_format(parts: list[_Part], stored: list[StoredOutput]) -> OutputFormat:
    """Formats keep different things, so a mixture would make a table with holes."""
    paths = {
        dataclasses.replace(one.format, compression=None): part.path
        for one, part in zip(stored, parts, strict=True)
        if one.format
    }
    if len(paths) > 1:
        found = " and ".join(f"{path} is {form}" for form, path in paths.items())
        raise BatchgenError(
            f"{found}: run the shards again with one --output-format. Finished results are reused."
        )
    return next(iter(paths), PLAIN)


class _Reopened(io.RawIOBase):
    """A file that is closed between reads, since there may be more shards than descriptors."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET:
            offset += self._offset if whence == os.SEEK_CUR else self._path.stat().st_size
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        with self._path.open("rb", buffering=0) as file:
            file.seek(self._offset)
            size = file.readinto(buffer) or 0
        self._offset += size
        return size
