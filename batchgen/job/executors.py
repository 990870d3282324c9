"""Where a job's requests run: on one engine in this process, or on workers that each hold one."""

import contextlib
import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from batchgen.cluster import ray_transport
from batchgen.cluster.driver import Cluster
from batchgen.cluster.placement import Workers, options_at, place_for
from batchgen.cluster.protocol import Description, Executor
from batchgen.data.errors import RequestError
from batchgen.data.options import Options
from batchgen.data.request import Request, Result, ResultStore, Tally
from batchgen.data.sampling_params import SamplingParams
from batchgen.job.resume import identity
from batchgen.job.rows import Rows

log = logging.getLogger("batchgen")


class LocalEngine:
    def __init__(
        self,
        options: Options,
        flags: SamplingParams,
        rows: Rows,
        on_layer: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        from batchgen.engine.llm_engine import LLMEngine  # This imports torch, which takes seconds.

        self._options, self._flags, self._rows = options, flags, rows
        self._llm_engine = LLMEngine(options, flags, on_layer)
        self._is_started = False
        self._has_mentioned_chat = False
        if rows.makes_chats:
            self._llm_engine.input_processor.require_chat()

    def describe(self, file_digests: dict[str, str] | None) -> Description:
        setup = self._llm_engine.setup
        found = Description(
            settings=identity.settings_of(setup, self._flags, self._rows),
            environment=identity.environment_of(setup),
            summary={
                "sampling": self._llm_engine.input_processor.effective_defaults(),
                "same_bytes_in_any_batch": setup.varies is None,
            },
            writes_date=self._writes_date(),
        )
        if file_digests is None:
            return found
        digests = dict(file_digests)
        model, references = identity.model_identity(setup, digests)
        return dataclasses.replace(found, model=model, references=references, file_digests=digests)

    def _writes_date(self) -> bool:
        """Templates read the date from `strftime_now`. Llama's take `date_string` in its place."""
        tokenizer = self._llm_engine.input_processor.tokenizer
        source = str(tokenizer.inner.chat_template) if tokenizer else ""
        given = self._options.chat_template_kwargs or {}
        return "strftime_now" in source and not ("date_string" in source and "date_string" in given)

    def can_run(self, request: Request) -> bool:
        try:
            return bool(self._llm_engine.input_processor.process(request))
        except RequestError:
            return False

    def start(self) -> dict[str, int]:
        engine, self._is_started = self._llm_engine.core, True
        return {
            "--max-num-seqs": engine.limits.sequences,
            "--max-num-batched-tokens": engine.limits.step_tokens,
            "--kv-cache-tokens": engine.cache_tokens,
            "same_bytes_in_any_batch": self._llm_engine.setup.varies is None,
        }

    def run(
        self,
        requests: Iterable[Request | None],
        tally: Tally,
        on_progress: Callable[[Tally], object],
        result_store: ResultStore | None,
    ) -> Iterator[tuple[Request, Result]]:
        tokenizer = self._llm_engine.input_processor.tokenizer
        if tokenizer and tokenizer.chat.exists:
            requests = map(self._mention_chat, requests)
        return self._llm_engine.run(requests, tally, on_progress, result_store)

    def _mention_chat(self, request: Request | None) -> Request | None:
        if request and isinstance(request.prompt, str) and not self._has_mentioned_chat:
            self._has_mentioned_chat = True
            log.info("Prompts: raw text. To apply the model's chat template, pass --chat.")
        return request

    def counts(self) -> Counter[str]:
        if not self._is_started:
            return Counter()
        core = self._llm_engine.core
        return Counter(
            cached_tokens=core.scheduler.cached_tokens,
            preemptions=core.scheduler.preemptions,
            draft_tokens=core.draft_tokens,
            accepted_draft_tokens=core.accepted_draft_tokens,
        )

    def samples(self) -> tuple[int, int]:
        if not self._is_started:
            return 0, 0
        scheduler = self._llm_engine.core.scheduler
        return len(scheduler.running), len(scheduler.waiting)


@contextlib.contextmanager
def cluster_maker(
    workers: Workers,
    device: str,
    flags: SamplingParams,
    rows: Rows,
    on_ready: Callable[[int, int], None],
) -> Iterator[Callable[[Options], Executor]]:
    """Connect to Ray, and yield a function that starts workers in place of any earlier ones."""
    ray_transport.require_ray()
    with ray_transport.connected(workers.address) as nodes:
        place = place_for(workers, device, nodes)
        each = "a GPU" if place.gpus else f"{place.cores} of the cores"
        where = f"the Ray cluster at {workers.address}" if workers.address else "this machine"
        log.info("Workers: %s on %s, each with %s", workers.count, where, each)
        transport: ray_transport.RayTransport | None = None

        def make_cluster(options: Options) -> Executor:
            nonlocal transport
            if transport:
                transport.kill_all()
            make_engine = functools.partial(LocalEngine, options_at(place, options), flags, rows)
            transport = ray_transport.RayTransport(make_engine, place)
            return Cluster(transport, workers.count, on_ready, flags)

        yield make_cluster
