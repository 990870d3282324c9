"""Where the ranks of `--tensor-parallel-size` run, and what cannot be split among them."""

import os

import torch

from batchgen.models.base import ModelConfig
from batchgen.models.split import rank_config, split_problem
from batchgen.platforms.base import Platform
from batchgen.platforms.cuda import gpu_names
from batchgen.platforms.rank_group import uses_nccl
from batchgen.protocol.errors import BatchgenError, UsageError, shown
from batchgen.protocol.options import PREDICTION_HEAD, RANK_GPUS_VARIABLE, Options


def one_ranks_model(options: Options, model: ModelConfig, platform: Platform) -> ModelConfig:
    ranks = options.tensor_parallel_size
    if model.spec is None:
        why = "it is an encoder" if model.is_encoder else "it runs through transformers' code"
        raise refusal(options, f"{options.model} cannot be split, since {why}")
    if problem := split_problem(model.spec, ranks):
        most = max(heads.queries for heads in model.caches)
        sizes = [str(n) for n in range(2, most + 1) if not split_problem(model.spec, n)]
        remedy = f". It can take {', '.join(sizes)}" if sizes else ""
        raise refusal(options, f"in {options.model}, {problem}{remedy}")
    # PyTorch's operations may choose the order of a sum by the number of outputs.
    if platform.triton_problem() and platform.cpu_kernels_problem():
        is_cpu = platform.built_in_kind == "cpu"
        problem = platform.cpu_kernels_problem() if is_cpu else platform.triton_problem()
        raise refusal(options, f"batchgen's kernels do not run here ({problem})")
    if options.draft_model == PREDICTION_HEAD:
        raise refusal(options, "--draft-model mtp shares the model's embeddings, which are split")
    return rank_config(model, model.spec, ranks)


def refusal(options: Options, why: str) -> BatchgenError:
    flag = f"--tensor-parallel-size {options.tensor_parallel_size}"
    return BatchgenError(f"{flag} cannot be used: {why}")


def devices_for(options: Options, first: torch.device) -> tuple[torch.device, ...]:
    """Each rank's device: the GPUs from `first` on, or the same CPU for all."""
    ranks = options.tensor_parallel_size
    if first.type != "cuda":
        return (first,) * ranks
    indices = [*range(first.index, first.index + ranks)]
    if listed := os.environ.get(RANK_GPUS_VARIABLE):
        indices = [int(index) for index in listed.split(",") if index.isdecimal()]
        if len(indices) != ranks or indices[0] != first.index:
            raise UsageError(
                f"{RANK_GPUS_VARIABLE} must give a GPU's number for each of {ranks} ranks, "
                f"starting with {first.index}; not {shown(listed)}"
            )
    every_name = gpu_names()
    if max(indices) >= (found := len(every_name)):
        raise refusal(
            options, f"it needs GPUs {first.index} to {max(indices)}, and PyTorch sees {found}"
        )
    # What every rank computes for itself, such as the choice of experts, must have the same bits.
    if len(names := {every_name[index] for index in indices}) > 1:
        raise refusal(
            options, f"its GPUs must be alike, and they are {' and '.join(sorted(names))}"
        )
    return tuple(torch.device(first.type, index) for index in indices)


def shares_a_gpu(devices: tuple[torch.device, ...]) -> bool:
    """Such ranks exchange through the host's memory, which a graph cannot record."""
    return devices[0].type == "cuda" and not uses_nccl(devices)
