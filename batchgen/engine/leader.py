"""Rank 0 of a split model: it starts a process for each other rank, and ends them all together.

A follower is a new Python process that runs `follower.py`, so the calling program is never imported
again. Messages reach it through a private socket pair, and tensors through the `RankGroup`. It
answers once that it has started, and after that only to report the error that ended it.

Ranks must make the same exchanges in the same order. So Ctrl-C waits for the end of a step, and
after any failure in a step the engine cannot be used again.
"""

import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple, cast

import torch

from batchgen.engine.config import EngineConfig
from batchgen.engine.core import EngineCore
from batchgen.models.base import Model
from batchgen.models.lora.adapter import Adapter
from batchgen.platforms.cpu import thread_count, using_threads
from batchgen.platforms.rank_group import RankGroup
from batchgen.protocol.core import CoreOutput
from batchgen.protocol.errors import BatchgenError
from batchgen.protocol.options import Options
from batchgen.runner.graphs import Graphs
from batchgen.runner.model_runner import ModelRunner
from batchgen.runner.ranks import RankModel
from batchgen.scheduling.config import SchedulerConfig

log = logging.getLogger("batchgen")

_FOLLOWER = ("-P", "-m", "batchgen.engine.follower")  # -P: the working folder shadows no module.
_POLL_SECONDS = 0.1
_CAUSE_SECONDS = 2  # how long an exchange's error waits to be explained by a follower's end


class Assignment(NamedTuple):
    """A follower's first message."""

    options: Options
    adapters: list[Adapter]
    devices: tuple[torch.device, ...]
    threads: int


class RunnerSizes(NamedTuple):
    """Its second: what the leader's memory plan has decided."""

    slots: int
    cache_bytes: int
    active_bytes: int  # the leader's, which decide how graphs are padded
    graph_tokens: int  # 0 is no graphs


class NewCache(NamedTuple):
    """The leader has tried to load a vision tower, which empties the cache."""

    cache_bytes: int
    image_sizes: tuple[int, int] | None  # a step's sequences and tokens, if the tower was loaded


