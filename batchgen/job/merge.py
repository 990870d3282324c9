"""Joins the outputs of shards, after checking that together they are one whole job."""

import contextlib
import datetime
import io
import itertools
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

from batchgen.formats.disk import digest_of, stamp
from batchgen.formats.writers.derived import ColumnFlags, TableLayout
from batchgen.formats.writers.formats import PLAIN, OutputFormat, format_for
from batchgen.formats.writers.stored import StoredOutput
from batchgen.job.convert import Url, convert, destination, named
from batchgen.job.programs.output import merge_rows
from batchgen.job.resume.files import WORKING_SUFFIXES, JobFiles
from batchgen.job.resume.manifest import InputFingerprint, Manifest, ProgramShape, load_manifest
from batchgen.job.shards import Shard, shard_from
from batchgen.protocol.defaults import DATE_VARIABLE
from batchgen.protocol.errors import BatchgenError, UsageError, differences

log = logging.getLogger("batchgen")

_MAX_MISSING_SHOWN = 10


class Merged(NamedTuple):
    shards: int
    requests: int
    failed: int


class _ShardOutput(NamedTuple):
    path: Path
    stamp: list[int] | None
    shard: Shard
    manifest: Manifest  # without --shard in its settings
    whole: InputFingerprint
    failed: int
    program: ProgramShape | None


def merge_shards(
    paths: list[Path],
    output: Path | Url | None,
    overwrite: bool,
    name: str | None,
    flat: bool,
    columns: ColumnFlags,
) -> Merged:
    """An `output` of None is stdout. The last three are the flags for its format."""
    # A pattern such as part-* also matches the files that the shards keep beside their outputs.
    paths = [path for path in paths if path.suffix not in WORKING_SUFFIXES] or paths
    beside = {path for files in map(JobFiles, paths) for path in (files.journal, files.manifest)}
    target = output or Path("/dev/stdout")
    exists = isinstance(target, Path) and target.exists()
    if exists and any(path.is_file() and path.samefile(str(target)) for path in (*paths, *beside)):
        raise BatchgenError(
            f"{target} is also named as a shard, or belongs to one: write somewhere else"
        )

    parts = [_read_part(path) for path in paths if path.resolve() not in beside]
    parts.sort(key=lambda part: part.shard.index)
    for part in parts:
        _require_same_settings(parts[0], part)
        _require_same_input(parts[0], part)
        if (ours := parts[0].program) and part.program and ours.digest != part.program.digest:
            raise BatchgenError(
                f"{parts[0].path} and {part.path} were made by different programs: run the older "
                "shard again. Its finished calls are reused."
            )
    _require_each_once(parts)
    _warn_of_environments(parts)

    categories: dict[str, Any] = {}
    stored = [
        StoredOutput(io.BufferedReader(_Reopened(part.path)), str(part.path), categories)
        for part in parts
    ]
    layout = parts[0].manifest.layout(columns)
    flat = flat or parts[0].program is not None
    form = format_for(named(output), name, flat, _common_format(parts, stored), layout)
    with destination(output, form, overwrite, parts[0].path) as writer:
        pairs = list(zip(stored, parts, strict=True))
        if shaped := [(one, part.program) for one, part in pairs if part.program]:
            merge_rows(shaped, writer)
        else:
            shards = [(one, part.shard) for one, part in pairs]
            convert(shards, parts[0].manifest.settings.get("--id-field"), writer)
        for part in parts:
            if stamp(part.path) != part.stamp:
                raise BatchgenError(f"{part.path} changed while it was being read")
    return Merged(len(parts), parts[0].whole.requests, sum(part.failed for part in parts))


def _read_part(path: Path) -> _ShardOutput:
    if path.is_dir():
        raise BatchgenError(f"{path} is a folder: name the shards' output files")
    # A pattern finds only the journal and manifest of a shard that has no output yet.
    owner = path.with_suffix("") if path.suffix in (".journal", ".manifest") else path
    place = JobFiles(owner).manifest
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
            failed = finished.totals.failed
            return _ShardOutput(
                path, before, shard_from(str(shard)), manifest, whole, failed, finished.program
            )
    raise BatchgenError(f"the manifest of {path} is damaged: copy it again")


