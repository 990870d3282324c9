"""One run of a file through a model. Whatever can be refused is, before the weights load."""

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from batchgen.cluster.placement import Workers
from batchgen.cluster.protocol import Description, Executor
from batchgen.engine.interface import Stats
from batchgen.formats.disk import is_stream, stamp
from batchgen.formats.readers.files import InputChanged
from batchgen.formats.readers.records import Record
from batchgen.formats.readers.source import Input, Source
from batchgen.formats.writers.formats import PLAIN, OutputFormat, OutputWriter, stream_writer
from batchgen.job.draft_file import DraftFile
from batchgen.job.executors import LocalExecutor, cluster_maker
from batchgen.job.recorder import Recorder
from batchgen.job.request_parser import RequestParser
from batchgen.job.resume import identity
from batchgen.job.resume.manifest import Completion, Manifest
from batchgen.job.resume.output import ResumableOutput, companions, exports_of
from batchgen.job.resume.progress import Counts, ProgressWriter, progress_path, seconds_left
from batchgen.job.rows import Rows
from batchgen.job.shards import Shard, WholeInput
from batchgen.job.summary import Summary, check_summary_path
from batchgen.job.window import Window
from batchgen.platforms.garbage import rare_collections
from batchgen.protocol.defaults import Defaults
from batchgen.protocol.errors import BatchgenError, UsageError
from batchgen.protocol.options import Options, flag_name, non_defaults
from batchgen.protocol.request import Request, Result, needs_temperature
from batchgen.protocol.sampling_params import SamplingParams, given

log = logging.getLogger("batchgen")

_FAILURES_SHOWN = 5
_TRIED_AGAIN = {"out_of_memory", "worker_died"}  # A job with such lines is never "unchanged".


class Watcher(Protocol):
    def loading(self, done: int, total: int) -> None: ...
    def gathering(self, ready: int, workers: int) -> None: ...
    def begin(self, total: int | None, resumed: Stats) -> None: ...
    def generating(self, stats: Stats) -> None: ...
    def make_way(self) -> None:
        """A result is about to be written to a stream, which may be the terminal."""


@dataclass(frozen=True, kw_only=True)
class Job:
    input: Input
    rows: Rows
    options: Options
    flags: SamplingParams
    output: Path | None  # None is stdout.
    overwrite: bool
    summary: Path | None
    shard: Shard | None = None
    workers: Workers | None = None  # None is one engine, in this process.
    output_format: OutputFormat = PLAIN
    draft_file: Path | None = None


def run_job(job: Job, watcher: Watcher) -> Summary:
    job.output_format.check()
    with contextlib.ExitStack() as stack:
        source = Source(job.input, job.rows.is_prompt, _written_before(job))
        stack.callback(source.close)
        _check_paths(job, source)
        run = _JobRun(job, source, watcher, stack)
        if job.output is None or is_stream(job.output):
            run.to_stream()
        else:
            with contextlib.closing(ResumableOutput(job.output, job.overwrite)) as output:
                run.to_file(output)
    if job.summary:
        run.summary.save(job.summary)
    return run.summary


def _written_before(job: Job) -> list[Path]:
    """A job may write into the folder that it reads. Its next run must not take that for input."""
    if not job.output or is_stream(job.output) or not companions(job.output)[1].exists():
        return []
    return [*filter(None, [job.output, job.summary]), *exports_of(job.output)]


def _check_paths(job: Job, source: Source) -> None:
    written: list[Path] = [job.summary] if job.summary else []
    if job.output and not is_stream(job.output):
        written += [job.output, *companions(job.output), progress_path(job.output)]
        if len({path.resolve() for path in written}) < len(written):
            raise BatchgenError(f"--summary {job.summary} is also the output: choose another")
    else:
        written.append(job.output or Path("/dev/stdout"))
    for path in filter(os.path.exists, written):
        if source.holds(path):
            raise BatchgenError(f"{path} is the input file: write somewhere else")
    if job.summary:
        check_summary_path(job.summary, job.overwrite)


