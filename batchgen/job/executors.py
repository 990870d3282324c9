"""Where a job's requests run: on one engine in this process, or on workers that each hold one."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator

from batchgen.cluster import ray_transport
from batchgen.cluster.driver import Cluster
from batchgen.cluster.placement import options_at, place_for
from batchgen.cluster.protocol import Description, Executor
from batchgen.job.config import Job, ProgressCallback
from batchgen.job.resume import identity
from batchgen.job.rows import Rows
from batchgen.protocol.errors import RequestError
from batchgen.protocol.options import Options
from batchgen.protocol.request import Request
from batchgen.protocol.sampling_params import SamplingParams
from batchgen.scheduling.config import SchedulerConfig

log = logging.getLogger("batchgen")

ExecutorFactory = Callable[[Options], Executor]


class LocalExecutor:
    def __init__(
        self,
        options: Options,
        flags: SamplingParams,
        rows: Rows,
        on_layer: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        from batchgen.engine.llm_engine import LLMEngine  # This imports torch, which takes seconds.

        self._options, self._flags, self._rows = options, flags, rows
        self.engine = LLMEngine(options, flags, on_layer)
        if rows.makes_chats:
            self.engine.input_processor.require_chat()

    def describe(self, file_digests: dict[str, str] | None) -> Description:
        config, processor = self.engine.config, self.engine.input_processor
        digests = dict(file_digests or {})
        model: dict[str, object] = {}
        references: list[str] = []
        if file_digests is not None:
            model, references = identity.model_identity(config, digests)
        return Description(
            settings=identity.settings_of(config, self._flags, self._rows),
            environment=identity.environment_of(config),
            summary={
                "sampling": processor.resolver.defaults(),
                "same_bytes_in_any_batch": config.batch_invariant,
            },
            model=model,
            references=references,
            file_digests=digests,
            pooling=config.model_config.pooling,
            writes_date=self._writes_date(),
            has_chat_template=bool(processor.tokenizer and processor.tokenizer.chat.exists),
        )

    def _writes_date(self) -> bool:
        """Templates read the date from `strftime_now`. Llama's take `date_string` in its place."""
        tokenizer = self.engine.input_processor.tokenizer
        source = str(tokenizer.inner.chat_template) if tokenizer else ""
        given = self._options.chat_template_kwargs or {}
        return "strftime_now" in source and not ("date_string" in source and "date_string" in given)

    def can_run(self, request: Request) -> bool:
        [prepared] = self.engine.input_processor.process([request])
        return not isinstance(prepared, RequestError)

    def start(self, is_resumed: bool = False) -> dict[str, int]:
        config = self.engine.core.config
        cache = (
            {"--kv-cache-tokens": config.cache.tokens}
            if isinstance(config, SchedulerConfig)
            else {}
        )
        return {
            "--max-num-seqs": config.max_num_seqs,
            "--max-num-batched-tokens": config.max_num_batched_tokens,
            **cache,
            "same_bytes_in_any_batch": self.engine.config.batch_invariant,
        }

    def sequences(self) -> tuple[int, int]:
        return self.engine.num_running, self.engine.num_waiting


@contextlib.contextmanager
def executor_factory(job: Job, progress: ProgressCallback) -> Iterator[ExecutorFactory]:
    """Yields a function that makes an executor. New workers replace any that it made before."""
    flags, rows, workers = job.flags, job.rows, job.workers
    if not workers:
        yield lambda options: LocalExecutor(options, flags, rows, progress.loading)
        return
    with ray_transport.connected(workers.address) as nodes:
        place = place_for(workers, job.options.device, nodes, job.options.tensor_parallel_size)
        gpus = "a GPU" if place.gpus == 1 else f"{place.gpus} GPUs"
        each = gpus if place.gpus else f"{place.cores} of the cores"
        where = f"the Ray cluster at {workers.address}" if workers.address else "this machine"
        log.info("Workers: %s on %s, each with %s", workers.count, where, each)
        transport = ray_transport.RayTransport(place)

        def make_cluster(options: Options) -> Executor:
            options = options_at(place, options)
            transport.reset(functools.partial(LocalExecutor, options, flags, rows))
            on_ready = functools.partial(progress.loading, unit="workers")
            return Cluster(transport, workers.count, on_ready)

        yield make_cluster
