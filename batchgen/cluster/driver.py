"""A job's executor over several workers, each of which holds one engine."""

import dataclasses
from collections.abc import Callable

from batchgen import __version__
from batchgen.cluster.dispatcher import Dispatcher
from batchgen.cluster.protocol import Description, Transport
from batchgen.cluster.worker_pool import WorkerPool
from batchgen.protocol.errors import BatchgenError
from batchgen.protocol.request import Request


class Cluster:
    """An `Executor` that loads no model and touches no device itself."""

    def __init__(
        self, transport: Transport, size: int, on_ready: Callable[[int, int], None]
    ) -> None:
        self._on_ready = on_ready
        self._pool = WorkerPool(transport, size)
        self.engine = Dispatcher(transport, self._pool)

    def describe(self, file_digests: dict[str, str] | None) -> Description:
        found: list[Description] = self._pool.prepare(
            "describe", file_digests or {}, on_progress=self._on_ready
        )
        if (theirs := found[0].environment["batchgen"]) != __version__:
            raise BatchgenError(
                f"the workers have batchgen {theirs}, and this is {__version__}: install one "
                "version on every machine"
            )
        digests = {name: digest for each in found for name, digest in each.file_digests.items()}
        return dataclasses.replace(found[0], file_digests=digests)

    def can_run(self, request: Request) -> bool:
        """A request that crashes its worker counts as one that can: it is then retried alone."""
        return self._pool.ask("can_run", request) is not False

    def start(self, is_resumed: bool = False) -> dict[str, int]:
        found = self._pool.prepare("start", on_progress=self._on_ready)
        limits = {flag: min(each[flag] for each in found) for flag in found[0]}
        self.engine.begin(slots=limits["--max-num-seqs"], has_succeeded=is_resumed)
        return limits | {"--data-parallel-size": len(found)}