class _JobRun:
    def __init__(
        self, job: Job, source: Source, watcher: Watcher, cleanup: contextlib.ExitStack
    ) -> None:
        self._job, self._source, self._watcher, self._cleanup = job, source, watcher, cleanup
        self._whole: WholeInput | None = None  # of a shard's latest pass over the input
        # Now, since it may be the output, whose manifest is about to be replaced.
        old = job.draft_file
        self._drafts = DraftFile(old, job.rows.id_field, cleanup) if old else None
        self._make_cluster: Callable[[Options], Executor] | None = None
        self._has_chat_template = False
        self.summary = Summary()

    def to_stream(self) -> None:
        """Nothing is stored, so nothing can be resumed."""
        if self._job.shard:
            log.info("Only a shard that is written to a file can be given to `batchgen merge`.")
        job = self._job
        with stream_writer(job.output, job.output_format, self._watcher.make_way) as writer:
            total = self._count()
            executor, _ = self._executor(None)
            if total != 0:
                self.summary.settings |= executor.start()
            self._generate(executor, total, writer, None)

    def to_file(self, output: ResumableOutput) -> None:
        output.inspect()
        if self._is_unchanged(output):
            output.remove_progress()
            return
        if not output.journal.is_empty:
            self._source.make_repeatable()
        total = self._count()

        todays_defaults = self._job.options.defaults
        if output.earlier:
            self._use(output.earlier.defaults)
        executor, found = self._executor(output.earlier.file_digests if output.earlier else {})
        signature = self._signature(found.references)  # now, in case a file changes later
        manifest = Manifest(
            settings=found.model | found.settings,
            defaults=self._job.options.defaults,
            environment=found.environment,
            file_digests=found.file_digests,
        )
        output.decide(manifest)
        needs_engine = total != 0
        if output.resumes:
            total, needs_engine = self._survey(output, executor) or (total, needs_engine)
        if manifest.defaults != todays_defaults and not output.keeps_defaults(manifest):
            manifest.defaults = todays_defaults
            self._use(todays_defaults)
            executor, _ = self._executor(found.file_digests)  # No weights have been loaded yet.
        if manifest.earlier_environments:
            self.summary.settings["earlier_environments"] = manifest.earlier_environments

        if needs_engine:
            self.summary.settings |= executor.start(is_resumed=self.summary.resumed > 0)
        form, earlier = self._job.output_format, output.earlier and output.earlier.finished
        if output.resumes and earlier and earlier.output_format != str(form):
            log.warning(
                "%s was %s, and is written again as %s.", output.path, earlier.output_format, form
            )
        with (
            contextlib.closing(output.begin(manifest)) as draft,
            contextlib.closing(
                OutputWriter(form, draft.write, output.journal.path.parent)
            ) as writer,
        ):
            try:
                self._generate(executor, total, writer, output)
                writer.finish()
                totals, whole = self.summary.totals, self._whole
                date = manifest.defaults.date if found.writes_date else None
                completion = Completion(
                    signature=None if _TRIED_AGAIN & totals.errors.keys() else signature,
                    watched=found.references,
                    totals=totals,
                    summary_settings=self.summary.settings,
                    whole_input=whole.fingerprint(self._job.options.model, date) if whole else None,
                    output_format=str(form),
                )
                output.finish(manifest, draft, completion)
            except (BatchgenError, KeyboardInterrupt) as error:
                if isinstance(error, InputChanged):
                    output.note_changed_input(manifest)
                kept = (
                    f"{output.journal.entries:,} finished results are kept in {output.journal.path}"
                )
                log.warning("%s. Run the same command to go on.", kept)
                raise

    def _use(self, defaults: Defaults) -> None:
        options = dataclasses.replace(self._job.options, defaults=defaults)
        self._job = dataclasses.replace(self._job, options=options)

    def _is_unchanged(self, output: ResumableOutput) -> bool:
        finished = output.earlier and output.earlier.finished
        if not finished or self._job.overwrite or finished.output != stamp(output.path):
            return False
        if finished.output_format != str(self._job.output_format):
            return False
        if not finished.signature or finished.signature != self._signature(finished.watched):
            return False
        self.summary = Summary(totals=finished.totals, settings=finished.summary_settings)
        self.summary.resumed = finished.totals.requests
        log.warning("Nothing was run: %s is finished, and the job is unchanged.", output.path)
        return True

    def _signature(self, watched: list[str]) -> str | None:
        """None for a pipe or a URL, which are known only by reading, and for other machines."""
        job, stamps = self._job, self._source.stamps()
        if stamps is None or (job.workers and job.workers.address):
            return None
        what = [non_defaults(job.input, but=["files"]), stamps, str(job.shard)]
        others = [what, non_defaults(job.rows), given(job.flags)]
        return identity.quick_signature(job.options, others, watched)

    def _require_temperature(self, found: Description) -> None:
        """Refuse flags that ask for sampling, unless the model or a line sets a temperature."""
        name = needs_temperature(given(self._job.flags))
        is_strict = self._job.options.defaults.needs_temperature
        if not (name and is_strict) or found.summary["sampling"]["temperature"]:
            return
        self._source.make_repeatable()
        requests = filter(None, self._requests(self._source.records()))
        if not any(one.endpoint or one.params.temperature is not None for one in requests):
            raise UsageError(
                f"{flag_name(name)} has no effect without a temperature, since the default is "
                "greedy: add --temperature, such as 0.7"
            )

    def _count(self) -> int | None:
        """This pass also finds a file that cannot be read at all."""
        if not self._source.repeatable:
            return None
        parser = RequestParser(self._job.rows, self._job.options, given(self._job.flags))
        count = 0
        for count, record in enumerate(self._source.records(), 1):
            if count == 1:
                parser.check_templates(record)
        return self._job.shard.share_of(count) if self._job.shard else count

    def _survey(self, output: ResumableOutput, executor: Executor) -> tuple[int, bool] | None:
        """If the job resumes: how many requests the journal lacks, and whether any can run."""
        found, lacking, runnable = 0, 0, False
        for request in filter(None, self._requests(self._source.records())):
            if output.journal.survey(request):
                found += 1
                continue
            lacking += 1
            runnable = runnable or executor.can_run(request)
        output.reconsider(found)
        if not output.resumes:
            return None
        self.summary.resumed = found
        if runnable:
            log.info("Resuming: %s done, %s to go", f"{found:,}", f"{lacking:,}")
        else:
            log.warning("Nothing was run: the journal has every result for %s.", output.path)
        return lacking, runnable

    def _requests(
        self,
        records: Iterable[Record | None],
        recorder: Recorder | None = None,
        drafts: DraftFile | None = None,
    ) -> Iterator[Request | None]:
        parser = RequestParser(self._job.rows, self._job.options, given(self._job.flags))
        parse = recorder.watching(parser) if recorder else parser
        requests: Iterator[Request | None] = (record and parse(record) for record in records)
        shard = self._job.shard
        self._whole = WholeInput(shard) if shard else None
        # A draft file meets the requests that it was made from, so that repeated ids pair up.
        if drafts and drafts.shard != shard:
            requests = drafts.attached(requests)
        requests = self._whole.pick(requests) if self._whole else requests
        return drafts.attached(requests) if drafts and drafts.shard == shard else requests

    def _executor(self, file_digests: dict[str, str] | None) -> tuple[Executor, Description]:
        job, watcher = self._job, self._watcher
        if job.workers:
            self._make_cluster = self._make_cluster or self._cleanup.enter_context(
                cluster_maker(
                    job.workers, job.options.device, job.flags, job.rows, watcher.gathering
                )
            )
            executor = self._make_cluster(job.options)
        else:
            executor = LocalExecutor(job.options, job.flags, job.rows, watcher.loading)
        found = executor.describe(file_digests)
        self._require_temperature(found)
        self._has_chat_template = found.has_chat_template
        if job.shard:
            found.settings["--shard"] = str(job.shard)
        self.summary.settings = {
            "--model": job.options.model,
            **identity.adapters_of(job.options),
            **found.settings,
            **found.summary,
            "environment": found.environment,
        }
        return executor, found

    def _generate(
        self,
        executor: Executor,
        lacking: int | None,
        writer: OutputWriter,
        output: ResumableOutput | None,
    ) -> None:
        """`lacking` is how many requests have no result yet, if that is known."""
        job, summary, journal = self._job, self.summary, output.journal if output else None
        resumed = Stats(
            summary.resumed, journal.surveyed_failures if journal and summary.resumed else 0
        )
        total = None if lacking is None else lacking + resumed.done
        counts, progress = Counts(resumed.done, resumed.failed, total), None
        if output:
            counts.journal_bytes = output.journal.size
            is_flat = writer.format.flat and writer.format.name == "jsonl"
            progress = ProgressWriter(
                output.progress_path, output.journal.path, counts, job.options.model, is_flat
            )
        settings = job.options, job.flags, job.rows
        recorder = Recorder(writer, counts, settings, job.shard, journal, progress)
        self._cleanup.callback(recorder.close)

        engine = executor.engine
        summary.stats = engine.stats

        def on_poll() -> None:
            self._watcher.generating(engine.stats)
            recorder.checkpoint(seconds_left(lacking, engine.stats, time.perf_counter() - began))
            self._source.require_unchanged(every_file=False)

        self._watcher.begin(total, resumed)
        began = time.perf_counter()
        requests = self._requests(self._source.records_as_they_come(), recorder, self._drafts)
        window = Window(engine, job.flags, recorder, job.workers.count if job.workers else 1)
        with rare_collections():
            for finished in window.run(self._mentioning_chat(requests), on_poll):
                for request, result in finished:
                    recorder.write(request, result)
                    self._count_result(request, result)
        self._source.require_unchanged()
        summary.seconds = time.perf_counter() - began
        if self._drafts:
            self._drafts.warn_if_useless()
        if not summary.totals.requests:
            subject = "shard" if self._job.shard else "input"
            log.warning("The %s has no requests, so the output is empty.", subject)

    def _mentioning_chat(self, requests: Iterator[Request | None]) -> Iterator[Request | None]:
        """The same requests. At the first raw prompt, say once that the model has a template."""
        if self._has_chat_template:
            for request in requests:
                is_raw = request is not None and isinstance(request.prompt, str)
                if is_raw:
                    log.info("Prompts: raw text. To apply the model's chat template, pass --chat.")
                yield request
                if is_raw:
                    break
        yield from requests

    def _count_result(self, request: Request, result: Result) -> None:
        totals = self.summary.totals
        totals.add(result)
        if self._drafts:
            self._drafts.note(request, result)
        if result.error and totals.failed <= _FAILURES_SHOWN:
            where = f"Line {result.error.line}" if result.error.line else "A prompt"
            where += f" of {result.error.file}" if result.error.file else ""
            log.warning("%s failed: %s", where, result.error.message)
