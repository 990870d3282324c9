"""How one layer of Qwen4's attention grows with the context, when decoding on a GPU.

    python scripts/bench_sparse_attention.py --dtype bfloat16 --sequences 32

The indexer reads a key for every four tokens, so its time grows. Attention's should not.
"""

import argparse
import functools

import torch
from triton.testing import do_bench_cudagraph

from batchgen.attention.backend import Batch, Rule, plan_on
from batchgen.attention.sparse import Index, SparseWork
from batchgen.attention.sparse_heads import SparseHeads
from batchgen_kernels.sparse_attention import choose_groups

HEADS = SparseHeads(16, 2, 256, index_heads=4, index_size=256, budget=2048, ratio=4)


def microseconds(length, sequences, dtype):
    """The indexer's time, and that of the indexer and attention together."""
    device, each = torch.device("cuda"), -(-length // 64)
    backend = HEADS.backend_class("triton")(HEADS, dtype, device)
    random = functools.partial(torch.randn, dtype=dtype, device=device)
    plain = random(2, sequences * each, HEADS.keys, 64, HEADS.size)
    cache = backend.dense.convert_cache(plain)
    index_keys = plain.new_zeros(sequences * each, *backend.index_shape())
    ends = torch.arange(HEADS.ratio - 1, len(index_keys) * 64, HEADS.ratio, device=device).int()
    backend.cache_groups(random(len(ends), HEADS.index_size), index_keys, ends)

    pages = torch.randperm(sequences * each).view(sequences, each).tolist()
    batch = Batch.of([1] * sequences, [length] * sequences, pages)
    plan = plan_on(device, backend.plan(batch, sequences))
    work = SparseWork(*plan.arrays[: len(SparseWork._fields)])
    q, rule = random(sequences, HEADS.queries, HEADS.size), Rule(HEADS.size**-0.5)
    index = Index(random(sequences, HEADS.index_heads, HEADS.index_size), index_keys)
    sizes = work.room.shape[1], HEADS.budget // HEADS.ratio, HEADS.ratio, backend.tiles
    runs = (
        lambda: choose_groups(*index, work.tokens, work.pages, *sizes),
        lambda: backend.attend(q, *cache, plan, rule, index),
    )
    return [1000 * do_bench_cudagraph(run) for run in runs]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--sequences", type=int, default=32)
    arguments = parser.parse_args()
    print("| Context | Indexer, µs | Attention, µs |\n|---|---|---|")
    for length in (8000, 16000, 32000, 64000):
        indexer, both = microseconds(length, arguments.sequences, getattr(torch, arguments.dtype))
        print(f"| {length:,} | {indexer:.0f} | {both - indexer:.0f} |")


if __name__ == "__main__":
    main()
