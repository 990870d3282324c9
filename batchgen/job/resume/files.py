"""The files that a job keeps beside its output. docs/resuming.md describes each."""

import contextlib
import os
from pathlib import Path

from batchgen.formats.disk import PARTIAL_SUFFIX, open_as_private_as

_PROGRESS_SUFFIX = ".batchgen-progress"
_EXPORTS_SUFFIX = ".batchgen-exports"
WORKING_SUFFIXES = (PARTIAL_SUFFIX, _PROGRESS_SUFFIX, _EXPORTS_SUFFIX)


class JobFiles:
    def __init__(self, output: Path) -> None:
        self.output = output.resolve()
        self.journal = Path(f"{self.output}.journal")
        self.manifest = Path(f"{self.output}.manifest")
        self.progress = Path(f"{self.output}{_PROGRESS_SUFFIX}")
        self._exports = Path(f"{self.output}{_EXPORTS_SUFFIX}")
        partial = Path(f"{self.output}{PARTIAL_SUFFIX}")
        self.all = (self.output, self.journal, self.manifest, self.progress, self._exports, partial)

    def read_exports(self) -> list[Path]:
        """The files that `status --export` has written, which may lie in the input folder."""
        names = self._exports.read_bytes().splitlines() if os.access(self._exports, os.R_OK) else []
        return [(self.output.parent / os.fsdecode(name)).resolve() for name in names]

    def add_export(self, export: Path) -> None:
        if export.resolve() in self.read_exports():
            return
        name = os.path.relpath(export.resolve(), self.output.parent)
        with (
            contextlib.suppress(OSError),  # The job's folder may be read-only.
            open_as_private_as(self.journal, self._exports, "ab") as file,
        ):
            file.write(os.fsencode(name) + b"\n")
