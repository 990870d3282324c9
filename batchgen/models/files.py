"""A model's files, in a folder or on the Hugging Face Hub. Only files asked for are downloaded."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError

from batchgen.errors import BatchgenError, UsageError, brief


@dataclass(frozen=True)
class ModelFiles:
    name: str
    revision: str | None = None

    def __post_init__(self) -> None:
        if self.is_folder and self.revision:
            raise UsageError(f"--revision is for models on the hub, and {self.name} is a folder")
        if not self.is_folder and (self.name.startswith((".", "/")) or Path(self.name).is_file()):
            raise BatchgenError(f"{self.name} is not a folder: give a model's folder or hub name")

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    def find(self, file: str) -> Path | None:
        if self.is_folder:
            path = Path(self.name, file)
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except EntryNotFoundError:
            return None
        except GatedRepoError:
            raise BatchgenError(
                f"{self.name} is gated: accept its licence on the hub and set HF_TOKEN"
            ) from None
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            raise BatchgenError(f"cannot fetch {file} of {self.name}: {brief(error)}") from None

    def require(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            hint = "" if self.is_folder else ": check the name, the revision and the network"
            raise BatchgenError(f"cannot find {file} of {self.name}{hint}")
        return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise BatchgenError(f"cannot read {path}: {brief(error)}") from None
    if not isinstance(content, dict):
        raise BatchgenError(f"{path} does not hold a JSON object")
    return content