class Followers:
    group: RankGroup  # once they have connected

    def __init__(self, config: EngineConfig) -> None:
        self._config, self._owner = config, os.getpid()
        self.threads = max(1, thread_count() // len(config.rank_devices))  # for each rank
        self._processes: list[subprocess.Popen[bytes]] = []
        self._links: list[Connection] = []
        self._failure: str | None = None
        self._stopping = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._folder = tempfile.TemporaryDirectory(prefix="batchgen-ranks-")

    def start(self, adapters: list[Adapter]) -> None:
        """Start and connect the followers, which then load their shares. Call it `guarded`."""
        config, rendezvous = self._config, os.path.join(self._folder.name, "rendezvous")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        for rank in range(1, len(config.rank_devices)):
            ours, theirs = Pipe()
            self._links.append(ours)
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, *_FOLLOWER, str(rank), str(theirs.fileno()), rendezvous],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # A terminal's Ctrl-C is for the leader alone.
                )
            self._processes.append(process)
        options = replace(config.options, revision=config.files.commit(), draft_model=None)
        with contextlib.suppress(ConnectionError):  # The follower's answer will say why.
            self.send(Assignment(options, adapters, config.rank_devices, self.threads))
        for rank in range(1, len(config.rank_devices)):
            if failure := self._read(rank):
                raise BatchgenError(failure)
        self._watcher.start()
        self.group = self._connect(rendezvous)
        log.debug("Followers: processes %s", [process.pid for process in self._processes])

    def _connect(self, rendezvous: str) -> RankGroup:
        """On a thread that can be left behind, since it would go on waiting for a dead rank."""
        group: Future[RankGroup] = Future()

        def connect() -> None:
            try:
                with self._config.platform.active():
                    group.set_result(RankGroup(rendezvous, 0, self._config.rank_devices))
            except Exception as error:
                group.set_exception(error)

        thread = threading.Thread(target=connect, daemon=True)
        thread.start()
        while thread.is_alive():
            thread.join(_POLL_SECONDS)
            self.check()
        return group.result()

    def join(self, own: Model, weight_bytes: int) -> RankModel:
        """Wait until every rank has loaded its share. Returns the whole model."""
        self._config.rank_spare_bytes = least_spare_bytes(self._config, weight_bytes, self.group)
        return RankModel(own, self.group, self.send)

    def lead(self, runner: ModelRunner, limits: SchedulerConfig, *rest: Any) -> "LeaderCore":
        """Have the followers make their runners. The arguments are those of `EngineCore`."""
        graph_tokens = runner.graphs.max_tokens if runner.graphs else 0
        nbytes = runner.kv_cache.nbytes, runner.model.active_bytes
        self.send(RunnerSizes(limits.max_num_seqs, *nbytes, graph_tokens))
        with runner.platform.active():
            self.group.barrier()
        runner.before_forward = cast(RankModel, runner.model).announce
        core = LeaderCore(runner, limits, *rest)
        core.followers = self
        weakref.finalize(core, _stop, self, runner.graphs)  # also when the program exits
        return core

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for link in self._links:
            link.send_bytes(data)

    def check(self) -> None:
        if self._failure:
            raise BatchgenError(self._failure)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """For all work that the followers take part in. If it fails, they are ended."""
        self.check()
        try:
            with using_threads(self.threads):
                yield
            self.check()  # An aborted exchange raises nothing on a GPU, and leaves wrong numbers.
        except BaseException as error:
            if isinstance(error, RuntimeError | OSError) and self._watcher.is_alive():
                self._stopping.wait(_CAUSE_SECONDS)
            cause = self._failure
            self.stop()
            self._failure = cause or "the model's other ranks were ended by an earlier error"
            if cause and isinstance(error, Exception):
                raise BatchgenError(cause) from None
            raise

    def stop(self) -> None:
        if os.getpid() != self._owner:  # a fork of the calling program
            return
        self._stopping.set()
        self._kill()
        if self._watcher.is_alive() and self._watcher is not threading.current_thread():
            self._watcher.join(_CAUSE_SECONDS)  # NCCL's abort lasts until the graphs are freed.
        self._folder.cleanup()

    def _kill(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()

    def _watch(self) -> None:
        """When one follower ends, end the others too, which releases a leader that waits."""
        while not self._stopping.is_set():
            ready = wait(self._links, _POLL_SECONDS)
            if ready and not self._stopping.is_set():
                said = {
                    self._processes[i]: self._read(i + 1)
                    for i, link in enumerate(self._links)
                    if link in ready
                }
                # One that has died is the cause, and the others only report its absence.
                self._failure = said[min(said, key=lambda process: process.returncode is None)]
                self._stopping.set()
        self._kill()
        if hasattr(self, "group"):
            self.group.abort()

    def _read(self, rank: int) -> str:
        """Wait for a follower's next answer: what has gone wrong, or nothing."""
        try:
            error, _, details = self._links[rank - 1].recv().partition("\n")
            if details:
                log.debug("Rank %s: %s", rank, details)
        except (EOFError, OSError):
            status = self._processes[rank - 1].wait()
            error = f"its process ended with status {status}"
            if status < 0:
                error = f"its process was ended by signal {-status} ({signal.strsignal(-status)})"
        device = self._config.rank_devices[rank]
        return error and f"rank {rank} of --tensor-parallel-size, on {device}, has failed: {error}"


class LeaderCore(EngineCore):
    followers: Followers

    def announce_cache(self) -> None:
        sizes = self.config.max_num_seqs, self.config.max_num_batched_tokens
        message = NewCache(self.runner.kv_cache.nbytes, sizes if self.runner.images else None)
        with _interrupts_deferred(), self.followers.guarded():
            self.followers.send(message)

    def step(self) -> list[CoreOutput]:
        with _interrupts_deferred(), self.followers.guarded():
            return super().step()


def least_spare_bytes(config: EngineConfig, weight_bytes: int, group: RankGroup) -> int | None:
    """What every rank has for its cache and steps, unless the user has set the cache's size."""
    options, platform = config.options, config.platform
    group.barrier()  # Ranks on one device must all have loaded.
    if options.kv_cache_tokens:
        return None
    spare = platform.spare_bytes(options.gpu_memory_utilization, weight_bytes)
    return group.minimum(spare // config.rank_devices.count(platform.device))


def _stop(followers: Followers, graphs: Graphs | None) -> None:
    if graphs:
        graphs.release()
    followers.stop()


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(signal.SIGINT, None)
