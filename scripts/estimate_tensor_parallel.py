"""Count the bytes that ranks exchange, and estimate Llama-3-70B's efficiency on H200s from them.

    python scripts/estimate_tensor_parallel.py

It runs one layer of the real width, in bfloat16, on two ranks of a CPU. That needs about 10 GB.
The efficiency is the share of a step that a GPU spends on its part of one card's work.
"""

import json
import tempfile
from collections import Counter
from pathlib import Path

from batchgen import LLM, SamplingParams
from batchgen.bench.workloads import SHAPES

SHAPE = SHAPES["llama-3-70b"]
LAYERS, HIDDEN = SHAPE["num_hidden_layers"], SHAPE["hidden_size"]
KEYS = HIDDEN // SHAPE["num_attention_heads"] * SHAPE["num_key_value_heads"]
LAYER_WEIGHTS = HIDDEN * (2 * HIDDEN + 2 * KEYS + 3 * SHAPE["intermediate_size"])

NVLINK = 450e9  # bytes a second into one card: half of the published 900 GB/s
MEMORY = 4.8e12  # bytes a second, as published
FLOPS = 800e12  # as in the benchmark's roofline
LATENCY = 10e-6  # seconds for each exchange: an assumption
CONTEXT = 1024  # tokens of each sequence
STEPS = {
    "8,192 prompt tokens": (8192, 8),
    "256 sequences decoding": (256, 256),
    "16 sequences decoding": (16, 16),
}


def measure(rows=4):
    """The whole tensors' bytes for each row, and the number of exchanges, in one step."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPE | {"num_hidden_layers": 1}))
        options = dict(dtype="bfloat16", load_format="dummy", kv_cache_tokens=1024)
        llm = LLM(folder, device="cpu", tensor_parallel_size=2, **options)
    group, sizes, calls = llm._core.followers.group, Counter(), Counter()

    def counted(name, exchange):
        def call(x):
            result = exchange(x)
            whole = x if result is None else result
            part = "layer" if name == "gather" else "rest"
            part = "logits" if whole.shape[-1] == SHAPE["vocab_size"] else part
            sizes[part] += whole.nbytes * (2 if name == "merge" else 1) // rows  # out and back
            calls[part] += 1
            return result

        return call

    for name in ("gather", "merge", "broadcast"):
        setattr(group, name, counted(name, getattr(group, name)))
    llm.generate([[i] for i in range(rows)], SamplingParams(max_tokens=1), use_tqdm=False)
    return sizes, calls


def one_card_seconds(tokens, sequences):
    weights, head = LAYERS * LAYER_WEIGHTS, HIDDEN * SHAPE["vocab_size"]
    linear = max(2 * (tokens * weights + sequences * head) / FLOPS, 2 * (weights + head) / MEMORY)
    if tokens == sequences:
        return linear + sequences * CONTEXT * LAYERS * 4 * KEYS / MEMORY
    return linear + tokens * CONTEXT * LAYERS * 2 * HIDDEN / FLOPS


def main():
    sizes, calls = measure()
    for part in sizes:
        print(f"{part}: {sizes[part]:,} bytes for each row, in {calls[part]} exchanges")
    exchanges = LAYERS * calls["layer"] + calls["logits"] + calls["rest"]
    for name, (tokens, sequences) in STEPS.items():
        moved = tokens * (LAYERS * sizes["layer"] + sizes["rest"]) + sequences * sizes["logits"]
        cells = []
        for cards in (2, 4, 8):
            work = one_card_seconds(tokens, sequences) / cards
            # A card receives the others' parts, and then copies the whole into the order of rows.
            waiting = moved * (1 - 1 / cards) / NVLINK + 2 * moved / MEMORY + exchanges * LATENCY
            cells.append(f"{work / (work + waiting):.0%}")
        print(f"| {name} | {moved / 1e9:.2f} GB | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
