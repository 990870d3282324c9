"""What `batchgen run` is asked to do, and how it reports its progress."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from batchgen.cluster.placement import Workers
from batchgen.engine.interface import Stats
from batchgen.formats.readers.source import Input
from batchgen.formats.writers.formats import PLAIN, OutputFormat
from batchgen.job.rows import Rows
from batchgen.job.shards import Shard
from batchgen.protocol.options import Options
from batchgen.protocol.sampling_params import SamplingParams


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


class ProgressCallback(Protocol):
    def loading(self, done: int, total: int, unit: str = "layers") -> None: ...

    def begin(self, activity: str, total: int | None, resumed: Stats) -> None:
        """Requests start. `total` includes the requests that earlier runs have finished."""

    def advance(self, stats: Stats) -> None:
        """Called after every step, with the stats of this run alone."""

    def before_output(self) -> None:
        """Results are about to be written to a stream, which may be the terminal."""
