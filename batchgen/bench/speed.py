"""Time jobs in batchgen and in its peers.

The figure is what a user waits for: a job's first run in a new process, with the kernel cache on
disk already filled. So each timed run has a process to itself, in batchgen and in a peer alike.
"""

import dataclasses
import json
import logging
import operator
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from huggingface_hub import cached_assets_path

from batchgen.bench.engines import Batchgen, BenchmarkEngine, Generated, ResolvedOptions
from batchgen.bench.gpu_watch import GpuWatch
from batchgen.bench.peers import check_peer, start_peer
from batchgen.bench.process import in_new_process
from batchgen.bench.roofline import BYTES_A_SECOND, roofline_seconds
from batchgen.bench.workloads import SCHEMA, SHAPES, BenchRequest, Workload
from batchgen.platforms.cuda import CudaPlatform
from batchgen.protocol.errors import BatchgenError, UsageError
from batchgen.protocol.options import Options

log = logging.getLogger("batchgen")

OURS = "batchgen"
DRAFTED = "batchgen-drafted"  # Like a peer: batchgen, with its own outputs as predictions.


class TimedJob(NamedTuple):
    """A named workload, or a sample of a user's file."""

    name: str
    model: str  # a name, a folder or one of `SHAPES`
    items: list[BenchRequest]
    workload: Workload | None = None
    file_requests: int | None = None  # how many the whole file has


class TimedRun(NamedTuple):
    version: str
    load_seconds: float
    seconds: float
    gpu_busy: float | None
    kernels_compiled: int
    prompt_tokens: int
    output_tokens: int
    refused: set[int]  # the items that the engine would not run
    is_complete: bool  # whether it made every token and logprob that was asked for
    outputs: list[list[list[int]]]  # for each item that ran, its samples


class _KernelErrors(NamedTuple):
    linear_error: float | None = None
    attention_error: float | None = None


def time_jobs(
    jobs: list[TimedJob], options: Options, peers: list[str], repeats: int, fill_cache: bool
) -> Iterator[dict[str, Any]]:
    """For each job, the report that `--json` prints. Jobs on the same model come together."""
    is_random = options.load_format == "dummy" or any(job.model in SHAPES for job in jobs)
    for peer in filter(DRAFTED.__ne__, peers):
        if is_random and options.speculate is not False:
            raise UsageError(
                "--speculate cannot be combined with --peer on random weights, whose outputs "
                "repeat themselves"
            )
        check_peer(peer, [item for job in jobs for item in job.items])
    for model in dict.fromkeys(job.model for job in jobs):
        own = [job for job in jobs if job.model == model]
        timer = _Timer(own, options_for(model, options), fill_cache and _has_kernel_cache(options))
        for engine in (OURS, *peers):
            timer.measure(engine, repeats)
        yield from map(timer.report, timer.jobs)


def _has_kernel_cache(options: Options) -> bool:
    return options.device != "cpu" and CudaPlatform.is_present()


def options_for(model: str, options: Options) -> Options:
    """A shape becomes a folder. Its path must not change, as vLLM's compile cache goes by it."""
    if model not in SHAPES:
        return dataclasses.replace(options, model=model)
    folder = cached_assets_path("batchgen", "shapes", model)
    config, content = folder / "config.json", json.dumps(SHAPES[model])
    if not config.exists() or config.read_text() != content:  # Another run may be reading it.
        config.write_text(content)
    return dataclasses.replace(options, model=str(folder), load_format="dummy")


def shortened(items: list[BenchRequest]) -> list[BenchRequest]:
    """Enough to fill a batch, with outputs that end in turn, so that it takes every size."""
    return [
        item.with_params(max_tokens=min(item.params["max_tokens"], 2 + index % 32), min_tokens=0)
        for index, item in enumerate(items[:1280])
    ]


def with_drafts(items: list[BenchRequest], outputs: list[list[list[int]]]) -> list[BenchRequest]:
    """A request has one prediction, so of `n` samples only the first has a correct draft."""
    return [
        item.with_params(prediction=samples[0]) if samples[0] else item
        for item, samples in zip(items, outputs, strict=True)
    ]


