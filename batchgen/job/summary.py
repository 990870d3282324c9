"""A job's totals and speed, for its last line and for `--summary`."""

import contextlib
import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchgen.engine.interface import Stats
from batchgen.formats.disk import AtomicFile, is_stream, replace_file, writing
from batchgen.protocol.errors import BatchgenError
from batchgen.protocol.request import Result

FORMAT_VERSION = 1


@dataclass
class Totals:
    """Counts over the whole output, whichever run made each line."""

    requests: int = 0
    failed: int = 0
    finish_reasons: dict[str, int] = field(default_factory=dict)
    errors: dict[str, int] = field(default_factory=dict)
    truncated_prompts: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    warnings: dict[str, int] = field(default_factory=dict)

    def add(self, result: Result) -> None:
        self.requests += 1
        if result.error:
            self.failed += 1
            self.errors[result.error.code] = self.errors.get(result.error.code, 0) + 1
        for output in result.outputs:
            reason, warning = output.finish_reason, output.warning
            self.finish_reasons[reason] = self.finish_reasons.get(reason, 0) + 1
            if warning:
                self.warnings[warning] = self.warnings.get(warning, 0) + 1
        if result.usage:
            self.truncated_prompts += result.usage.truncated_tokens > 0
            self.prompt_tokens += result.usage.prompt_tokens
            self.completion_tokens += result.usage.completion_tokens


@dataclass(kw_only=True)
class Summary:
    totals: Totals = field(default_factory=Totals)
    settings: dict[str, Any] = field(default_factory=dict)
    # The other fields describe this run alone.
    resumed: int = 0
    stats: Stats = field(default_factory=Stats)
    seconds: float = 0

    def save(self, path: Path, output: Path | None) -> None:
        """It quotes the job's settings, so it is as private as the `output`."""
        stats, seconds = self.stats, self.seconds
        this_run = {
            "resumed": self.resumed,
            "seconds": seconds,
            "prompt_tokens": stats.prompt_tokens,
            "output_tokens": stats.output_tokens,
            "prompt_tokens_per_second": seconds and stats.prompt_tokens / seconds,
            "output_tokens_per_second": seconds and stats.output_tokens / seconds,
            "cached_tokens": stats.cached_tokens,
            "preemptions": stats.preemptions,
            "draft_tokens": stats.draft_tokens,
            "accepted_draft_tokens": stats.accepted_draft_tokens,
        }
        content = {"batchgen_summary": FORMAT_VERSION, **dataclasses.asdict(self.totals)}
        content |= {"this_run": this_run, "settings": self.settings}
        data = json.dumps(content, indent=2).encode() + b"\n"
        if is_stream(path):
            # The job is done, whether or not anyone still reads this.
            with contextlib.suppress(BrokenPipeError), writing(path), path.open("ab") as file:
                file.write(data)
        else:
            replace_file(path, data, source=output)


def seconds_left(total: int | None, resumed: int, stats: Stats, seconds: float) -> int | None:
    """Extrapolates from the `stats` of a run that has lasted `seconds`. Failures take no time."""
    if not total or stats.done == stats.failed:
        return None
    return round(seconds * max(total - resumed - stats.done, 0) / (stats.done - stats.failed))


def check_summary_path(path: Path, overwrite: bool) -> None:
    """Refuse a bad path before the job, not after it. An earlier summary may be replaced."""
    if is_stream(path) and not path.is_dir():
        return
    if os.path.exists(path):
        with writing(path), path.open("rb") as file:
            start = file.read(40)
        if start and b'"batchgen_summary"' not in start and not overwrite:
            raise BatchgenError(f"{path} exists: move it, or pass --overwrite to replace it")
    AtomicFile(path).close()
