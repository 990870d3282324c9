"""Workers as Ray actors. Ray places them, carries calls, and says when one has died."""

import contextlib
import importlib.util
import io
import logging
import os
import queue
import signal
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from batchgen.cluster.placement import Node, Place
from batchgen.cluster.protocol import Answer, Lost, WorkerExecutor
from batchgen.cluster.ray_head import local_ray
from batchgen.cluster.worker import Worker
from batchgen.protocol.errors import BatchgenError, brief

log = logging.getLogger("batchgen")

_CONNECT_SECONDS = 10


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[list[Node]]:
    """Join a cluster, or start one. Ray ends our actors when this process leaves it, or dies."""
    if importlib.util.find_spec("ray") is None:
        raise BatchgenError(
            "--data-parallel-size and --ray-address need Ray: pip install 'batchgen[ray]'"
        )
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Under `uv run`, Ray would copy the working directory, inputs and all, to every worker.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    with contextlib.ExitStack() as stack:
        if address is None:
            address = stack.enter_context(local_ray())
        elif address != "auto":
            _require_listener(address)
        import ray

        stack.enter_context(contextlib.redirect_stdout(_Notices()))
        stack.callback(ray.shutdown)
        ours = signal.getsignal(signal.SIGTERM)
        try:
            # Ray puts the working folder on the workers' path, where files could shadow modules.
            with contextlib.chdir("/"):
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:  # Ray raises many types here.
            cause = brief(error)
            raise BatchgenError(f"cannot join the Ray cluster at {address}: {cause}") from None
        finally:
            signal.signal(signal.SIGTERM, ours)  # Ray's handler omits the resume hint.
        resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        yield [Node(int(each.get("CPU", 0)), int(each.get("GPU", 0))) for each in resources]


class _Notices(io.StringIO):
    """Sends Ray's notices to the log. Ray prints them on stdout, where results may be going."""

    def write(self, text: str) -> int:
        if text.strip():
            log.debug("Ray: %s", text.strip())
        return len(text)


def _require_listener(address: str) -> None:
    """Fail quickly if nothing listens at the address. Ray would retry for many minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise BatchgenError(
            f"cannot reach a Ray cluster at {address} ({error.strerror or error}): give the "
            "address that `ray start --head` printed"
        ) from None


class _Actor(Worker):
    def __init__(self, make_executor: Callable[[], WorkerExecutor], cores: int) -> None:
        if cores:  # torch is not imported yet, and will read these.
            allowed = os.environ.get("OMP_NUM_THREADS", "")
            threads = min(cores, int(allowed)) if allowed.isdecimal() else cores
            os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
        super().__init__(make_executor)


class RayTransport:
    def __init__(self, place: Place) -> None:
        import ray

        self._ray = ray
        self._cores = place.cores
        self._actors: dict[int, Any] = {}
        # The driver restarts a worker itself, since it must check the new one and find the cause.
        remote = ray.remote(num_cpus=place.cores, num_gpus=place.gpus, max_restarts=0)
        self._actor_class: Any = remote(_Actor)
        self._done = queue.SimpleQueue[tuple[int, Future[Answer]]]()

    def reset(self, make_executor: Callable[[], WorkerExecutor]) -> None:
        """Kill any workers, which must have no unanswered call. New ones use `make_executor`."""
        for rank in list(self._actors):
            self.kill(rank)
        self._make_executor = make_executor

    def spawn(self, rank: int) -> None:
        self._actors[rank] = self._actor_class.remote(self._make_executor, self._cores)

    def kill(self, rank: int) -> None:
        self._ray.kill(self._actors.pop(rank))

    def call(self, rank: int, method: str, *arguments: Any) -> None:
        future = self._actors[rank].call.remote(method, *arguments).future()
        future.add_done_callback(lambda done: self._done.put((rank, done)))

    def answers(self, seconds: float) -> list[tuple[int, Answer]]:
        try:
            done = [self._done.get(timeout=seconds)]
        except queue.Empty:
            return []
        done += [self._done.get() for _ in range(self._done.qsize())]
        return [(rank, _answer_of(future)) for rank, future in done]

    def now(self) -> float:
        return time.monotonic()


def _answer_of(future: Future[Answer]) -> Answer:
    error = future.exception()
    if error is None:
        return future.result()
    # Ray's message is a page long, with addresses and process ids that do not belong in a result.
    # Pick out the causes that a user can act on.
    missing = [line for line in str(error).splitlines() if line.startswith("ModuleNotFoundError")]
    cause = "its process ended"
    if missing:
        cause = f"{missing[-1]}. Install batchgen on every machine"
    elif type(error).__name__ == "OutOfMemoryError":
        cause = "its machine ran out of memory"
    return Answer(Lost(cause), ((logging.DEBUG, str(error)),))
