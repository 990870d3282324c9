"""Runs a command with an engine that costs nothing, and prints its CPU seconds and peak MiB.

python stub_jobs.py run --model any -i in.jsonl -o out.parquet
"""

import re
import sys
import time
from pathlib import Path
from unittest import mock

from batchgen.cli.app import app
from batchgen.cluster.protocol import Description
from batchgen.engine.interface import Stats
from batchgen.protocol.request import Output, Result, Usage


class Echo:
    """Answers each request with its prompt, at once."""

    def __init__(self, *arguments):
        self.engine, self.stats, self._requests = self, Stats(), {}

    def describe(self, file_digests):
        return Description(settings={}, environment={}, summary={})

    def start(self, is_resumed=False):
        return {}

    def room(self):
        return 256

    def submit(self, requests):
        self._requests |= requests

    def poll(self):
        usage, results = Usage(prompt_tokens=1, completion_tokens=1), {}
        for number, request in self._requests.items():
            outputs = [Output(text=request.prompt, finish_reason="stop", token_ids=None)]
            results[number] = Result(
                id=request.id, outputs=outputs, usage=usage, metadata=request.metadata
            )
        self._requests = {}
        return results


if __name__ == "__main__":
    with mock.patch("batchgen.job.executors.LocalExecutor", Echo):
        status = app(sys.argv[1:], standalone_mode=False)
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    print(round(time.process_time(), 1), int(peak) >> 10)
    sys.exit(status)
