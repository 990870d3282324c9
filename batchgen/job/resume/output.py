"""An output file with its journal and manifest, and whether a run may go on from them."""

import contextlib
import logging
import os
from pathlib import Path

from batchgen.formats.disk import (
    AtomicFile,
    digest_of,
    make_as_private_as,
    open_as_private_as,
    stamp,
)
from batchgen.job.resume.journal import Journal
from batchgen.job.resume.manifest import Completion, Manifest, load_manifest
from batchgen.job.resume.progress import progress_path
from batchgen.protocol.errors import BatchgenError, differences

log = logging.getLogger("batchgen")

EXPORTS_SUFFIX = ".batchgen-exports"
_AFRESH = "Use another output, or pass --overwrite to run everything again."


def companions(output: Path) -> tuple[Path, Path]:
    """The journal and the manifest."""
    target = output.resolve()
    return target.with_name(target.name + ".journal"), target.with_name(target.name + ".manifest")


def note_export(output: Path, export: Path) -> None:
    """An export may lie in the job's input folder, and the next run must not read it as input."""
    notes = Path(f"{output.resolve()}{EXPORTS_SUFFIX}")
    if export.resolve() in exports_of(output):
        return
    with (
        contextlib.suppress(OSError),
        open_as_private_as(companions(output)[0], notes, "ab") as file,
    ):
        file.write(os.fsencode(os.path.relpath(export.resolve(), notes.parent)) + b"\n")


def exports_of(output: Path) -> list[Path]:
    notes = Path(f"{output.resolve()}{EXPORTS_SUFFIX}")
    names = notes.read_bytes().splitlines() if os.access(notes, os.R_OK) else []
    return [(notes.parent / os.fsdecode(name)).resolve() for name in names]