class _Timer:
    """Times the jobs of one model, in batchgen first."""

    _resolved: ResolvedOptions  # from batchgen's first run on

    def __init__(self, jobs: list[TimedJob], options: Options, fills_cache: bool) -> None:
        self.jobs, self._options, self._fills_cache = jobs, options, fills_cache
        self._runs: dict[str, dict[str, list[TimedRun]]] = {job.name: {} for job in jobs}
        self._errors: dict[str, _KernelErrors] = {}

    def measure(self, engine: str, repeats: int) -> None:
        jobs = list(map(self._with_drafts, self.jobs)) if engine == DRAFTED else self.jobs
        if self._fills_cache:
            log.info("Filling %s's kernel cache", engine)
            list(self._process(engine, [shortened(job.items) for job in jobs]))
        for job in jobs:
            runs = [self._time(engine, job) for _ in range(repeats)]
            self._runs[job.name][engine] = runs
            if engine == DRAFTED and self._resolved.batch_invariant and self._changed(job, runs):
                raise BatchgenError(f"drafts changed the outputs of {job.name}: please report this")
        if engine == OURS:
            self.jobs = list(map(self._without_refused, self.jobs))

    def _with_drafts(self, job: TimedJob) -> TimedJob:
        first = self._runs[job.name][OURS][0]
        if job.items[0].follow_ups:
            raise UsageError("--own-draft is not for a workload of several turns")
        if first.refused:  # A request's seed follows from its place among the others.
            raise BatchgenError("--own-draft needs every request to run, and some failed")
        return job._replace(items=with_drafts(job.items, first.outputs))

    def _changed(self, job: TimedJob, runs: list[TimedRun]) -> int:
        """How many requests' outputs are not those of the first run, in the worst of these."""
        first = self._runs[job.name][OURS][0]
        return max(sum(map(operator.ne, first.outputs, run.outputs)) for run in runs)

    def _time(self, engine: str, job: TimedJob) -> TimedRun:
        run = self._run_once(engine, job)
        if run.kernels_compiled and self._fills_cache:
            log.warning("%s compiled kernels, so this run of %s does not count.", engine, job.name)
            run = self._run_once(engine, job)
        if run.kernels_compiled:
            log.warning("%s's time for %s includes compiling kernels.", engine, job.name)
        return run

    def _run_once(self, engine: str, job: TimedJob) -> TimedRun:
        log.info("Running %s in %s", job.name, engine)
        [run] = self._process(engine, [job.items])
        busy = "" if run.gpu_busy is None else f", GPU busy {run.gpu_busy:.0%}"
        log.info(
            f"{job.name} in {engine}: {run.seconds:.2f} s{busy}, {run.output_tokens:,} tokens "
            f"out, after {run.load_seconds:.1f} s of loading"
        )
        if job.workload and not run.is_complete:
            raise BatchgenError(
                f"{run.version} did not return every token and logprob of {job.name}"
            )
        return run

    def _process(self, engine: str, jobs: list[list[BenchRequest]]) -> Iterator[TimedRun]:
        # Given the type that `auto` stood for, batchgen would leave out a checkpoint's FP8.
        is_ours = engine in (OURS, DRAFTED)
        options = self._options if is_ours else self._resolved.for_peers(self._options)
        task = engine, options, jobs, engine not in self._errors, time.monotonic()
        for message in in_new_process(engine, _run_jobs, *task):
            if isinstance(message, ResolvedOptions):
                self._resolved = message
            elif isinstance(message, _KernelErrors):
                self._errors[engine] = message
            else:
                yield message

    def _without_refused(self, job: TimedJob) -> TimedJob:
        """A file's lines that fail in batchgen are not given to a peer."""
        refused = self._runs[job.name][OURS][0].refused
        if len(refused) == len(job.items):
            raise BatchgenError("no request ran, so there is nothing to time")
        return job._replace(items=[x for i, x in enumerate(job.items) if i not in refused])

    def _roofline_seconds(self, job: TimedJob) -> float | None:
        """It is known for a whole workload of token ids, on one of `SHAPES` and a measured card."""
        workload, resolved = job.workload, self._resolved
        card = next((name for name in BYTES_A_SECOND if name in resolved.device_name), None)
        if not (workload and card and job.model in SHAPES and len(job.items) == workload.requests):
            return None
        if workload.turns > 1 or "prompt_token_ids" not in job.items[0].prompt:
            return None
        fp8 = resolved.fp8_activations, resolved.fp8_cache
        return roofline_seconds(
            self._options.model, workload, job.items, resolved.dtype, card, *fp8
        )

    def report(self, job: TimedJob) -> dict[str, Any]:
        runs = self._runs[job.name]
        best = {engine: min(found, key=lambda run: run.seconds) for engine, found in runs.items()}
        ours, floor = best[OURS], self._roofline_seconds(job)
        scale = job.file_requests and job.file_requests / (len(job.items) + len(ours.refused))

        def row(engine: str, run: TimedRun) -> dict[str, Any]:
            compared = DRAFTED in runs and engine in (OURS, DRAFTED)
            return {
                "engine": engine,
                "version": run.version,
                "seconds": [each.seconds for each in runs[engine]],
                **self._errors.get(engine, _KernelErrors())._asdict(),
                "output_tokens_per_second": run.output_tokens / run.seconds,
                "speedup": run.seconds / ours.seconds,
                "roofline_share": floor and floor / run.seconds,
                "output_tokens": run.output_tokens,
                "load_seconds": run.load_seconds,
                "gpu_busy": run.gpu_busy,
                "kernels_compiled": run.kernels_compiled,
                "whole_file_seconds": scale and run.load_seconds + scale * run.seconds,
                "outputs_changed": self._changed(job, runs[engine]) if compared else None,
            }

        return {
            "format_version": 1,
            "workload": job.name,
            "model": job.model,
            "schema": _has_schema(job.items[0]),
            "dtype": self._resolved.dtype,
            "fp8_activations": self._resolved.fp8_activations,
            "fp8_cache": self._resolved.fp8_cache,
            "device": self._resolved.device_name,
            "torch": torch.__version__,
            "speculate": self._options.speculate,
            "seed": self._options.seed,
            "requests": len(job.items),
            "file_requests": job.file_requests,
            "prompt_tokens": ours.prompt_tokens,
            "output_tokens": ours.output_tokens,
            "engines": [row(*pair) for pair in best.items()],
        }


