"""One run of a file through a model. Whatever can be refused is, before the weights load."""

import contextlib
import dataclasses
import logging
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from batchgen.config import Options
from batchgen.errors import BatchgenError, RequestError
from batchgen.job import identity
from batchgen.job.disk import is_stream, stamp, write_all, writing
from batchgen.job.journal import Journal
from batchgen.job.manifest import Manifest
from batchgen.job.requests import RequestParser
from batchgen.job.results import result_line
from batchgen.job.resume import Store, companions
from batchgen.job.rows import Rows
from batchgen.job.source import Input, Source
from batchgen.job.summary import Summary, Totals, check_summary_path
from batchgen.params import SamplingParams, given
from batchgen.request import Tally

if TYPE_CHECKING:
    from batchgen.pipeline import Pipeline

log = logging.getLogger("batchgen")

_FAILURES_SHOWN = 5


class Watcher(Protocol):
    def loading(self, done: int, total: int) -> None: ...
    def begin(self, total: int | None) -> None: ...
    def generating(self, tally: Tally) -> None: ...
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


def run_job(job: Job, watcher: Watcher) -> Summary:
    with contextlib.closing(Source(job.input, job.rows.is_prompt)) as source:
        _check_paths(job, source)
        run = _Run(job, source, watcher)
        if job.output is None or is_stream(job.output):
            run.to_stream()
        else:
            with contextlib.closing(Store(job.output, job.overwrite)) as store:
                run.to_file(store)
    if job.summary:
        run.summary.save(job.summary)
    return run.summary


def _check_paths(job: Job, source: Source) -> None:
    written: list[Path] = [job.summary] if job.summary else []
    if job.output and not is_stream(job.output):
        written += [job.output, *companions(job.output)]
        if len({path.resolve() for path in written}) < len(written):
            raise BatchgenError(f"--summary {job.summary} is also the output: choose another")
    else:
        written.append(job.output or Path("/dev/stdout"))
    for path in filter(os.path.exists, written):
        if source.status and os.path.samestat(source.status, path.stat()):
            raise BatchgenError(f"{path} is the input file: write somewhere else")
    if job.summary:
        check_summary_path(job.summary, job.overwrite)


