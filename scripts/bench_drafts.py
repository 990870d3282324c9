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


def scripted_drafts(items, outputs, right):
    """The drafts by prompt. A prompt is known by its last tokens, which are random."""
    generator, drafts = np.random.default_rng(0), {}
    for item, [tokens] in zip(items, outputs, strict=True):
        is_wrong = generator.random(len(tokens)) >= right
        drafts[tuple(item.prompt["prompt_token_ids"][-4:])] = np.array(tokens) ^ is_wrong
    return drafts


def replace_draws(runner, drafts):
    sampler = runner.sampler

    def draw_drafts(logits, rows):
        type(sampler).draw_drafts(sampler, logits, rows)
        places = zip(rows.requests, rows.positions.tolist(), strict=True)
        tokens = [drafts[tuple(request.prompt[-4:])][position] for request, position in places]
        return to_device(runner.platform, np.array(tokens, np.int32))[0]

    sampler.draw_drafts = draw_drafts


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
    items = [item.with_params(seed=seed) for seed, item in enumerate(items)]  # for every run

    engine = started(given.model, given.dtype)
    engine.prepare(shortened(items))()
    plain = time_run(engine, items, 0)
    print(f"No drafts: {plain.seconds:.2f} s", flush=True)

    engine = None  # The next one needs its memory.
    engine = started(given.model, given.dtype, draft_model="mtp")
    core = engine._llm._core
    replace_draws(core.runner, scripted_drafts(items, plain.outputs, 0.7))
    engine.prepare(shortened(items))()
    for right in given.right:
        replace_draws(core.runner, scripted_drafts(items, plain.outputs, right))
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
