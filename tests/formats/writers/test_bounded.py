"""Each writer, and each reader of outputs, at ten times the lines, columns and cell sizes."""

import json
import os
import random
import subprocess
import sys

import pytest

import stub_jobs

# Lines, columns and a cell's characters. The smaller job of each pair fills a Parquet row group.
SHAPES = {
    "lines": [(5_000, 2, 2_000), (50_000, 2, 2_000)],
    "columns": [(100, 500, 400), (100, 5_000, 400)],
    "cells": [(100, 1, 100_000), (100, 1, 1_000_000)],
}


def peak_mib(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, stub_jobs.__file__, *map(str, arguments), "--quiet"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    print(arguments[0], done.stdout.splitlines()[-1])  # `pytest -s` shows the seconds and MiB.
    return int(done.stdout.split()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.jsonl.zst"])
@pytest.mark.parametrize("growing", SHAPES)
def test_memory_stays_flat(tmp_path, growing, name):
    rng, peaks = random.Random(0), []
    for lines, columns, size in SHAPES[growing]:
        with (tmp_path / "in.jsonl").open("w") as file:
            for _ in range(lines):
                row = {f"c{n}": rng.randbytes(size // 2).hex() for n in range(columns)}
                print(json.dumps(row), file=file)
        out = tmp_path / name
        flags = ["--model", "any", "-i", tmp_path / "in.jsonl", "--template", "{c0}", "--flat"]
        written = peak_mib("run", *flags, "-o", out)
        peaks.append((written, peak_mib("status", out, "--export", tmp_path / f"again-{name}")))
        for path in tmp_path.iterdir():
            path.unlink()
    for small, large in zip(*peaks, strict=True):
        assert large < small + (100 if name == "out.parquet" else 40)
