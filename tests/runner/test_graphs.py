"""When a graph is recorded. Whether it computes the right thing is for the GPU tests."""

import numpy as np
import torch

from batchgen.platforms.cpu import CpuPlatform
from batchgen.runner.graphs import Graphs, max_graph_tokens


class Recording(CpuPlatform):
    def record(self, work):
        return work


def sizes_run(weight_bytes, steps):
    graphs, sizes = Graphs(Recording(torch.device("cpu")), weight_bytes, 16384), []
    for tokens in steps:
        size = graphs.padded_size(tokens)
        graphs.run(lambda tensors: sizes.append(len(tensors[0])), [np.zeros(size, np.int32)], size)
    return sizes, len(graphs.recorded)


def test_a_small_model_borrows_graphs_and_a_large_one_records_its_own():
    steps = [2000] * 20 + list(range(2000, 0, -8))
    small, small_graphs = sizes_run(270e6, steps)
    large, large_graphs = sizes_run(16e9, steps)
    for sizes in (small, large):
        assert all(size >= tokens for size, tokens in zip(sizes, steps, strict=True))
    assert 1 < small_graphs <= 4 < 10 < large_graphs
    assert sum(large) < 1.1 * sum(steps)


def test_a_few_sequences_get_the_smallest_tile_of_quantised_layers():
    assert sizes_run(6e9, [1, 4, 8, 9])[0] == [8, 8, 8, 16]


def test_only_a_small_model_records_large_steps_and_small_steps_do_not_borrow_them():
    models = (1.2e9, torch.bfloat16), (1.2e9, torch.float32), (16e9, torch.bfloat16)
    assert [max_graph_tokens(16384, *model) for model in models] == [16384, 4096, 4096]
    assert sizes_run(1.2e9, [16384, 15000, 16000, 40]) == ([16384, 16384, 16384, 48], 1)
