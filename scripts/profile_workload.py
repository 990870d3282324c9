"""Where a GPU's time goes in one of the benchmark's workloads.

python scripts/profile_workload.py WORKLOAD [SHAPE]
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

from batchgen.bench.engines import Batchgen
from batchgen.bench.workloads import SHAPES, WORKLOADS
from batchgen.data.options import Options

PARTS = {
    "_attention": "attention",
    "_merge_spans": "attention",
    "_linear": "linear layers and experts",
    "_grouped_linear": "linear layers and experts",
}


def shares(events):
    """A kernel starts early and waits for the one before, so it counts from that one's end."""
    seconds, before = Counter(), 0
    for end, start, name in sorted(events):
        seconds[PARTS.get(name, "the rest")] += (end - max(start, before)) / 1e9
        before = end
    return {part: spent / seconds.total() for part, spent in seconds.most_common()}


def main(name, shape=None):
    workload = WORKLOADS[name]
    items = workload.items()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[shape or workload.model]))
        engine = Batchgen(Options(model=folder, dtype="float32", load_format="dummy"))
        engine.prepare(items)()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            engine.prepare(items)()
    events = profile.profiler.kineto_results.events()
    kernels = [
        (e.end_ns(), e.start_ns(), e.name()) for e in events if e.device_type().name == "CUDA"
    ]
    for part, share in shares(kernels).items():
        print(f"{part}: {share:.0%}")
    held, total = torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[1]
    print(f"PyTorch held at most {held / 1e9:.1f} GB, or {held / total:.0%} of the GPU's memory")


if __name__ == "__main__":
    main(*sys.argv[1:])
