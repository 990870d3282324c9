"""What `batchgen run -o out.jsonl` costs the host: short chat lines, one layer, one core.

    python scripts/bench_job.py --lines 100000 1000000
    python scripts/bench_job.py --checkout ../batchgen-0.3.0
    python scripts/bench_job.py --lines 5000 --profile job.prof

The model is so small that the time goes to reading, templates, tokens, scheduling and writing.
"""

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOKENIZER = ROOT / "tests/data/release-0.2.1/model"  # one token for each byte, and a chat template
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "max_position_embeddings": 256,
    "vocab_size": 320,
}
WORDS = ("good", "bad", "slow", "cheap", "film", "book", "hotel", "phone")


def write_model(folder):
    shutil.copytree(TOKENIZER, folder)
    (folder / "config.json").write_text(json.dumps(CONFIG))


def write_lines(path, count):
    rng = random.Random(0)
    with path.open("w") as file:
        for index in range(count):
            message = {"role": "user", "content": f"{' '.join(rng.choices(WORDS, k=2))} {index}"}
            print(json.dumps({"id": f"line-{index}", "messages": [message]}), file=file)


def measure(given, folder, count):
    source, output = folder / f"in-{count}.jsonl", folder / f"out-{count}.jsonl"
    write_lines(source, count)
    profiler = ["-m", "cProfile", "-o", given.profile.resolve()] if given.profile else []
    command = [sys.executable, "-P", *profiler, "-m", "batchgen", "run", "--quiet"]
    command += ["--model", folder / "model", "--load-format", "dummy", "--device", "cpu"]
    command += ["--max-tokens", "1", "--max-num-seqs", "256", "-i", source, "-o", output]
    paths = [given.checkout.resolve(), given.checkout.resolve() / "kernels"]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1"}

    began = time.perf_counter()
    child = os.posix_spawn(sys.executable, command, os.environ | environment)
    _, status, usage = os.wait4(child, 0)
    seconds = time.perf_counter() - began
    if status:
        sys.exit(f"batchgen ended with status {os.waitstatus_to_exitcode(status)}")
    with output.open("rb") as file:
        if (written := sum(1 for _ in file)) != count:
            sys.exit(f"the output has {written:,} lines, not {count:,}")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    print(f"{count:>9,} {seconds:9.1f} {cpu_seconds:9.1f} {usage.ru_maxrss / 1024:9,.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkout", type=Path, default=ROOT, help="the source tree to measure")
    parser.add_argument(
        "--lines", type=int, nargs="+", default=[1, 100_000], help="1 shows the cost of start-up"
    )
    parser.add_argument("--core", type=int, default=max(os.sched_getaffinity(0)))
    parser.add_argument("--profile", type=Path, help="write cProfile's data for the last run here")
    given = parser.parse_args()
    os.sched_setaffinity(0, {given.core})
    print("    Lines   Seconds     CPU s  Peak MiB")
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder, "model"))
        for count in given.lines:
            measure(given, Path(folder), count)


if __name__ == "__main__":
    main()
