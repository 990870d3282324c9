"""A command's messages and progress on stderr, and its exit status."""

import contextlib
import datetime
import io
import logging
import math
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from batchgen.engine.interface import Stats
from batchgen.job.summary import Summary, seconds_left
from batchgen.protocol.errors import BatchgenError, UsageError

log = logging.getLogger("batchgen")

LOG_SECONDS = 30
_DRAW_SECONDS = 0.1
FAILED, WRONG_USAGE, SOME_LINES_FAILED = 1, 2, 3
# Characters that a terminal would obey: controls other than tab and newline, and direction marks.
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# The finish reasons and warnings that the last line reports, each with its remedy.
_PROBLEMS = {
    "length": "cut by length: raise --max-tokens, or --max-model-len if the context was full",
    "repetition": "ended in a loop: try --repetition-penalty or a higher --temperature",
    "unfinished_reasoning": (
        "with unfinished reasoning: raise --max-tokens, or set --thinking-token-budget"
    ),
    "unparsed_tool_call": "with an unreadable tool call, left in the text: see --tool-call-parser",
}


def printable(text: str) -> str:
    """Every message passes through this, since any may quote a user's or a model's text."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


class Display(logging.Handler):
    """Shows the log and a job's progress. Text is never read as Rich markup."""

    def __init__(self, bars: bool, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock = clock
        self._began = self._reported = clock()
        self._activity = ""
        self._total: int | None = None
        self._resumed, self._drawn = Stats(), -math.inf
        self._shares_terminal = bars and sys.stdout.isatty()
        self._shown: set[str] = set()  # A file is read more than once, with the same warnings.
        self._bars = Progress(
            TextColumn("{task.description}", markup=False, style="bold"),
            BarColumn(bar_width=None, table_column=Column(ratio=1, min_width=5)),
            TextColumn("{task.fields[status]}", markup=False),
            console=Console(stderr=True),
            expand=True,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=5,
            disable=not bars,
        )
        self._task = self._bars.add_task("Loading", status="")

    def emit(self, record: logging.LogRecord) -> None:
        text = "Warning: " * (record.levelno >= logging.WARNING) + printable(record.getMessage())
        if text in self._shown:
            return
        if record.levelno >= logging.WARNING:
            self._shown.add(text)
        if self._bars.live.is_started:
            self._bars.console.out(text, highlight=False)
        else:
            print(text, file=sys.stderr, flush=True)

    def loading(self, done: int, total: int, unit: str = "layers") -> None:
        self._show("Loading", done, total, f"{done}/{total} {unit}")

    def begin(self, activity: str, total: int | None, resumed: Stats | None = None) -> None:
        self._began = self._reported = self._clock()
        self._activity, self._total, self._resumed = activity, total, resumed or Stats()
        self._drawn = -math.inf
        self._bars.remove_task(self._task)
        self._task = self._bars.add_task(activity, total=total, status="")
        self.advance(Stats())

    def advance(self, stats: Stats) -> None:
        if self._clock() - self._drawn < _DRAW_SECONDS:  # This is called after every step.
            return
        self._drawn, total = self._clock(), self._total
        done, failed = self._resumed.done + stats.done, self._resumed.failed + stats.failed
        status = f"{done:,}" + (f"/{total:,}" if total else " done")
        status += f", {failed:,} failed, {_speeds(stats, self._elapsed())}"
        left = seconds_left(total, self._resumed.done, stats, self._elapsed())
        if left is not None:
            status += f", {datetime.timedelta(seconds=left)} left"
        self._show(self._activity, done, total, status)

    def finish(self, summary: Summary) -> None:
        self.stop()
        totals, stats = summary.totals, summary.stats
        facts = [counted(totals.requests, "request"), f"{totals.failed:,} failed"]
        if summary.resumed:
            facts.append(f"{summary.resumed:,} from earlier runs")
        if totals.truncated_prompts:
            facts.append(counted(totals.truncated_prompts, "prompt") + " truncated")
        if stats.prompt_tokens or stats.output_tokens:
            facts.append(f"in {summary.seconds:.1f} s")
            log.debug("Speed: %s", _speeds(stats, summary.seconds))
        if stats.draft_tokens:
            accepted = f"{stats.accepted_draft_tokens:,} of {stats.draft_tokens:,}"
            log.debug("Draft tokens: %s accepted", accepted)
        sentences = [f"Done: {', '.join(facts)}."]
        counts = totals.finish_reasons | totals.warnings
        for name, problem in _PROBLEMS.items():
            if counts.get(name):
                sentences.append(f"{counted(counts[name], 'output')} {problem}.")
        log.info("%s", " ".join(sentences))

    def stop(self) -> None:
        if self._bars.live.is_started:
            self._bars.stop()

    def before_output(self) -> None:
        if self._shares_terminal:  # The next report brings the bar back.
            self.stop()

    def _show(self, stage: str, done: int, total: int | None, status: str) -> None:
        if not self._bars.disable:
            self._bars.update(self._task, completed=done, total=total, status=status)
            self._bars.start()
        elif self._clock() - self._reported >= LOG_SECONDS:
            self._reported = self._clock()
            log.info("%s: %s", stage, status)

    def _elapsed(self) -> float:
        return max(self._clock() - self._began, 1e-9)


def _speeds(stats: Stats, seconds: float) -> str:
    return (
        f"{stats.prompt_tokens / seconds:,.0f} in + {stats.output_tokens / seconds:,.0f} out tok/s"
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextlib.contextmanager
def displayed(quiet: bool = False, verbose: bool = False) -> Iterator[Display]:
    bars = sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and not quiet
    if not bars:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if not verbose:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    display, level = Display(bars), log.level
    log.setLevel(logging.WARNING if quiet else logging.DEBUG if verbose else logging.INFO)
    log.addHandler(display)
    try:
        yield display
    finally:
        display.stop()
        log.removeHandler(display)
        log.setLevel(level)


class _BestEffortStream(io.FileIO):
    """Ignores write errors. A closed stderr, as after `2>&1 | head -1`, must not end a job."""

    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            if written := super().write(data):
                return written
        return len(data)


def prepare_streams() -> None:
    """Call this before any file is opened, since one could take a closed stream's number."""
    for descriptor in (0, 1, 2):
        try:
            os.fstat(descriptor)
        except OSError:  # The replacement is read-only, so writing results to it is an error.
            os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)
    if sys.stdout is None:
        sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # Reports quote users' text, in any locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    raw = io.BufferedWriter(_BestEffortStream(2, "w", closefd=False))
    sys.stderr = io.TextIOWrapper(raw, sys.stdout.encoding, "backslashreplace", line_buffering=True)


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(number: int, frame: object) -> NoReturn:
    raise _Terminated


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Turn expected failures into their exit status. Anything else is a bug, with a traceback."""
    before = signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    except BatchgenError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        raise typer.Exit(WRONG_USAGE if isinstance(error, UsageError) else FAILED) from None
    except BrokenPipeError:  # The reader has what it wanted, as with `| head`.
        raise typer.Exit(128 + signal.SIGPIPE) from None
    except KeyboardInterrupt as error:
        number = signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT
        print(f"Stopped by {number.name}.", file=sys.stderr)
        raise typer.Exit(128 + number) from None
    finally:
        signal.signal(signal.SIGTERM, before)
