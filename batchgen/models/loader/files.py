"""A model's files, in a folder or on the Hugging Face Hub. Only files asked for are downloaded."""

import errno
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from batchgen.protocol.errors import BatchgenError, UsageError, brief, shown

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


@dataclass
class ModelFiles:
    """The first file that comes from the hub fixes the commit of all later ones."""

    name: str
    revision: str | None = None
    snapshot: Path | None = field(default=None, init=False)  # that commit's folder in the cache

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
            path = Path(hf_hub_download(self.name, file, revision=self._pinned))
        except LocalEntryNotFoundError as error:
            self._require_absence(file, error)
            return None
        except EntryNotFoundError:
            return None
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            raise self._failure(file, error) from None
        self.snapshot = self.snapshot or path.parents[file.count("/")]
        return path

    def glance(self, file: str) -> Path | None:
        """`find`, for a file that few models have. Offline, an uncached one counts as absent."""
        try:
            return self.find(file) if self.is_reachable(file) else None
        except BatchgenError:
            if self.snapshot:
                return None
            raise

    def commit(self) -> str | None:
        """The hub commit in use, or None for a folder. It fetches a small file if none is known."""
        if not (self.is_folder or self.snapshot or any(map(self.glance, _TOKENIZER_FILES))):
            self.require("config.json")
        return self.snapshot.name if self.snapshot else None

    @property
    def reference(self) -> Path | None:
        """The cache's `refs` file, which records the commit that `revision` points to."""
        return self.snapshot and self.snapshot.parents[1] / "refs" / (self.revision or "main")

    @property
    def _pinned(self) -> str | None:
        return self.snapshot.name if self.snapshot else self.revision

    def require(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            hint = "" if self.is_folder else ": check the name and the revision"
            raise BatchgenError(f"cannot find {file} of {self.name}{hint}")
        return path

    def is_reachable(self, file: str) -> bool:
        """False if we are offline, and the cache does not say whether the file exists."""
        return self.is_folder or not constants.HF_HUB_OFFLINE or not self._is_unknown(file)

    def _require_absence(self, file: str, error: LocalEntryNotFoundError) -> None:
        """Raise unless the file is known not to exist. `error` may also mean a network failure."""
        if _status(error.__cause__) == 404 or not self._is_unknown(file):
            return
        if not constants.HF_HUB_OFFLINE:
            raise self._failure(file, error.__cause__ or error) from None
        remedy = f"unset it for one run, or run `hf download {self.name}` where there is a network"
        if self.snapshot:
            remedy += f". If the model has no such file, give its folder instead: {self.snapshot}"
        raise BatchgenError(
            f"HF_HUB_OFFLINE is set, and {file} of {self.name} is not in the cache: {remedy}"
        ) from None

    def _is_unknown(self, file: str) -> bool:
        """Whether the cache has neither the file nor a record that it does not exist."""
        try:
            return try_to_load_from_cache(self.name, file, revision=self._pinned) is None
        except HFValidationError as error:
            raise self._failure(file, error) from None

    def _failure(self, file: str, error: BaseException) -> BatchgenError:
        name = self.name
        if isinstance(error, HFValidationError):
            message = f"{shown(name)} is neither a folder nor a hub name such as owner/model"
        elif isinstance(error, GatedRepoError):
            message = f"{name} is gated: accept its licence on the hub, and set HF_TOKEN"
        elif isinstance(error, RevisionNotFoundError):
            message = f"{name} has no revision {shown(self.revision)}: check --revision"
        elif isinstance(error, RepositoryNotFoundError) or _status(error) in (401, 403):
            message = (
                f"{name} is not a folder, and the hub does not offer it: check the spelling, and "
                "set HF_TOKEN if it is private"
            )
        elif isinstance(error, OSError) and error.errno == errno.ENOSPC:
            message = f"the disk has no room for {file} of {name}: free some, or set HF_HOME"
        else:
            message = (
                f"cannot fetch {file} of {name} ({brief(error)}): check the network, or set "
                "HF_HUB_OFFLINE=1 to use only the cache"
            )
        return BatchgenError(message)


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise BatchgenError(f"cannot read {path}: {brief(error)}") from None
    if not isinstance(content, dict):
        raise BatchgenError(f"{path} does not hold a JSON object")
    return content