class _Run:
    def __init__(self, job: Job, source: Source, watcher: Watcher) -> None:
        self._job, self._source, self._watcher = job, source, watcher
        self.summary = Summary()

    def to_stream(self) -> None:
        """Nothing is stored, so nothing can be resumed."""
        path, name = self._job.output, self._job.output or "to stdout"
        with contextlib.ExitStack() as stack:
            with writing(name):
                descriptor = (
                    stack.enter_context(open(path, "ab")) if path else sys.stdout
                ).fileno()

            def write(line: bytes) -> None:
                self._watcher.make_way()
                with writing(name):
                    write_all(descriptor, line)

            total = self._count()
            self._generate(self._started(self._pipeline(), total != 0), total, write, None)

    def to_file(self, store: Store) -> None:
        job = self._job
        store.inspect()
        if self._is_unchanged(store):
            return
        if not store.journal.is_empty:
            self._source.make_repeatable()
        total = self._count()

        pipeline = self._pipeline()
        digests = dict(store.earlier.file_digests) if store.earlier else {}
        model, references = identity.model_identity(job.options, digests)
        signature = self._signature(references)  # now, in case a file changes while the job runs
        manifest = Manifest(
            settings=model | identity.settings_of(pipeline.setup, job.flags, job.rows),
            environment=identity.environment_of(pipeline.setup),
            file_digests=digests,
        )
        store.decide(manifest)
        needs_engine = total != 0
        if store.resumes:
            total, needs_engine = self._survey(store, pipeline) or (total, needs_engine)
        if manifest.earlier_environments:
            self.summary.settings["earlier_environments"] = manifest.earlier_environments

        self._started(pipeline, needs_engine)
        with contextlib.closing(store.begin(manifest)) as draft:
            try:
                self._generate(pipeline, total, draft.write, store.journal)
                totals = self.summary.totals
                record = {
                    # A line that lacked memory is tried again, so such a job is never "unchanged".
                    "signature": None if "out_of_memory" in totals.errors else signature,
                    "watched": references,
                    "totals": dataclasses.asdict(totals),
                    "summary_settings": self.summary.settings,
                }
                store.finish(manifest, draft, record)
            except (BatchgenError, KeyboardInterrupt):
                kept = (
                    f"{store.journal.entries:,} finished results are kept in {store.journal.path}"
                )
                log.warning("%s. Run the same command to go on.", kept)
                raise

    def _is_unchanged(self, store: Store) -> bool:
        finished = store.earlier and store.earlier.finished
        if not finished or self._job.overwrite or finished["output"] != stamp(store.output):
            return False
        if not finished["signature"] or finished["signature"] != self._signature(
            finished["watched"]
        ):
            return False
        totals = Totals(**finished["totals"])
        self.summary = Summary(
            totals=totals, settings=finished["summary_settings"], resumed=totals.requests
        )
        log.warning("Nothing was run: %s is finished, and the job is unchanged.", store.output)
        return True

    def _signature(self, watched: list[str]) -> str | None:
        """None for a pipe, whose content is known only by reading it."""
        job, status = self._job, self._source.status
        if not (status or job.input.prompts):
            return None
        what = [job.input.prompts, job.input.format, job.input.limit, status and stamp(status)]
        others = [what, dataclasses.asdict(job.rows), given(job.flags)]
        return identity.quick_signature(job.options, others, watched)

    def _count(self) -> int | None:
        """This pass also finds a file that cannot be read at all."""
        records = self._source.records()
        return sum(1 for _ in records) if self._source.repeatable else None

    def _survey(self, store: Store, pipeline: "Pipeline") -> tuple[int, bool] | None:
        """If the job resumes: how many requests the journal lacks, and whether any can run."""
        found, lacking, runnable = 0, 0, False
        for request in map(self._parser(), self._source.records()):
            if store.journal.survey(request):
                found += 1
                continue
            lacking += 1
            with contextlib.suppress(RequestError):
                runnable = runnable or bool(pipeline.translator.tasks(request))
        store.reconsider(found)
        if not store.resumes:
            return None
        self.summary.resumed = found
        if runnable:
            log.info("Resuming: %s done, %s to go", f"{found:,}", f"{lacking:,}")
        else:
            log.warning("Nothing was run: the journal has every result for %s.", store.output)
        return lacking, runnable

    def _parser(self) -> RequestParser:
        return RequestParser(self._job.rows, self._job.options)

    def _pipeline(self) -> "Pipeline":
        from batchgen.pipeline import Pipeline  # This imports torch, which takes seconds.

        job = self._job
        pipeline = Pipeline(job.options, job.flags, self._watcher.loading)
        if job.rows.makes_chats:
            pipeline.translator.require_chat()
        self.summary.settings = {
            "--model": job.options.model,
            **identity.adapters_of(job.options),
            **identity.settings_of(pipeline.setup, job.flags, job.rows),
            "sampling": pipeline.translator.effective_defaults(),
            "environment": identity.environment_of(pipeline.setup),
            "same_bytes_in_any_batch": pipeline.setup.varies is None,
        }
        return pipeline

    def _started(self, pipeline: "Pipeline", needs_engine: bool) -> "Pipeline":
        if needs_engine:
            engine = pipeline.engine
            self.summary.settings |= {
                "--max-num-seqs": engine.limits.sequences,
                "--max-num-batched-tokens": engine.limits.step_tokens,
                "--kv-cache-tokens": engine.cache_tokens,
            }
        return pipeline

    def _generate(
        self,
        pipeline: "Pipeline",
        total: int | None,
        write: Callable[[bytes], Any],
        journal: Journal | None,
    ) -> None:
        summary, parse = self.summary, self._parser()

        def on_progress(tally: Tally) -> None:
            self._watcher.generating(tally)
            if journal:
                journal.sync()

        self._watcher.begin(total)
        began = time.perf_counter()
        requests = (record and parse(record) for record in self._source.records_as_they_come())
        for request, result in pipeline.run(requests, summary.tally, on_progress, journal):
            write(result_line(request, result, self._job.options.model))
            summary.totals.add(result)
            if result.error and summary.totals.failed <= _FAILURES_SHOWN:
                where = f"Line {result.error.line}" if result.error.line else "A prompt"
                log.warning("%s failed: %s", where, result.error.message)
        self._source.require_unchanged()
        summary.seconds = time.perf_counter() - began
        if summary.tally.output_tokens:
            scheduler = pipeline.engine.scheduler
            summary.cached_tokens, summary.preemptions = (
                scheduler.cached_tokens,
                scheduler.preemptions,
            )
        if not summary.totals.requests:
            log.warning("The input has no requests, so the output is empty.")
