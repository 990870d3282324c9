"""The record of what decides a job's results. docs/resuming.md gives its format."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchgen.errors import BatchgenError, brief, shown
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


def load_manifest(path: Path) -> Manifest | None:
    try:
        content = json.loads(path.read_bytes())
        version = content.pop("batchgen_manifest")
        if version != FORMAT_VERSION:
            raise BatchgenError(
                f"{path} has format version {version}, and this batchgen reads {FORMAT_VERSION}: "
                "upgrade batchgen, or pass --overwrite to start again"
            )
        return Manifest(**content)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BatchgenError(
            f"{path} is not a batchgen manifest ({brief(error)}): move it, or pass --overwrite"
        ) from None


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    """For each name whose value has changed, a phrase that says how. Absent means null."""
    changed = {}
    for name in {**old, **new}:
        before, after = old.get(name), new.get(name)
        if before == after:
            continue
        if isinstance(before, dict) and isinstance(after, dict):
            changed[name] = f"{name} differs in {', '.join(list(differences(before, after))[:5])}"
        else:
            was, now = ("unset" if x is None else shown(x) for x in (before, after))
            changed[name] = f"{name} was {was} and is now {now}"
    return changed
