"""A model's files, in a folder or on the Hugging Face Hub. Only files asked for are downloaded."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, LocalEntryNotFoundError

from batchgen.errors import BatchgenError, UsageError, brief

log = logging.getLogger("batchgen")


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
        except LocalEntryNotFoundError as error:
            self._require_absence(file, error)
            return None
        except EntryNotFoundError:
            return None
        except GatedRepoError:
            raise BatchgenError(
                f"{self.name} is gated: accept its licence on the hub and set HF_TOKEN"
            ) from None
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            raise BatchgenError(f"cannot fetch {file} of {self.name}: {brief(error)}") from None

    def _require_absence(self, file: str, error: LocalEntryNotFoundError) -> None:
        """The client raises this both when a file is missing and when it could not ask."""
        response = getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) == 404:
            return
        if try_to_load_from_cache(self.name, file, revision=self.revision) is not None:
            return  # The hub has said before that there is no such file.
        if not constants.HF_HUB_OFFLINE:
            cause = brief(error.__cause__ or error)
            raise BatchgenError(f"cannot ask the hub for {file} of {self.name}: {cause}") from None
        log.warning("Offline, and %s of %s is not cached: taking it to be absent.", file, self.name)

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
