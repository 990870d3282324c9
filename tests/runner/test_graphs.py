"""When a graph is recorded. Whether it computes the right thing is for the GPU tests."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from batchgen import SamplingParams
from batchgen.platforms.cpu import CpuPlatform
from batchgen.runner.graphs import Graphs, max_graph_tokens
from harness import INTERPRETED, ON_GPU, SLOWLY_INTERPRETED, engine_of, generate, start


class Recording(CpuPlatform):
    def record(self, work):
        return work


def graphs_of(weight_bytes, dtype=torch.bfloat16):
    return Graphs(Recording(torch.device("cpu")), weight_bytes, dtype, 16384)


def sizes_run(weight_bytes, steps, dtype=torch.bfloat16):
    graphs, sizes = graphs_of(weight_bytes, dtype), []
    for tokens in steps:
        size = graphs.padded_size(tokens)
        graphs.run(lambda tensors: sizes.append(len(tensors[0])), [np.zeros(size, np.int32)], size)
    return sizes, len(graphs.recorded)


def test_a_small_model_borrows_graphs_and_a_large_one_records_its_own():
    steps = [2000] * 20 + list(range(2000, 0, -8))
    small, small_graphs = sizes_run(1.2e9, steps)
    large, large_graphs = sizes_run(140e9, steps)
    for sizes in (small, large):
        assert all(size >= tokens for size, tokens in zip(sizes, steps, strict=True))
    assert 1 < small_graphs <= 4 < 10 < large_graphs
    assert sum(large) < 1.1 * sum(steps)
    assert sum(sizes_run(1.2e9, steps, torch.float32)[0]) < sum(small)


def test_a_step_with_shorter_arrays_borrows_a_graph_until_that_has_cost_enough():
    graphs, seen = graphs_of(1e9), []

    def run(items, may_pad=True):
        arrays = [np.zeros((1, 8), np.int32), np.array(items, np.int32)]
        graphs.run(lambda tensors: seen.append(tensors[1].tolist()), arrays, 8, may_pad)
        return seen[-1]

    assert run([1, 2, 3]) == run([1, 2, 3]) == [1, 2, 3]
    assert run([4]) == [4, 0, 0] and run([]) == [0, 0, 0]
    assert run([5, 6], may_pad=False) == [5, 6] and run([7] * 4) == [7] * 4
    assert len(graphs.recorded) == 1
    assert [run([4]) for _ in range(200)][-1] == [4] and len(graphs.recorded) == 2


def test_a_few_sequences_get_the_smallest_tile_of_quantised_layers():
    assert sizes_run(6e9, [1, 4, 8, 9])[0] == [8, 8, 8, 16]


def test_only_a_small_model_records_large_steps_and_small_steps_do_not_borrow_them():
    models = (1.2e9, torch.bfloat16), (1.2e9, torch.float32), (16e9, torch.bfloat16)
    assert [max_graph_tokens(16384, *model) for model in models] == [16384, 4096, 4096]
    assert sizes_run(1.2e9, [16384, 15000, 16000, 40]) == ([16384, 16384, 16384, 48], 1)


def test_a_large_step_borrows_a_larger_graph_unless_it_keeps_coming():
    sizes, graphs = sizes_run(1.2e9, [16384] * 2 + [5000] * 20)
    assert sizes[2] == 16384 and sizes[-1] == 6144 and graphs == 2


@pytest.mark.parametrize("where", [INTERPRETED, ON_GPU])
def test_padding_is_costed_by_the_experts_that_a_token_takes(checkpoint, where):
    llm = start(checkpoint("qwen3-moe"), where, dtype="bfloat16", enforce_eager=True)
    model = engine_of(llm).runner.model
    config = transformers.AutoConfig.from_pretrained(checkpoint("qwen3-moe"))
    unused = 2 * (config.num_experts - config.num_experts_per_tok)  # in its two layers of experts
    weights = unused * 3 * config.hidden_size * config.moe_intermediate_size
    assert model.nbytes - model.active_bytes == 2 * weights


@pytest.mark.parametrize("where", [SLOWLY_INTERPRETED, ON_GPU])
def test_padding_takes_no_experts(checkpoint, where):
    from batchgen_kernels import experts

    llm, route, pairs = start(checkpoint("qwen3-moe"), where), experts.route, []

    def counted(logits, *arguments, **keywords):
        routes = route(logits, *arguments, **keywords)
        pairs.append((len(logits), routes.lengths.sum().item()))
        return routes

    with mock.patch.object(experts, "route", counted):
        generate(llm, [list(range(17))], SamplingParams(max_tokens=1))
    assert pairs == [(32, 17 * 2)] * 2
