"""One run of a job. Everything that can be refused is checked before the weights load.

LineReader -> Window -> Recorder -> engine      requests
OutputWriter <- Window <- Recorder <- engine    results, which the window puts in order
"""

import contextlib
import dataclasses
import logging
import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from batchgen.cluster.protocol import Description, Executor
from batchgen.engine.interface import Engine, Stats
from batchgen.formats.disk import is_stream
from batchgen.formats.readers.files import InputChanged
from batchgen.formats.readers.source import Source
from batchgen.formats.writers.flat import Entry
from batchgen.formats.writers.formats import OutputWriter, open_stream, stream_writer
from batchgen.formats.writers.results import outcome_of, result_line
from batchgen.job.config import Job, ProgressCallback
from batchgen.job.draft_file import DraftFile
from batchgen.job.executors import ExecutorFactory, executor_factory
from batchgen.job.programs.call_recorder import CallRecorder
from batchgen.job.programs.engine import ProgramEngine
from batchgen.job.programs.output import ProgramOutput
from batchgen.job.programs.program import load_program
from batchgen.job.programs.turns import answer_in_turn
from batchgen.job.reader import InputLine, LineReader, count_requests, read_requests
from batchgen.job.recorder import Recorder
from batchgen.job.resume import identity
from batchgen.job.resume.files import JobFiles
from batchgen.job.resume.manifest import Completion, InputFingerprint, Manifest
from batchgen.job.resume.output import ResumableOutput
from batchgen.job.resume.progress import Counts, ProgressWriter
from batchgen.job.summary import Summary, check_summary_path
from batchgen.job.window import Finished, Window
from batchgen.platforms.garbage import rare_collections
from batchgen.protocol.defaults import Defaults
from batchgen.protocol.errors import BatchgenError, UsageError
from batchgen.protocol.options import flag_name
from batchgen.protocol.pooling import activity
from batchgen.protocol.request import Request, Result
from batchgen.protocol.sampling_params import given, needs_temperature

log = logging.getLogger("batchgen")

_MAX_FAILURES_SHOWN = 5
# The next run retries these lines.
_TRANSIENT_ERRORS = {"out_of_memory", "worker_died", "invalid_image", "invalid_file"}


def run_job(job: Job, progress: ProgressCallback) -> Summary:
    job.output_format.check()
    path = job.output if job.output and not is_stream(job.output) else None
    with contextlib.ExitStack() as cleanup:
        source = _open_source(job, JobFiles(path) if path else None, cleanup)
        run = _JobRun(job, source, progress, cleanup)
        if path:
            with contextlib.closing(ResumableOutput(path, job.overwrite)) as output:
                run.to_file(output)
        else:
            run.to_stream()
    if job.summary:
        run.summary.save(job.summary, path)
    return run.summary


def _open_source(job: Job, files: JobFiles | None, cleanup: contextlib.ExitStack) -> Source:
    """Open the input, and refuse a job whose files would overwrite it or each other."""
    summary = [job.summary] if job.summary else []
    # A job may write into the folder that it reads. Those files are not input for its next run.
    not_input = []
    if files and files.manifest.exists():
        not_input = [files.output, *summary, *files.read_exports()]
    source = Source(job.input, job.rows.is_prompt, not_input)
    cleanup.callback(source.close)

    if files and job.summary and job.summary.resolve() in files.all:
        raise BatchgenError(f"--summary {job.summary} is also the output: choose another file")
    written = [job.output or Path("/dev/stdout"), *summary, *(files.all if files else ())]
    for path in filter(os.path.exists, written):
        if source.holds(path):
            raise BatchgenError(f"{path} is the input file: write somewhere else")
    if job.summary:
        check_summary_path(job.summary, job.overwrite)
    return source


