"""The record of what decides a job's results. docs/resuming.md gives its format."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchgen.formats.disk import replace_file
from batchgen.formats.validation import validated
from batchgen.formats.writers.derived import ColumnFlags, TableLayout, layout_for
from batchgen.job.resume.files import JobFiles
from batchgen.job.resume.migrations import from_version_1
from batchgen.job.summary import Totals
from batchgen.protocol.defaults import Defaults
from batchgen.protocol.errors import BatchgenError, UsageError, brief
from batchgen.protocol.options import flag_name
from batchgen.protocol.sampling_params import FIELDS

FORMAT_VERSION = 2  # of the manifest and its journal together


@dataclass(frozen=True, kw_only=True)
class InputFingerprint:
    """What all shards of one job have in common."""

    requests: int  # of all shards together
    fingerprint: str | None  # None if the shard was finished under format version 1
    fingerprint_v1: str  # Version 1 hashed the error message of a line that cannot be parsed.
    model_name: str | None  # set if OpenAI results quote it
    date: str | None = None  # set if the chat template writes it into prompts


@dataclass(frozen=True, kw_only=True)
class ProgramShape:
    """What `merge` needs to interleave the rows that a program has returned in one shard."""

    digest: str  # of the program's file
    columns: dict[str, int]  # that it added, each with the input's first position that had it
    row_counts: str  # for each row of the input: uint32, compressed with zlib, in base64


@dataclass(kw_only=True)
class Completion:
    signature: str | None  # recognises an unchanged job without reading its input
    watched: list[str]  # files that the options lead to, and that are part of the signature
    totals: Totals
    summary_settings: dict[str, Any]
    whole_input: InputFingerprint | None = None  # set for a shard
    program: ProgramShape | None = None  # set for a shard of a --program job
    output: list[int] | None = None  # the output file's `stamp`
    output_format: str = "JSONL"  # as messages name it


@dataclass(kw_only=True)
class Manifest:
    settings: dict[str, Any]  # Results with different settings are never mixed.
    defaults: Defaults  # A resumed job uses these, and not today's.
    environment: dict[str, Any]  # the device and the libraries
    earlier_environments: list[dict[str, Any]] = field(default_factory=list)  # of past runs
    file_digests: dict[str, str] = field(default_factory=dict)  # saves hashing a model again
    outputs: list[str] = field(default_factory=list)  # digests of output files that may be replaced
    finished: Completion | None = None
    input_changed: bool = False  # whether a run was stopped because its input was rewritten
    columns: ColumnFlags = field(default_factory=ColumnFlags)  # of the latest run
    labels: tuple[str, ...] | None = None  # see `TableLayout`

    def layout(self, flags: ColumnFlags) -> TableLayout:
        """For a merge or an export, whose `flags` override the job's."""
        if flags and "--program" in self.settings:
            raise UsageError("--output-field and --expand-json are not for a --program's output")
        stored = {name: self.settings.get(flag_name(name)) for name in FIELDS}
        sampling = {name: value for name, value in stored.items() if value is not None}
        id_field = self.settings.get("--id-field")
        return layout_for(flags.over(self.columns), sampling, id_field, self.labels)

    def save(self, files: JobFiles) -> None:
        content = {"batchgen_manifest": FORMAT_VERSION, **dataclasses.asdict(self)}
        replace_file(files.manifest, json.dumps(content, indent=2).encode() + b"\n", files.journal)


def load_manifest(path: Path, remedy: str) -> Manifest | None:
    try:
        content = json.loads(path.read_bytes())
        version = content.pop("batchgen_manifest")
        if version == 1:
            content = from_version_1(content, path.stat().st_mtime)
        elif version != FORMAT_VERSION:
            raise BatchgenError(
                f"{path} has format version {version!r}, and this batchgen reads {FORMAT_VERSION}: "
                f"upgrade batchgen, or {remedy}"
            )
        manifest = validated(Manifest, content)
        unknown = content.keys() - vars(manifest)
        unknown |= content["defaults"].keys() - vars(manifest.defaults)
        if unknown:  # Saving the manifest again would lose them.
            raise ValueError(f"it has the unknown key {min(unknown)}")
        return manifest
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BatchgenError(
            f"{path} is not a batchgen manifest ({brief(error)}): {remedy}"
        ) from None
