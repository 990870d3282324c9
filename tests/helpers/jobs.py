"""Jobs that tests run as real processes."""

import itertools
import json
import random
import time
from unittest import mock

from batchgen.job.recorder import Recorder

# The command of the jobs in data/release-0.2.1, which must never be regenerated. `whole.jsonl` is
# of an unbroken run, and the run into `killed.jsonl` met SIGKILL after its eighth result.
COMMAND_OF_0_2_1 = """run --model model --load-format dummy --device cpu --max-tokens 6
    --temperature 0.8 --stop zz --seed 5 --truncate left
    --chat-template-kwargs {"a":1} -i in.jsonl""".split()  # noqa: SIM905


def files_of(out):
    return {path.name: path.read_bytes() for path in out.parent.glob(out.name + "*")}


def before_each_result(call):
    """In this block, a job calls `call(result)` just before it records each result."""
    record = Recorder._record

    def spy(recorder, results):
        for number, result in results.items():
            call(result)
            record(recorder, {number: result})

    return mock.patch.object(Recorder, "_record", spy)


def stopped_after(results):
    """In this block, a job meets Ctrl-C when it has so many results."""
    calls = itertools.count()

    def stop(result):
        if next(calls) == results:
            raise KeyboardInterrupt

    return before_each_result(stop)


class Sampled:
    """A job with sampling, and what an unbroken run makes of it."""

    def __init__(self, cli, model, folder, count):
        rng, self.out = random.Random(0), folder / "out.jsonl"
        self.journal, self.input = folder / "out.jsonl.journal", folder / "in.jsonl"
        rows = (
            {
                "prompt": "".join(rng.choices("abc ", k=rng.randint(1, 150))),
                "max_tokens": rng.randint(1, 24),
                "n": rng.choice([1, 1, 2]),
            }
            for _ in range(count)
        )
        self.input.write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.flags = [
            "run",
            "--model",
            model,
            "--device",
            "cpu",
            "--temperature",
            1,
            "--top-p",
            0.9,
        ]
        self.expected = cli(*self.flags, "-i", self.input)[1].encode()
        self.flags += ["-o", self.out]
        self._cli, self._count = cli, count

    def journalled(self):
        return self.journal.read_bytes().count(b"\n") if self.journal.exists() else 0

    def wait_for(self, lines, child):
        while self.journalled() < lines:
            assert child.poll() is None, child.stderr.read()
            time.sleep(0.005)

    def assert_resumes(self):
        assert not self.out.exists()
        kept = self.journal.read_bytes()
        assert self._cli(*self.flags, "-i", self.input)[0] == 0
        assert self.out.read_bytes() == self.expected and self.journal.read_bytes().startswith(kept)
        whole = [
            line for line in self.journal.read_bytes().splitlines() if line.endswith(b"null}}")
        ]
        assert len(whole) == len(set(whole)) == self._count  # A line that ran twice shows twice.
        assert sorted(files_of(self.out)) == [
            "out.jsonl",
            "out.jsonl.journal",
            "out.jsonl.manifest",
        ]