def _require_same_settings(first: _ShardOutput, other: _ShardOutput) -> None:
    both = f"{first.path} and {other.path}"
    if first.shard.count != other.shard.count:
        raise BatchgenError(f"{both} are of different splits: {first.shard} and {other.shard}")
    wording = "is {} in one and {} in the other"
    if changes := differences(first.manifest.settings, other.manifest.settings, wording):
        raise BatchgenError(f"{both} have different settings: {'; '.join(changes.values())}")
    changes = differences(vars(first.manifest.defaults), vars(other.manifest.defaults), wording)
    changes.pop("date", None)  # It matters only if it is in the prompts.
    if changes:
        raise BatchgenError(
            f"{both} were begun by releases with different defaults "
            f"({'; '.join(changes.values())}): run the older shard again with --overwrite"
        )


def _require_same_input(first: _ShardOutput, other: _ShardOutput) -> None:
    both = f"{first.path} and {other.path}"
    a, b = first.whole, other.whole
    if a.date and b.date and a.date != b.date:
        midnight = datetime.datetime.fromisoformat(a.date).replace(tzinfo=datetime.UTC)
        raise BatchgenError(
            f"the chat template wrote different dates into the prompts of {both}: {a.date} and "
            f"{b.date}. Run the second again with --overwrite, and with "
            f"{DATE_VARIABLE}={midnight.timestamp():.0f} in the environment."
        )
    if a.fingerprint and b.fingerprint:
        is_same = a.fingerprint == b.fingerprint
    else:
        is_same = a.fingerprint_v1 == b.fingerprint_v1
    if not is_same and a.requests == b.requests and bool(a.fingerprint) != bool(b.fingerprint):
        older = other if a.fingerprint else first
        raise BatchgenError(
            f"{both} were finished by different releases, and either their input differs or an "
            f"invalid line's error message does: run the command of {older.path} again with this "
            "release, and then merge. Finished results are reused."
        )
    if not is_same:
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


def _require_each_once(parts: list[_ShardOutput]) -> None:
    for one, other in itertools.pairwise(parts):
        if one.shard == other.shard:
            raise BatchgenError(f"shard {one.shard} is given twice: {one.path} and {other.path}")
    count, present = parts[0].shard.count, {part.shard.index for part in parts}
    if lacking := count - len(parts):
        absent = (f"{index}/{count}" for index in range(count) if index not in present)
        listed = ", ".join(itertools.islice(absent, _MAX_MISSING_SHOWN))
        if lacking > _MAX_MISSING_SHOWN:
            listed += f" and {lacking - _MAX_MISSING_SHOWN:,} more"
        subject = f"shard {listed} is" if lacking == 1 else f"shards {listed} are"
        raise BatchgenError(f"{subject} missing: name the outputs of all {count:,}")


def _warn_of_environments(parts: list[_ShardOutput]) -> None:
    """As with a job that resumes elsewhere, the results are sound but may differ in rounding."""
    seen = [parts[0].manifest.environment]
    for part in parts:
        for environment in (part.manifest.environment, *part.manifest.earlier_environments):
            if environment in seen:
                continue
            seen.append(environment)
            moves = "; ".join(differences(seen[0], environment, "is {} and {}").values())
            log.warning(
                "%s and %s ran on different devices or versions, so their rounding may differ: %s.",
                parts[0].path,
                part.path,
                moves,
            )


def _common_format(parts: list[_ShardOutput], stored: list[StoredOutput]) -> OutputFormat:
    """Formats keep different fields, so shards of mixed formats would give a table with gaps."""
    paths = {
        OutputFormat(
            one.format.name, one.format.flat, layout=TableLayout(part.manifest.columns)
        ): part.path
        for one, part in zip(stored, parts, strict=True)
        if one.format
    }
    if len(paths) > 1:
        found = " and ".join(f"{path} is {form}" for form, path in paths.items())
        raise BatchgenError(
            f"{found}: run the shards again with the same output flags. Results are reused."
        )
    return next(iter(paths), PLAIN)


class _Reopened(io.RawIOBase):
    """A file that is closed between reads, since there may be more shards than file descriptors."""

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
