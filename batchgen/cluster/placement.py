"""What each worker gets of a cluster: a GPU for each rank, or an equal part of the cores."""

import dataclasses
import os
from dataclasses import dataclass
from typing import NamedTuple

from batchgen.frontend.prompts.chat import read_chat_template
from batchgen.protocol.errors import BatchgenError, UsageError, shown
from batchgen.protocol.options import PREDICTION_HEAD, Options

_DEVICES = ("auto", "cpu", "cuda", "rocm")


@dataclass(frozen=True)
class Workers:
    count: int
    address: str | None = None  # None starts Ray on this machine.

    def check(self, options: Options) -> None:
        if options.device not in _DEVICES:
            raise UsageError(
                f"with --data-parallel-size or --ray-address, --device must be one of "
                f"{', '.join(_DEVICES)}; not {shown(options.device)}. Choose GPUs with "
                "CUDA_VISIBLE_DEVICES, and use --shard for other devices."
            )
        host, _, port = (self.address or "").rpartition(":")
        is_plain = host and "/" not in host and port.isdecimal() and int(port) < 2**16
        if self.address not in (None, "auto") and not is_plain:
            raise UsageError(
                f"--ray-address must be auto or the head's HOST:PORT, not {shown(self.address)}. "
                "Run batchgen on one of the cluster's machines."
            )


class Node(NamedTuple):
    cores: int
    gpus: int


class Place(NamedTuple):
    cores: int  # 0 with a GPU, so that a shortage of cores never leaves a GPU idle
    gpus: int
    neighbours: int = 1  # the most workers that share one machine's memory


def place_for(workers: Workers, device: str, nodes: list[Node], ranks: int = 1) -> Place:
    count, gpus = workers.count, sum(node.gpus for node in nodes)
    owner = "the Ray cluster" if workers.address else "this machine"
    lacking = f"--data-parallel-size is {count}, and each worker needs its own"
    if device != "cpu" and (gpus or device != "auto"):
        if gpus < count:
            raise BatchgenError(f"{lacking} GPU, but {owner} has {gpus}")
        if (room := sum(node.gpus // ranks for node in nodes)) < count:
            raise BatchgenError(
                f"{lacking} {ranks} GPUs on one machine for --tensor-parallel-size, but {owner} "
                f"has room for {room}"
            )
        return Place(cores=0, gpus=ranks)
    for cores in range(max(node.cores for node in nodes), 0, -1):
        fits = [node.cores // cores for node in nodes]
        if sum(fits) >= count:
            return Place(cores=cores, gpus=0, neighbours=min(max(fits), count))
    raise BatchgenError(f"{lacking} core, but {owner} has {sum(node.cores for node in nodes)}")


def options_at(place: Place, options: Options) -> Options:
    """The job's options as a worker needs them. It may have another working directory."""

    def absolute(name: str) -> str:
        return os.path.abspath(name) if os.path.isdir(name) else name

    automatic = "cuda" if place.gpus else "cpu"
    draft = options.draft_model
    return dataclasses.replace(
        options,
        model=absolute(options.model),
        tokenizer=options.tokenizer and absolute(options.tokenizer),
        draft_model=absolute(draft) if draft and draft != PREDICTION_HEAD else draft,
        lora={name: absolute(path) for name, path in options.lora.items()},
        chat_template=options.chat_template and read_chat_template(options.chat_template),
        device=automatic if options.device == "auto" else options.device,
        gpu_memory_utilization=options.gpu_memory_utilization / place.neighbours,
    )
