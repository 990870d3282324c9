"""One run of a file through a model."""

import contextlib
import itertools
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from batchgen.config import Options
from batchgen.job.reader import Input, Record, open_input
from batchgen.job.requests import RequestParser
from batchgen.job.writer import open_output, partial_path
from batchgen.params import SamplingParams
from batchgen.request import Tally

log = logging.getLogger("batchgen")

_FAILURES_SHOWN = 5


class Watcher(Protocol):
    def loading(self, done: int, total: int) -> None: ...
    def begin(self, total: int | None) -> None: ...
    def generating(self, tally: Tally) -> None: ...
    def aside(self) -> contextlib.AbstractContextManager[None]:
        """Keep out of the way of a write to stdout."""


@dataclass(frozen=True, kw_only=True)
class Job:
    options: Options
    flags: SamplingParams
    prompts: list[str]  # if there are none, requests come from `input_file`, or else stdin
    input_file: Path | None
    output_file: Path | None
    overwrite: bool
    limit: int | None
    prompt_field: str | None
    chat: bool


def run_job(job: Job, watcher: Watcher) -> Tally:
    """The files are opened first, so that a wrong path costs no time."""
    tally = Tally()
    source = None if job.prompts else job.input_file or Path("/dev/stdin")
    with (
        _open_requests(job) as (records, count),
        open_output(job.output_file, job.overwrite, source) as write,
    ):
        requests = map(
            RequestParser(job.prompt_field, job.chat), itertools.islice(records, job.limit)
        )
        first = next(requests, None)
        if first is None:
            log.warning("The input has no requests, so the output is empty.")
            return tally

        from batchgen.pipeline import Pipeline  # This imports torch, which takes seconds.

        pipeline = Pipeline(job.options, job.flags, watcher.loading, needs_chat=job.chat)
        watcher.begin(count and min(count, job.limit or count))
        written = failed = 0
        try:
            for result in pipeline.run(
                itertools.chain([first], requests), tally, watcher.generating
            ):
                with contextlib.nullcontext() if job.output_file else watcher.aside():
                    write(result)
                written += 1
                if result.error and (failed := failed + 1) <= _FAILURES_SHOWN:
                    where = f"Line {result.error.line}" if result.error.line else "A prompt"
                    log.warning("%s failed: %s", where, result.error.message)
        except BaseException:
            if written and job.output_file and partial_path(job.output_file).is_file():
                kept = partial_path(job.output_file)
                log.warning("The first %s results are in %s.", f"{written:,}", kept)
            raise
    return tally


def _open_requests(job: Job) -> contextlib.AbstractContextManager[Input]:
    if not job.prompts:
        return open_input(job.input_file)
    records = (Record(None, prompt) for prompt in job.prompts)
    return contextlib.nullcontext(Input(records, len(job.prompts)))