def _run_jobs(
    name: str, options: Options, jobs: list[list[BenchRequest]], with_errors: bool, started: float
) -> Iterator[ResolvedOptions | TimedRun | _KernelErrors]:
    """This is the new process."""
    every = [item for items in jobs for item in items]
    engine: BenchmarkEngine
    if name in (OURS, DRAFTED):
        engine = Batchgen(options, has_images=any(item.has_images for item in every))
    else:
        engine = start_peer(name, options, every)
    load_seconds, dtype = time.monotonic() - started, options.dtype
    if isinstance(engine, Batchgen):
        dtype = engine.resolved.dtype
        yield engine.resolved
    for items in jobs:
        yield time_run(engine, items, load_seconds)
    if with_errors and dtype == "float32":
        yield _KernelErrors(*engine.kernel_errors())


def time_run(engine: BenchmarkEngine, items: list[BenchRequest], load_seconds: float) -> TimedRun:
    generate = engine.prepare(items)
    with GpuWatch(engine.device) as gpu:
        began = time.perf_counter()
        answers = generate()
        seconds = time.perf_counter() - began
    made = [answer for answer in answers if answer]
    return TimedRun(
        version=engine.version,
        load_seconds=load_seconds,
        seconds=seconds,
        gpu_busy=gpu.busy_seconds and min(1, gpu.busy_seconds / seconds),
        kernels_compiled=gpu.kernels_compiled,
        prompt_tokens=sum(len(answer.prompt) for answer in made),
        output_tokens=sum(len(output) for answer in made for output in answer.outputs),
        refused={index for index, answer in enumerate(answers) if not answer},
        is_complete=all(map(_is_complete, items, answers)),
        outputs=[answer.outputs for answer in made],
    )


def _is_complete(item: BenchRequest, answer: Generated | None) -> bool:
    params = item.params
    if not answer or len(answer.outputs) != params.get("n", 1):
        return False
    made = sum(map(len, answer.outputs))
    is_endless = params.get("ignore_eos") or _has_schema(item)
    if is_endless and "stop" not in params and made < item.output_tokens:
        return False
    scored = len(answer.prompt) - 1 if "prompt_logprobs" in params else 0
    return answer.logprobs == scored + (made if "logprobs" in params else 0)


def _has_schema(item: BenchRequest) -> bool:
    """That of `--schema`, which is too long to end."""
    return item.params.get("structured_outputs") == {"json": SCHEMA}
