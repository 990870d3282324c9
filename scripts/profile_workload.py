"""Where the time goes in the benchmark's workloads: the GPU's by kernel, the host's by function.

    python scripts/profile_workload.py fewshot label --dtype bfloat16
    python scripts/profile_workload.py large --model gpt-oss-20b

After a short warm-up, each workload runs once under each profiler. The host's profiler slows
Python down, so read its figures as shares.
"""

import argparse
import cProfile
import gc
import pstats
import time
from collections import Counter

import torch

from batchgen.bench.engines import Batchgen
from batchgen.bench.speed import options_for, shortened
from batchgen.bench.workloads import WORKLOADS
from batchgen.protocol.options import Options


def seconds_by_kernel(events):
    """A kernel starts early and waits for the one before, so it counts from that one's end."""
    seconds, calls, before = Counter(), Counter(), 0
    for end, start, name in sorted(events):
        seconds[name] += (end - max(start, before)) / 1e9
        calls[name] += 1
        before = end
    return seconds, calls


def profile_gpu(generate, top):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        began = time.perf_counter()
        generate()
        wall = time.perf_counter() - began
    events = profile.profiler.kineto_results.events()
    seconds, calls = seconds_by_kernel(
        (e.end_ns(), e.start_ns(), e.name()) for e in events if e.device_type().name == "CUDA"
    )
    print(f"The GPU was busy for {seconds.total():.2f} of {wall:.2f} s")
    print(" seconds  share    calls  us each  kernel")
    for name, spent in seconds.most_common(top):
        share, count = spent / seconds.total(), calls[name]
        print(f"{spent:8.3f} {share:6.1%} {count:8} {1e6 * spent / count:8.1f}  {name[:70]}")
    held, total = torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[1]
    print(f"PyTorch held at most {held / 1e9:.1f} GB, or {held / total:.0%} of the GPU's memory")


def profile_host(generate, top):
    with cProfile.Profile() as profile:
        generate()
    stats = pstats.Stats(profile).strip_dirs()
    print(f"The host took {stats.total_tt:.2f} s under its profiler, waiting included")
    print("     own  with callees    calls  function")
    by_own_time = sorted(stats.stats.items(), key=lambda pair: -pair[1][2])
    for (file, line, function), (_, calls, own, total, _) in by_own_time[:top]:
        place = f" ({file}:{line})" if line else ""
        print(f"{own:8.3f} {total:13.3f} {calls:8}  {function[:60]}{place}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--model", help="another model or shape")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--attention-backend")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--limit", type=int, help="run only this many requests")
    parser.add_argument("--only", choices=["gpu", "host"], help="run only one profiler")
    parser.add_argument("--top", type=int, default=15, help="rows in each table")
    given = parser.parse_args()
    settings = {k: vars(given)[k] for k in ("dtype", "attention_backend", "deterministic")}

    engine = loaded = None
    for name in given.workloads:
        model, items = given.model or WORKLOADS[name].model, WORKLOADS[name].items()[: given.limit]
        if model != loaded:
            engine = None  # The next one needs its memory.
            gc.collect()
            options = Options(model=model, generation_config="none", speculate=False, **settings)
            engine, loaded = Batchgen(options_for(model, options)), model
        print(f"\n{name}: {model} in {engine.dtype} on {engine.device_name}", flush=True)
        engine.prepare(shortened(items))()
        if engine.device.type == "cuda" and given.only != "host":
            profile_gpu(engine.prepare(items), given.top)
        if given.only != "gpu":
            profile_host(engine.prepare(items), given.top)


if __name__ == "__main__":
    main()
