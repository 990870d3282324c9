"""An output file with its journal and manifest, and the rules for resuming from them.

A run calls `inspect`, `decide`, `reconsider` if it resumes, `begin` and `finish`, in that order.
No result or setting is changed before `begin`, so a refusal or a failed start loses nothing.
"""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from batchgen.formats.disk import AtomicFile, digest_of, make_as_private_as, stamp
from batchgen.formats.writers.formats import OutputFormat, OutputWriter
from batchgen.job.resume.files import JobFiles
from batchgen.job.resume.journal import Journal, JournalIndex, Match
from batchgen.job.resume.manifest import Completion, Manifest, load_manifest
from batchgen.protocol.errors import BatchgenError, differences

log = logging.getLogger("batchgen")

_START_AFRESH = "Use another output, or pass --overwrite to run everything again."
# With these, --max-tokens also decides results that were not cut: by how much of a prompt is kept,
# or through an earlier call.
_WITH_FIXED_LIMIT = {"--truncate", "--program", "--turns-field"}


class ResumableOutput:
    """Holds the job's lock until it is closed.

    Attributes:
        earlier: the manifest that the last run left.
        resumes: whether the journal's results are to be reused.
    """

    _manifest: Manifest  # this run's, from `decide` on
    _file: AtomicFile  # from `begin` on

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self.files = JobFiles(path)
        self.journal = Journal(self.files.journal, path)
        self.earlier: Manifest | None = None
        self.resumes = False
        self._overwrite = overwrite
        self._is_limit_raised = False
        self._finished: Completion | None = None  # if the last run finished
        self._first_stamp = stamp(path)
        self._replaceable: list[str] = []  # digests of the output files that may be replaced
        self._environment_changes: dict[str, str] = {}
        for other in (self.files.manifest, self.files.progress):
            make_as_private_as(self.files.journal, other)

    def close(self) -> None:
        self.journal.close(keep_empty=self.files.manifest.exists())

    def inspect(self) -> None:
        """Read the manifest, and refuse files that are not this job's."""
        try:
            self.earlier = load_manifest(self.files.manifest, "pass --overwrite to start again")
        except BatchgenError:
            if not self._overwrite:
                raise
        if not (self.earlier or self.journal.is_empty or self._overwrite):
            raise BatchgenError(f"{self.journal.path} has no manifest beside it. {_START_AFRESH}")
        self._finished = self.earlier.finished if self.earlier else None
        ours = self.earlier.outputs if self.earlier else []
        if not os.path.exists(self.path):
            return
        if self._finished and self._finished.output == self._first_stamp:
            self._replaceable = ours
            return
        if ours or self._overwrite:
            self._replaceable = [digest_of(self.path)]
        if not self._overwrite and not (ours and self._replaceable[0] in ours):
            fault = "was changed after batchgen wrote it" if ours else "exists"
            raise BatchgenError(f"{self.path} {fault}: move it, or pass --overwrite to replace it")

    def finished_as(self, form: OutputFormat) -> Completion | None:
        """The last run's completion, if its output is untouched and already in this format."""
        finished = self._finished
        if not finished or self._overwrite or finished.output != self._first_stamp:
            return None
        return finished if finished.output_format == str(form) else None

    def decide(self, manifest: Manifest) -> None:
        """Compare this run's settings with the last run's: resume, start afresh or refuse."""
        self._manifest, earlier = manifest, self.earlier
        if earlier is None or (self.journal.is_empty and not earlier.outputs):
            return
        changes = differences(earlier.settings, manifest.settings)
        moves = differences(earlier.environment, manifest.environment)
        if "--truncate" not in earlier.settings:  # Adding it changes only lines that failed.
            changes.pop("--truncate", None)
        if list(moves) == ["attention"]:  # The device is the same, so the user chose the backend.
            change = moves.pop("attention")
            changes["attention"] = change.replace("attention", "--attention-backend")
        if list(changes) == ["--max-tokens"] and self._can_raise_limit(earlier):
            self._is_limit_raised, changes = True, {}

        # A later release is no reason to refuse a finished job, or to discard its results.
        if changes or (self._finished and moves.keys() - {"batchgen"}):
            # If the user has moved a finished output away, its name is free for another job.
            if self._overwrite or (self._finished and not os.path.exists(self.path)):
                return
            what = "begun with other settings" if changes else "finished elsewhere"
            listed = "; ".join((changes or moves).values())
            raise BatchgenError(f"{self.path} was {what}: {listed}. {_START_AFRESH}")

        self._environment_changes = moves
        self.journal.load()
        if self._is_limit_raised:
            self.journal.index.outdate_cut_results()
        self.resumes = self.journal.entries > 0
        if self.resumes:
            left = [earlier.environment] if moves else []
            manifest.earlier_environments = earlier.earlier_environments + left
            return
        totals = self._finished.totals if self._finished else None
        has_results = totals and totals.prompt_tokens  # A program may have made no call.
        if has_results and self._first_stamp and not self._overwrite:
            raise BatchgenError(
                f"{self.path} is finished, and its journal is gone. {_START_AFRESH} To have it in "
                "another format, use `batchgen status` with --export."
            )

    def _can_raise_limit(self, earlier: Manifest) -> bool:
        """Whether each stored result that was not cut is also what this run's limit gives."""
        settings = self._manifest.settings
        old, new = earlier.settings.get("--max-tokens"), settings.get("--max-tokens")
        has_results = not (self._overwrite or self.journal.is_empty)
        if new is None or not has_results or settings.keys() & _WITH_FIXED_LIMIT:
            return False
        if old is not None:
            return bool(new > old)
        with self.journal.path.open("rb") as file:  # The default limit varies by line and model.
            return not JournalIndex(file).has_more_tokens_than(new)

    def reconsider(self, found: int) -> None:
        """Call this after the journal has surveyed the input, and has `found` results for it."""
        lost, example = self.journal.index.count(Match.UNSEEN)
        if self.earlier and "batchgen" in self._environment_changes:
            self._protect_results_of(self.earlier.environment.get("batchgen"))
        if self.earlier and self.earlier.input_changed:  # The last run reported the change.
            self._manifest.input_changed = True
        elif self._overwrite:  # It drops the lost ids, or else runs a finished job again.
            self.resumes = found > 0 and (lost > 0 or not self._finished)
        elif lost:
            is_shard = "--shard" in self._manifest.settings
            part = "this shard of the input" if is_shard else "the input"
            raise BatchgenError(
                f"{part} no longer has {lost:,} of the ids finished for {self.path}, such "
                f"as {example!r}. Pass --overwrite to drop them and keep the rest."
            )
        elif not found and self.journal.entries > 1:
            raise BatchgenError(
                f"{self.path} was made from wholly different requests. {_START_AFRESH}"
            )

    def _protect_results_of(self, release: str | None) -> None:
        """Another release may read an unedited line differently, so a rerun needs --overwrite."""
        changed, example = self.journal.index.count(Match.EDITED)
        if not changed:
            return
        cause = (
            f"{changed:,} of the results for {self.path}, such as that of id {example!r}, were "
            f"made by batchgen {release} from other requests than the input gives today. Either "
            "those lines were edited, or this release reads them differently."
        )
        if self._overwrite:
            log.warning("%s They run again, because of --overwrite.", cause)
            return
        what = "the whole job again" if self._finished else "those lines again and keep the rest"
        raise BatchgenError(
            f"{cause} All results are kept, and `batchgen status` with --export reads them. Go on "
            f"with batchgen {release}, or pass --overwrite to run {what}."
        )

    def keeps_defaults(self) -> bool:
        """A shard keeps its defaults even if it has no results yet, to match the other shards."""
        settings = self._manifest.settings
        is_same_job = self.earlier is not None and self.earlier.settings == settings
        return self.resumes or (is_same_job and "--shard" in settings and not self._overwrite)

    def start_afresh(self, manifest: Manifest) -> None:
        """Unless it `keeps_defaults`, a job gets today's. They can change its settings too."""
        self._manifest = manifest

    @contextlib.contextmanager
    def begin(self, form: OutputFormat) -> Iterator[OutputWriter]:
        """Save the manifest, and yield the writer of a file that `finish` publishes."""
        self.remove_progress()
        if self.resumes:
            if self._finished and (before := self._finished.output_format) != str(form):
                log.warning("%s was %s, and is written again as %s.", self.path, before, form)
            if moves := "; ".join(self._environment_changes.values()):
                log.warning("Resuming, but the rest may differ from an unbroken run: %s.", moves)
            self.journal.drop_unseen_ids()
            if self._is_limit_raised:
                self.journal.record_outdated()
        elif not self.journal.is_empty:
            log.info("Starting afresh: the results in %s are discarded.", self.journal.path)
            self.journal.clear()  # first, so that old results never lie under a new manifest
            self._manifest.earlier_environments.clear()
        self._manifest.outputs = self._replaceable
        self._manifest.save(self.files)
        self._file = AtomicFile(self.path, self.journal.path)
        with (
            contextlib.closing(self._file) as file,
            contextlib.closing(OutputWriter(form, file.write, self.files.output.parent)) as writer,
        ):
            yield writer

    def note_changed_input(self) -> None:
        """Later runs then accept the changed input, and reuse whichever results still match."""
        self._manifest.input_changed = True
        self._manifest.save(self.files)

    def finish(self, completion: Completion) -> None:
        """The steps are ordered so that a crash between any two leaves a job that resumes."""
        manifest, digest = self._manifest, self._file.digest.hexdigest()
        self.journal.sync(now=True)
        if stamp(self.path) not in (None, self._first_stamp) and not self._overwrite:
            raise BatchgenError(f"something else wrote {self.path} while the job ran: move it")
        manifest.outputs = [*self._replaceable, digest]
        manifest.save(self.files)
        self._file.publish()

        completion.output = stamp(self.path)
        manifest.outputs = [digest]
        manifest.finished = completion
        manifest.input_changed = False
        manifest.save(self.files)
        self.remove_progress()

    def remove_progress(self) -> None:
        with contextlib.suppress(OSError):
            self.files.progress.unlink()