class ResumableOutput:
    """Nothing that exists is changed before `begin`, so a refusal or a failed start loses nothing.

    Attributes:
        earlier: the manifest that was found.
        resumes: whether `decide` has kept the journal's results.
    """

    def __init__(self, output: Path, overwrite: bool) -> None:
        self.path, self._overwrite = output, overwrite
        journal_path, self._manifest_path = companions(output)
        self.progress_path = progress_path(output)
        self.journal = Journal(journal_path, output)
        self.earlier: Manifest | None = None
        self.resumes = False
        self._other_release: str | None = None  # that ran the job last, if it is not this one
        self._replaceable: list[str] = []
        self._has_new_input = False
        self._moves = ""  # how the device or the libraries have changed
        self._found = stamp(output)
        for path in (self._manifest_path, self.progress_path):
            make_as_private_as(journal_path, path)

    def close(self) -> None:
        self.journal.close(keep_empty=self._manifest_path.exists())

    def inspect(self) -> None:
        """Refuse files that are not this job's."""
        try:
            remedy = "pass --overwrite to start again"
            self.earlier = earlier = load_manifest(self._manifest_path, remedy)
        except BatchgenError:
            if not self._overwrite:
                raise
            earlier = None
        if not (earlier or self.journal.is_empty or self._overwrite):
            raise BatchgenError(f"{self.journal.path} has no manifest beside it. {_AFRESH}")
        if not os.path.exists(self.path):
            return
        if earlier and earlier.finished and earlier.finished.output == stamp(self.path):
            self._replaceable = earlier.outputs
            return
        refusal = "was changed after batchgen wrote it" if earlier and earlier.outputs else "exists"
        if earlier or self._overwrite:
            self._replaceable = [digest_of(self.path)]
        if not self._overwrite and not (earlier and self._replaceable[0] in earlier.outputs):
            raise BatchgenError(
                f"{self.path} {refusal}: move it, or pass --overwrite to replace it"
            )

    def decide(self, now: Manifest) -> None:
        """Resume, start afresh, or refuse."""
        earlier = self.earlier
        if earlier is None or (self.journal.is_empty and not earlier.outputs):
            return
        changes = differences(earlier.settings, now.settings)
        moves = differences(earlier.environment, now.environment)
        if "--truncate" not in earlier.settings:  # Adding it changes only lines that failed.
            changes.pop("--truncate", None)
        if list(moves) == ["attention"]:  # The device is the same, so the user chose the backend.
            changes["attention"] = moves.pop("attention").replace(
                "attention", "--attention-backend"
            )

        # A later release is no reason to refuse a finished job, or to discard its results.
        was_finished_elsewhere = earlier.finished and moves.keys() - {"batchgen"}
        if changes or was_finished_elsewhere:
            # If the user has moved a finished output away, its name is free for another job.
            if self._overwrite or (earlier.finished and not os.path.exists(self.path)):
                return
            what = "begun with other settings" if changes else "finished elsewhere"
            listed = "; ".join((changes or moves).values())
            raise BatchgenError(f"{self.path} was {what}: {listed}. {_AFRESH}")
        self._moves = "; ".join(moves.values())
        if "batchgen" in moves:
            self._other_release = earlier.environment.get("batchgen")
        self.journal.load()
        self.resumes = self.journal.entries > 0
        if self.resumes:
            left = [earlier.environment] if moves else []
            now.earlier_environments = earlier.earlier_environments + left
        elif earlier.finished and self._found and not self._overwrite:
            totals = earlier.finished.totals
            if totals.requests > totals.failed:
                raise BatchgenError(
                    f"{self.path} is finished, and its journal is gone. {_AFRESH} To have it in "
                    "another format, use `batchgen status` with --export."
                )

    def reconsider(self, found: int) -> None:
        """Call this once the journal has surveyed the input, and has `found` results for it."""
        dropped, example = self.journal.unmatched(in_input=False)
        if self._other_release:
            self._protect_older_results()
        if self.earlier and self.earlier.input_changed:  # The last run reported the change.
            self._has_new_input = True
        elif self._overwrite:  # It drops the lost ids, or else runs a finished job again.
            self.resumes = bool(found and (dropped or not (self.earlier and self.earlier.finished)))
        elif dropped:
            is_shard = self.earlier and "--shard" in self.earlier.settings
            part = "this shard of the input" if is_shard else "the input"
            raise BatchgenError(
                f"{part} no longer has {dropped:,} of the ids finished for {self.path}, such "
                f"as {example!r}. Pass --overwrite to drop them and keep the rest."
            )
        elif not found and self.journal.entries > 1:
            raise BatchgenError(f"{self.path} was made from wholly different requests. {_AFRESH}")

    def _protect_older_results(self) -> None:
        """Within one release, a request that differs from the stored one was edited by the user.

        Across releases the line may be the same, so its result is replaced only on request.
        """
        changed, example = self.journal.unmatched(in_input=True)
        if not changed:
            return
        cause = (
            f"{changed:,} of the results for {self.path}, such as that of id {example!r}, were "
            f"made by batchgen {self._other_release} from other requests than the input gives "
            "today. Either those lines were edited, or this release reads them differently."
        )
        if self._overwrite:
            log.warning("%s They run again, because of --overwrite.", cause)
            return
        is_finished = self.earlier and self.earlier.finished
        what = "the whole job again" if is_finished else "those lines again and keep the rest"
        raise BatchgenError(
            f"{cause} All results are kept, and `batchgen status` with --export reads them. Go on "
            f"with batchgen {self._other_release}, or pass --overwrite to run {what}."
        )

    def keeps_defaults(self, now: Manifest) -> bool:
        """A shard keeps its defaults even if it has no results yet, to match the other shards."""
        is_same_job = self.earlier is not None and self.earlier.settings == now.settings
        return self.resumes or (is_same_job and "--shard" in now.settings and not self._overwrite)

    def begin(self, now: Manifest) -> AtomicFile:
        self.remove_progress()
        if self.resumes:
            if self._moves:
                log.warning(
                    "Resuming, but the rest may differ from an unbroken run: %s.", self._moves
                )
            self.journal.drop_lost_ids()
        elif not self.journal.is_empty:
            log.info("Starting afresh: the results in %s are discarded.", self.journal.path)
            self.journal.clear()  # first, so that old results never lie under a new manifest
            now.earlier_environments.clear()
        now.outputs, now.input_changed = self._replaceable, self._has_new_input
        now.save(self._manifest_path, self.journal.path)
        return AtomicFile(self.path, self.journal.path)

    def note_changed_input(self, now: Manifest) -> None:
        """Later runs then take the input as it is, and reuse whichever results still fit."""
        now.input_changed = True
        now.save(self._manifest_path, self.journal.path)

    def finish(self, now: Manifest, draft: AtomicFile, completion: Completion) -> None:
        """In this order, a crash between any two steps leaves a job that resumes."""
        self.journal.sync(now=True)
        if stamp(self.path) not in (None, self._found) and not self._overwrite:
            raise BatchgenError(f"something else wrote {self.path} while the job ran: move it")
        now.outputs = [*self._replaceable, draft.digest.hexdigest()]
        now.save(self._manifest_path, self.journal.path)
        draft.publish()
        completion.output = stamp(self.path)
        now.outputs, now.finished, now.input_changed = now.outputs[-1:], completion, False
        now.save(self._manifest_path, self.journal.path)
        self.remove_progress()

    def remove_progress(self) -> None:
        with contextlib.suppress(OSError):
            self.progress_path.unlink()
