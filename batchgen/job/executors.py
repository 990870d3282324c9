"""Where a job's requests run: on one engine in this process, or on workers that each hold one."""

import contextlib
import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from batchgen.cluster import on_ray
from batchgen.cluster.contract import Description, Executor
from batchgen.cluster.driver import Cluster
from batchgen.cluster.placement import Workers, options_at, place_for
from batchgen.config import Options
from batchgen.errors import RequestError
from batchgen.job import identity
from batchgen.job.rows import Rows
from batchgen.params import SamplingParams
from batchgen.request import Memory, Request, Result, Tally

log = logging.getLogger("batchgen")


class LocalEngine:
    def __init__(
        self,
        options: Options,
        flags: SamplingParams,
        rows: Rows,
        on_layer: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        from batchgen.pipeline import Pipeline  # This imports torch, which takes seconds.

        self._options, self._flags, self._rows = options, flags, rows
        self._pipeline = Pipeline(options, flags, on_layer)
        self._is_started = False
        if rows.makes_chats:
            self._pipeline.translator.require_chat()

    def describe(self, file_digests: dict[str, str] | None) -> Description:
        setup = self._pipeline.setup
        found = Description(
            settings=identity.settings_of(setup, self._flags, self._rows),
            environment=identity.environment_of(setup),
            summary={
                "sampling": self._pipeline.translator.effective_defaults(),
                "same_bytes_in_any_batch": setup.varies is None,
            },
        )
        if file_digests is None:
            return found
        digests = dict(file_digests)
        model, references = identity.model_identity(setup, digests)
        return dataclasses.replace(found, model=model, references=references, file_digests=digests)

    def can_run(self, request: Request) -> bool:
        try:
            return bool(self._pipeline.translator.tasks(request))
        except RequestError:
            return False

    def start(self) -> dict[str, int]:
        engine, self._is_started = self._pipeline.engine, True
        return {
            "--max-num-seqs": engine.limits.sequences,
            "--max-num-batched-tokens": engine.limits.step_tokens,
            "--kv-cache-tokens": engine.cache_tokens,
            "same_bytes_in_any_batch": self._pipeline.setup.varies is None,
        }

    def run(
        self,
        requests: Iterable[Request | None],
        tally: Tally,
        on_progress: Callable[[Tally], object],
        memory: Memory | None,
    ) -> Iterator[tuple[Request, Result]]:
        return self._pipeline.run(requests, tally, on_progress, memory)

    def counts(self) -> Counter[str]:
        if not self._is_started:
            return Counter()
        scheduler = self._pipeline.engine.scheduler
        return Counter(cached_tokens=scheduler.cached_tokens, preemptions=scheduler.preemptions)

    def samples(self) -> tuple[int, int]:
        if not self._is_started:
            return 0, 0
        scheduler = self._pipeline.engine.scheduler
        return len(scheduler.running), len(scheduler.waiting)


@contextlib.contextmanager
def cluster_of(
    workers: Workers,
    options: Options,
    flags: SamplingParams,
    rows: Rows,
    on_ready: Callable[[int, int], None],
) -> Iterator[Executor]:
    on_ray.require_ray()
    with on_ray.connected(workers.address) as nodes:
        place = place_for(workers, options.device, nodes)
        each = "a GPU" if place.gpus else f"{place.cores} of the cores"
        where = f"the Ray cluster at {workers.address}" if workers.address else "this machine"
        log.info("Workers: %s on %s, each with %s", workers.count, where, each)
        make_engine = functools.partial(LocalEngine, options_at(place, options), flags, rows)
        yield Cluster(on_ray.RayTransport(make_engine, place), workers.count, on_ready, flags)
