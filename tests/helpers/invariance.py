"""Run the same requests in many kinds of batch, and compare their logits bit for bit."""

import torch

from batchgen import SamplingParams
from harness import engine_of, generate_with_logits, random_prompts, start

# Each changes how the same requests are batched. The pool is 12 pages.
FACTORS = {
    "one at a time": dict(max_num_seqs=1),
    "three at a time": dict(max_num_seqs=3),
    "small steps": dict(max_num_batched_tokens=37),
    "no prefix hits": dict(enable_prefix_caching=False),
    "pre-emption": dict(kv_cache_tokens=768, max_num_batched_tokens=100),
    "no graphs": dict(enforce_eager=True),
}


def requests():
    shared = random_prompts([140], seed=1)[0]
    prompts = random_prompts([60, 1, 63, 64, 65, 127, 50, 250, 510])
    prompts += [shared + tail for tail in random_prompts([1, 30, 52], seed=2)]
    long = random_prompts([520], seed=4)[0]  # Enough sequences share this to attend to it together.
    prompts += [long + tail for tail in random_prompts([1, 2, 9, 20, 33], seed=5)]
    styles = [dict(), dict(temperature=0.9, top_p=0.9), dict(temperature=1.2, presence_penalty=1)]
    return [
        (prompt, SamplingParams(max_tokens=28 - i, ignore_eos=True, seed=i, **styles[i % 3]))
        for i, prompt in enumerate(prompts)
    ]


def run(llm, pairs):
    results, logits = generate_with_logits(llm, *zip(*pairs, strict=True))
    return {tuple(r.prompt_token_ids): (r.outputs, x) for r, x in zip(results, logits, strict=True)}


def same(found, baseline):
    return all(
        outputs == baseline[prompt][0] and torch.equal(logits, baseline[prompt][1])
        for prompt, (outputs, logits) in found.items()
    )


def broken_factors(folder, where, **options):
    """The names of the factors that changed any bit."""
    pairs, llm = requests(), start(folder, where, **options)
    baseline = run(llm, pairs)
    assert engine_of(llm).scheduler.cached_tokens > 0
    assert bool(engine_of(llm).runner.graphs and engine_of(llm).runner.graphs.recorded) == (
        where == "cuda"
    )
    found = {"all prefixes cached": run(llm, pairs)}
    engine_of(llm).reset()
    found["order"] = run(llm, pairs[::-1])
    strangers = [
        (p, SamplingParams(max_tokens=9)) for p in random_prompts(range(2, 150, 4), seed=3)
    ]
    crowded = run(start(folder, where, **options), strangers + pairs[::2])
    found["neighbours"] = {prompt: crowded[tuple(prompt)] for prompt in baseline.keys() & crowded}

    for name, changes in FACTORS.items():
        llm = start(folder, where, **options | changes)
        engine_of(llm).scheduler.horizon = 0  # Admit rashly, or nothing would be pre-empted.
        found[name] = run(llm, pairs)
        assert (engine_of(llm).scheduler.preemptions > 0) == (name == "pre-emption")

    threads = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found[f"{count} threads"] = run(start(folder, where, **options), pairs)
    finally:
        torch.set_num_threads(threads)
    return [name for name in found if not same(found[name], baseline)]
