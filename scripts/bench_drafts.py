"""What a prediction head gains, on random weights, if a given share of its drafts is right.

    python scripts/bench_drafts.py write --model qwen3.5-35b-a3b-half --right 0.7 0

A random head is always wrong. So it runs as usual, at its full cost, and each token that it draws
is then replaced: by the token that the job made with no drafts, or else by another.
"""

import argparse
import gc

import numpy as np

from batchgen.bench.engines import Batchgen
from batchgen.bench.speed import options_for, shortened, time_run
from batchgen.bench.workloads import SHAPES, WORKLOADS
from batchgen.protocol.options import Options
from batchgen.runner.input_buffers import to_device
from batchgen.scheduling.draft_policy import MAX_DRAFT_LENGTH


def replace_draws(runner, items, outputs, right):
    """A prompt is known by its last tokens, which are random."""
    numbers = {tuple(item.prompt["prompt_token_ids"][-4:]): n for n, item in enumerate(items)}
    longest = max(len(tokens) for [tokens] in outputs)
    script = np.zeros((len(items), longest + 2 * MAX_DRAFT_LENGTH + 2), np.int32)
    for row, [tokens] in zip(script, outputs, strict=True):
        row[: len(tokens)] = tokens
    script ^= np.random.default_rng(0).random(script.shape) >= right
    sampler, [script_gpu] = runner.sampler, to_device(runner.platform, script)
    number_of = np.zeros(runner.num_slots, np.int64)  # by slot

    def fill_slots(fills):
        type(sampler).fill_slots(sampler, fills)
        number_of[fills.slots] = [numbers[tuple(one.prompt[-4:])] for one in fills.requests]

    def draw_drafts(logits, rows, further):
        type(sampler).draw_drafts(sampler, logits, rows, further)
        places = number_of[rows.slots] * script.shape[1] + rows.positions
        return script_gpu.take(to_device(runner.platform, places)[0] + further)

    sampler.fill_slots, sampler.draw_drafts = fill_slots, draw_drafts


def started(model, dtype, **settings):
    gc.collect()
    settings |= dict(model=model, dtype=dtype, generation_config="none", speculate=False)
    return Batchgen(options_for(model, Options(**settings)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=["write", "large", "decode"])
    parser.add_argument("--model", default="qwen3.5-35b-a3b-half", choices=SHAPES)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--limit", type=int, help="run only this many requests")
    parser.add_argument("--right", type=float, nargs="+", default=[0.7], help="shares of drafts")
    given = parser.parse_args()
    items = WORKLOADS[given.workload].items()[: given.limit]
    items = [item.with_params(seed=seed) for seed, item in enumerate(items)]  # for every run

    engine = started(given.model, given.dtype)
    engine.prepare(shortened(items))()
    plain = time_run(engine, items, 0)
    print(f"No drafts: {plain.seconds:.2f} s", flush=True)

    engine = None  # The next one needs its memory.
    engine = started(given.model, given.dtype, draft_model="mtp")
    core = engine._llm._core
    replace_draws(core.runner, items, plain.outputs, 0.7)
    engine.prepare(shortened(items))()
    for right in given.right:
        replace_draws(core.runner, items, plain.outputs, right)
        proposed, accepted = core.stats.draft_tokens, core.stats.accepted_draft_tokens
        run = time_run(engine, items, 0)
        print(
            f"{right:.0%} right: {run.seconds:.2f} s, {plain.seconds / run.seconds:.2f} times as "
            f"fast, with {core.stats.accepted_draft_tokens - accepted:,} of "
            f"{core.stats.draft_tokens - proposed:,} drafts accepted. "
            f"The same tokens: {run.outputs == plain.outputs}",
            flush=True,
        )


if __name__ == "__main__":
    main()
