"""The program of every rank but the first: load a share of the model, and do as the leader says.

`leader.py` starts it with its rank, its end of a socket pair, and the ranks' rendezvous file.
"""

import contextlib
import logging
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch

from batchgen.engine.config import EngineConfig, decide
from batchgen.engine.leader import Assignment, NewCache, RunnerSizes, least_spare_bytes
from batchgen.engine.startup import load_model, make_cache
from batchgen.engine.tower_loader import make_image_encoder
from batchgen.models.offload import Offloader
from batchgen.models.vision.families import read_vision_family
from batchgen.platforms.cuda import make_current
from batchgen.platforms.host_memory import exhausted
from batchgen.platforms.rank_group import RankGroup
from batchgen.protocol.errors import BatchgenError, brief
from batchgen.runner.graphs import Graphs
from batchgen.runner.ranks import FollowerRunner, RankModel


def follow(rank: int, link: Connection, receive: Callable[[], Any], rendezvous: str) -> None:
    """It returns only after an error, which it reports to the leader."""
    device = torch.device("cpu")
    try:
        task: Assignment = receive()
        torch.set_num_threads(task.threads)
        if (device := task.devices[rank]).type == "cuda":
            make_current(device)
        config = decide(replace(task.options, device=str(device)), task.devices)
        link.send("")
        with config.platform.active():
            runner = _start(config, task, RankGroup(rendezvous, rank, task.devices), receive)
        while True:
            message = receive()
            with config.platform.active():
                if isinstance(message, NewCache):
                    _replace_cache(config, runner, message)
                else:
                    runner.follow(message)
    except BatchgenError as error:
        report = str(error)
    except Exception as error:
        report = f"{type(error).__name__}: {brief(error)}\n{traceback.format_exc()}"
        if whose := exhausted(error, device):
            remedy = "lower --gpu-memory-utilization or --max-num-batched-tokens"
            report = f"{whose} ran out of memory: {remedy}"
    with contextlib.suppress(OSError):  # The cause may be that the leader has gone.
        link.send(report)


def _start(
    config: EngineConfig, task: Assignment, group: RankGroup, receive: Callable[[], Any]
) -> FollowerRunner:
    platform = config.platform
    own = load_model(
        config, config.ops, task.adapters, Offloader(platform, 0), lambda *_: None, group
    )
    if spare := least_spare_bytes(config, own.nbytes, group):
        platform.limit_memory(spare, 0)
    sizes: RunnerSizes = receive()
    graphs = None
    if sizes.graph_tokens:
        graphs = Graphs(platform, sizes.active_bytes, config.ops.dtype, sizes.graph_tokens)
    runner = FollowerRunner(
        platform,
        RankModel(own, group, send=lambda message: None),
        config.model_config.hidden_size,
        make_cache(config, sizes.cache_bytes),
        sizes.slots,
        graphs,
    )
    group.barrier()
    return runner


def _replace_cache(config: EngineConfig, runner: FollowerRunner, message: NewCache) -> None:
    """As `load_tower` has done on the leader. Each rank has the whole tower."""
    runner.release_cache()
    if message.image_sizes:
        family = read_vision_family(config.files, dict(config.options.mm_processor_kwargs or {}))
        runner.images = make_image_encoder(config, runner, family, *message.image_sizes)
    runner.kv_cache.allocate(message.cache_bytes)


def _listen(link: Connection, inbox: queue.SimpleQueue[bytes], rendezvous: str) -> None:
    """Pass messages on, and end the process once the leader has gone, whatever it is doing."""
    leader = os.getppid()
    with contextlib.suppress(EOFError, OSError):
        while os.getppid() == leader:  # A fork of the leader would keep the socket open.
            if link.poll(1):
                inbox.put(link.recv_bytes())
    shutil.rmtree(os.path.dirname(rendezvous), ignore_errors=True)
    os._exit(1)


def main() -> None:
    rank, descriptor, rendezvous = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # End at once, as the leader will notice that.
    logging.getLogger("batchgen").setLevel(logging.ERROR)  # The leader gives the same warnings.
    link, inbox = Connection(int(descriptor)), queue.SimpleQueue[bytes]()
    # It is no daemon, so after an error the process stays until the leader has read the cause.
    threading.Thread(target=_listen, args=(link, inbox, rendezvous)).start()
    follow(int(rank), link, lambda: pickle.loads(inbox.get()), rendezvous)


if __name__ == "__main__":
    main()
