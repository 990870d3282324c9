"""How busy the driver keeps stand-in engines. docs/scaling.md has the commands and the figures.

All but the engines is real: reading, dealing, Ray's actors, the journal and the output.
"""

import argparse
import contextlib
import functools
import json
import random
import resource
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from batchgen.cli.display import Display
from batchgen.cluster import ray_transport
from batchgen.cluster.driver import Cluster
from batchgen.cluster.placement import Place, Workers
from batchgen.formats.readers.source import Input
from batchgen.job.config import Job
from batchgen.job.rows import Rows
from batchgen.job.run import run_job
from batchgen.protocol.options import Options
from batchgen.protocol.sampling_params import SamplingParams
from hosts import Host
from standins import TimedEngine


class Stopwatch(Display):
    def begin(self, activity, total, resumed):
        self.processor_began = time.process_time()

    def advance(self, stats):
        super().advance(stats)
        self.processor_seconds = time.process_time() - self.processor_began


def write_requests(path, count):
    """Prompts of 500 characters in groups of 8 that share 400, and outputs of 32 to 224 tokens."""
    rng = random.Random(0)
    with path.open("w") as file:
        for index in range(count):
            prompt = f"{index // 8:08} " * 44 + f"{rng.getrandbits(416):0104x}"
            print(json.dumps({"prompt": prompt, "max_tokens": rng.randint(32, 224)}), file=file)


def measure(given, folder):
    @contextlib.contextmanager
    def stand_ins(job, progress):
        engine = functools.partial(TimedEngine, given.slots, given.step_ms / 1000)
        with ray_transport.connected(None):
            transport = ray_transport.RayTransport(Place(cores=0, gpus=0))
            transport.reset(engine)
            yield lambda options: Cluster(transport, given.workers, progress.loading)

    write_requests(folder / "in.jsonl", given.requests)
    job = Job(
        input=Input(files=(str(folder / "in.jsonl"),)),
        rows=Rows(),
        options=Options(model="stand-in"),
        flags=SamplingParams(),
        output=folder / "out.jsonl",
        overwrite=False,
        summary=None,
        workers=Workers(given.workers),
    )
    watch = Stopwatch(bars=False)
    with mock.patch("batchgen.job.run.executor_factory", stand_ins):
        summary = run_job(job, watch)
    count, seconds = summary.totals.requests, summary.seconds
    print(f"{count:,} requests on {given.workers} workers in {seconds:.1f} s")
    print(f"{count / seconds:,.0f} requests/s")
    print(f"{count / watch.processor_seconds:,.0f} for each second of the driver's processor time")
    print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MiB in the driver")
    if given.step_ms:
        work = summary.totals.completion_tokens * given.step_ms / 1000
        print(f"{work / (given.workers * given.slots * seconds):.1%} of the slots' time was used")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument(
        "--slots", type=int, default=64, help="requests that an engine runs at once"
    )
    parser.add_argument("--step-ms", type=float, default=20, help="0 finds the driver's ceiling")
    parser.add_argument("--requests", type=int, default=150_000)
    given = parser.parse_args()
    code = "import bench_cluster, sys; bench_cluster.on_host(sys.argv[1])"
    with contextlib.closing(Host()) as host:
        sys.exit(host.python("-c", code, json.dumps(vars(given)), stdout=None, stderr=None).wait())


def on_host(given):
    with tempfile.TemporaryDirectory() as folder:
        measure(argparse.Namespace(**json.loads(given)), Path(folder))


if __name__ == "__main__":
    main()