class _JobRun:
    _executor: Executor  # `_prepare` sets these two.
    _description: Description

    def __init__(
        self, job: Job, source: Source, progress: ProgressCallback, cleanup: contextlib.ExitStack
    ) -> None:
        self._job = job
        self._source = source
        self._progress = progress
        self._cleanup = cleanup
        # The draft file may be this job's output, so it is opened before anything is replaced.
        self._drafts = None
        if job.draft_file:
            self._drafts = DraftFile(job.draft_file, job.rows.id_field, cleanup)
        self._program = load_program(job.rows, job.input) if job.rows.program else None
        self._program_output: ProgramOutput | None = None
        self._make_executor: ExecutorFactory | None = None
        self._total: int | None = None  # requests, if they can be counted ahead
        self._resumed = Stats()  # those that the journal already has
        self._has_images = False
        self.summary = Summary()

    def to_stream(self) -> None:
        """Nothing is stored, so nothing can be resumed."""
        job = self._job
        if job.shard:
            log.info("Only a shard that is written to a file can be given to `batchgen merge`.")
        # It is opened first, since a cluster's executor takes `sys.stdout` for Ray's notices.
        with open_stream(job.output, job.output_format, self._progress.before_output) as write:
            self._total = count_requests(job, self._source)
            self._prepare(job.options.defaults, file_digests=None)
            with stream_writer(write, self._job.output_format) as writer:
                if self._total != 0:
                    self.summary.settings |= self._executor.start()
                with self._engine_for_rows(self._executor.engine) as engine:
                    self._generate(engine, writer)

    def to_file(self, output: ResumableOutput) -> None:
        job = self._job
        output.inspect()
        if finished := output.finished_as(job.output_format):
            signature = identity.quick_signature(job, self._source, finished.watched)
            if signature and signature == finished.signature:
                log.warning(
                    "Nothing was run: %s is finished, and the job is unchanged.", job.output
                )
                totals, settings = finished.totals, finished.summary_settings
                self.summary = Summary(totals=totals, settings=settings, resumed=totals.requests)
                output.remove_progress()
                return

        if not output.journal.is_empty:
            self._source.make_repeatable()
        self._total = count_requests(job, self._source)
        if earlier := output.earlier:
            manifest, signature = self._identify(earlier.defaults, earlier.file_digests)
        else:
            manifest, signature = self._identify(job.options.defaults, file_digests={})
        output.decide(manifest)
        survey = self._survey_calls if job.rows.has_calls else self._survey
        needs_weights = survey(output) if output.resumes else self._total != 0
        if manifest.defaults != job.options.defaults and not output.keeps_defaults():
            manifest, signature = self._identify(job.options.defaults, manifest.file_digests)
            output.start_afresh(manifest)
        if manifest.earlier_environments:
            self.summary.settings["earlier_environments"] = manifest.earlier_environments
        if needs_weights:
            self.summary.settings |= self._executor.start(is_resumed=self._resumed.done > 0)
        self._write_file(output, signature)

    def _write_file(self, output: ResumableOutput, signature: str | None) -> None:
        job, journal = self._job, output.journal
        with contextlib.ExitStack() as stack:
            writer = stack.enter_context(output.begin(job.output_format))
            counts = Counts(self._resumed.done, self._resumed.failed, self._total)
            counts.journal_bytes = journal.size
            progress = ProgressWriter(output.files, counts, job.options.model, job.output_format)
            stack.callback(progress.close)
            try:
                engine = self._executor.engine
                if job.rows.has_calls:
                    start = self._start_late if output.resumes else None
                    engine = CallRecorder(engine, journal, start)
                engine = stack.enter_context(self._engine_for_rows(engine))
                recorder = Recorder(engine, journal, progress, stores=not job.rows.has_calls)
                whole_input = self._generate(recorder, writer)
                writer.finish()
                totals = self.summary.totals
                # An image's file can change while the input that names it does not.
                self._has_images |= isinstance(engine, ProgramEngine) and engine.has_images
                may_change = self._has_images or _TRANSIENT_ERRORS & totals.errors.keys()
                completion = Completion(
                    signature=None if may_change else signature,
                    watched=self._description.references,
                    totals=totals,
                    summary_settings=self.summary.settings,
                    whole_input=whole_input,
                    output_format=str(job.output_format),
                )
                if job.shard and self._program and self._program_output:
                    completion.program = self._program_output.shape(self._program.digest)
                output.finish(completion)
            except (BatchgenError, KeyboardInterrupt) as error:
                if isinstance(error, InputChanged):
                    output.note_changed_input()
                log.warning(
                    "%s finished %s kept in %s. Run the same command to resume.",
                    f"{journal.entries:,}",
                    "result is" if journal.entries == 1 else "results are",
                    journal.path,
                )
                raise

    def _identify(
        self, defaults: Defaults, file_digests: dict[str, str]
    ) -> tuple[Manifest, str | None]:
        """Prepare to run under these defaults. Returns the job's manifest and its signature."""
        self._prepare(defaults, file_digests)
        found = self._description
        manifest = Manifest(
            settings=found.model | found.settings,
            defaults=defaults,
            environment=found.environment,
            file_digests=found.file_digests,
            columns=self._job.output_format.layout.flags,
            labels=self._job.output_format.layout.labels,
        )
        if self._program:  # Its modules, files and tools may have changed, so it always runs.
            return manifest, None
        # Taken right after the model's files were hashed, since they may change later.
        return manifest, identity.quick_signature(self._job, self._source, found.references)

    def _survey(self, output: ResumableOutput) -> bool:
        """Match the input against the journal. Returns whether any request needs the model."""
        total, matched, found, can_run = 0, 0, Stats(), False
        for request in read_requests(self._job, self._source):
            total += 1
            stored = output.journal.survey(request)
            matched += stored is not None
            if stored and not stored.is_outdated:
                found.done += 1
                found.failed += stored.failed
            elif not can_run:
                can_run = self._executor.can_run(request)
        output.reconsider(matched)
        if not output.resumes:
            return total > 0
        self._resumed = found
        self.summary.resumed = found.done
        if can_run:
            log.info("Resuming: %s done, %s to go", f"{found.done:,}", f"{total - found.done:,}")
        else:
            log.warning("Nothing was run: the journal has every result for %s.", output.path)
        return can_run

    def _survey_calls(self, output: ResumableOutput) -> bool:
        """Like `_survey`, but only running the rows will show whether the model is needed."""
        index, rows = output.journal.index, read_requests(self._job, self._source)
        output.reconsider(sum(index.match_row(row.id, row.occurrence) for row in rows))
        if output.resumes:
            log.info("Resuming: every row runs again, with %s stored calls", f"{index.entries:,}")
        return not output.resumes and self._total != 0

    def _start_late(self) -> None:
        self.summary.settings |= self._executor.start(is_resumed=True)

    @contextlib.contextmanager
    def _engine_for_rows(self, engine: Engine) -> Iterator[Engine]:
        """`engine` itself, unless each row makes several calls to it."""
        if not self._job.rows.has_calls:
            yield engine
            return
        engines = self._job.workers.count if self._job.workers else 1
        programs = ProgramEngine(engine, self._program or answer_in_turn, engines)
        # A program's `print` must not end up among the results.
        with contextlib.redirect_stdout(sys.stderr), contextlib.closing(programs):
            yield programs

    def _prepare(self, defaults: Defaults, file_digests: dict[str, str] | None) -> None:
        """Make an executor that uses these defaults. It loads no weights yet."""
        options = dataclasses.replace(self._job.options, defaults=defaults)
        job = self._job = dataclasses.replace(self._job, options=options)
        if not self._make_executor:
            self._make_executor = self._cleanup.enter_context(executor_factory(job, self._progress))
        self._executor = self._make_executor(options)
        found = self._description = self._executor.describe(file_digests)
        self._require_temperature()
        if self._program:  # It may be edited or moved, since each call is known by its content.
            found.settings["--program"] = True
        self._require_command()
        if found.pooling:
            layout = dataclasses.replace(job.output_format.layout, labels=found.pooling.labels)
            form = dataclasses.replace(job.output_format, layout=layout)
            self._job = dataclasses.replace(job, output_format=form)
        if job.shard:
            found.settings["--shard"] = str(job.shard)
        self.summary.settings = {
            "--model": options.model,
            **identity.adapters_of(options),
            **found.settings,
            **found.summary,
            "environment": found.environment,
        }

    def _require_command(self) -> None:
        """For a model that generates nothing, `run` takes only batch lines."""
        options, pooling = self._job.options, self._description.pooling
        if pooling and options.convert == "auto":
            self._source.make_repeatable()
            if not any(request.api for request in read_requests(self._job, self._source)):
                raise UsageError(
                    f"{options.model} is not a model for generating text: use `batchgen "
                    f"{pooling.command}`"
                )

    def _require_temperature(self) -> None:
        """Refuse flags that ask for sampling, unless the model or a line sets a temperature."""
        name = needs_temperature(given(self._job.flags))
        is_strict = self._job.options.defaults.needs_temperature and not self._program
        if not (name and is_strict) or self._description.summary["sampling"]["temperature"]:
            return
        self._source.make_repeatable()
        requests = read_requests(self._job, self._source)
        if not any(one.api or one.params.temperature is not None for one in requests):
            raise UsageError(
                f"{flag_name(name)} has no effect without a temperature, since the default is "
                "greedy: add --temperature, such as 0.7"
            )

    def _generate(self, engine: Engine, writer: OutputWriter) -> InputFingerprint | None:
        """Run the input, and write its results. A shard returns the whole input's fingerprint."""
        job, source, summary = self._job, self._source, self.summary
        reader = LineReader(job, self._drafts, self._description)
        unwritten = deque[InputLine]()

        def requests() -> Iterator[Request | None]:
            for line in reader.lines(source, writer):
                if line is None:
                    yield None
                    continue
                if isinstance(engine, Recorder):
                    engine.add(line)
                if not writer.format.flat:  # Only a flat output repeats the input's columns.
                    line.columns = {}
                unwritten.append(line)
                yield line.request

        def on_poll() -> None:
            self._progress.advance(engine.stats)
            source.require_unchanged(every_file=False)

        summary.stats = engine.stats
        self._progress.begin(activity(self._description.pooling), self._total, self._resumed)
        began = time.perf_counter()
        window = Window(engine, job.flags, width=job.workers.count if job.workers else 1)
        rows = self._program_output = ProgramOutput(writer, job.shard) if self._program else None
        with rare_collections():
            for block in window.run(requests(), on_poll):
                _write(writer, [(unwritten.popleft(), result) for _, result in block], job, rows)
                self._count(block)
        if rows:
            rows.finish()
        source.require_unchanged()
        self._has_images = reader.has_images
        summary.seconds = time.perf_counter() - began

        if self._drafts:
            self._drafts.warn_if_useless()
        if not summary.totals.requests:
            subject = "shard" if job.shard else "input"
            log.warning("The %s has no requests, so the output is empty.", subject)
        date = job.options.defaults.date if self._description.writes_date else None
        return reader.hasher.fingerprint(job.options.model, date) if reader.hasher else None

    def _count(self, block: Finished) -> None:
        totals = self.summary.totals
        for request, result in block:
            totals.add(result)
            if self._drafts:
                self._drafts.note(request, result)
            if result.error and totals.failed <= _MAX_FAILURES_SHOWN:
                where = f"Line {result.error.line}" if result.error.line else "A prompt"
                where += f" of {result.error.file}" if result.error.file else ""
                log.warning("%s failed: %s", where, result.error.message)


def _write(
    writer: OutputWriter,
    block: list[tuple[InputLine, Result]],
    job: Job,
    rows: ProgramOutput | None,
) -> None:
    if writer.format.flat:
        for line, result in block:
            (rows or writer).write(
                Entry(line.request.id, line.columns, outcome_of(result), line.asked)
            )
        return
    model = job.options.model
    encoded = [result_line(line.request, result, model, line.outcome) for line, result in block]
    # Blocks depend on timing, and a compressor's bytes may depend on how its input is cut.
    for data in encoded if writer.format.compression else [b"".join(encoded)]:
        writer.write_bytes(data)
