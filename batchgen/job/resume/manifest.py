"""The record of what decides a job's results. docs/resuming.md gives its format."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchgen.data.errors import BatchgenError, brief
from batchgen.job.disk import replace_file

FORMAT_VERSION = 1  # of the manifest and its journal together


@dataclass(kw_only=True)
class Manifest:
    settings: dict[str, Any]  # Results with different settings are never mixed.
    environment: dict[str, Any]  # the device and the libraries
    earlier_environments: list[dict[str, Any]] = field(default_factory=list)  # if it moved
    file_digests: dict[str, str] = field(default_factory=dict)  # saves hashing a model again
    outputs: list[str] = field(default_factory=list)  # digests of output files that may be replaced
    finished: dict[str, Any] | None = None

    def save(self, path: Path) -> None:
        content = {"batchgen_manifest": FORMAT_VERSION, **dataclasses.asdict(self)}
        replace_file(path, json.dumps(content, indent=2).encode() + b"\n")


_KINDS: dict[str, Any] = {
    **dict.fromkeys(("settings", "environment", "file_digests"), dict),
    **dict.fromkeys(("earlier_environments", "outputs"), list),
    "finished": dict | None,
}


def load_manifest(path: Path, remedy: str) -> Manifest | None:
    try:
        content = json.loads(path.read_bytes())
        version = content.pop("batchgen_manifest")
        if version != FORMAT_VERSION:
            raise BatchgenError(
                f"{path} has format version {version!r}, and this batchgen reads {FORMAT_VERSION}: "
                f"upgrade batchgen, or {remedy}"
            )
        if wrong := [name for name in content if not isinstance(content[name], _KINDS[name])]:
            raise TypeError(f"{wrong[0]} has the wrong type")
        return Manifest(**content)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BatchgenError(
            f"{path} is not a batchgen manifest ({brief(error)}): {remedy}"
        ) from None
