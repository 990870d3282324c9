"""Large and numerous inputs: memory stays within the window."""

import gc
import json
import os
import subprocess
import sys
import tracemalloc
import weakref

import pytest

import tiny
from batchgen.job.request_parser import RequestParser
from batchgen.job.window import Window
from batchgen.protocol.request import Request
from batchgen.protocol.sampling_params import SamplingParams
from batchgen.protocol.sizes import WINDOW_BYTES, request_bytes
from harness import program
from input_files import requests_in
from stub_jobs import Echo

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

MIB = 2**20
SMALL_OBJECTS = {"prompt": "a", "data": [{"k": 1}] * 10_000}


@pytest.mark.parametrize(
    "line",
    [
        SMALL_OBJECTS,
        {"prompt": "a", "data": [[]] * 10_000},
        {"prompt": "a" * 100_000 + "😀"},
        {"prompt_token_ids": [1000] * 10_000},
        {"messages": [{"role": "user", "content": "ab"}] * 2000},
        {"prompt": "a", "options": {"unknown": SMALL_OBJECTS}},
    ],
)
def test_the_window_counts_what_a_request_holds(tmp_path, line):
    (tmp_path / "in").write_text((json.dumps(line, ensure_ascii=False) + "\n") * 3)
    tracemalloc.start()
    requests = requests_in(tmp_path / "in")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1.1 * sum(map(request_bytes, requests))


def test_tools_from_a_flag_do_not_fill_the_window(tmp_path):
    (tmp_path / "in").write_text('"Hi"')
    tools = [{"type": "function", "function": {"name": f"f{number}"}} for number in range(500)]
    (request,) = requests_in(tmp_path / "in", chat=True, tools=json.dumps(tools))
    assert len(request.prompt.tools) == 500 and request_bytes(request) < 4096


def test_a_failed_line_is_freed_without_the_collector(run, monkeypatch):
    parse, seen = RequestParser.__call__, []

    def spy(parser, record):
        seen.append(weakref.ref(request := parse(parser, record)))
        return request

    monkeypatch.setattr(RequestParser, "__call__", spy)
    gc.disable()
    try:
        assert run([{"data": 1}] * 20)[0] == 3
        assert len(seen) == 20 and not any(request() for request in seen[:-1])
    finally:
        gc.enable()


def peak_bytes(child):
    """Linux's count for a waited child would include the parent's, from before `exec`."""
    peak = 0
    while True:
        try:
            child.wait(0.05)
            return peak
        except subprocess.TimeoutExpired:
            with open(f"/proc/{child.pid}/status") as status:
                found = [line.split()[1] for line in status if line.startswith("VmHWM")]
            peak = int(found[0]) * 1024 if found else peak


@pytest.mark.slow
@pytest.mark.parametrize("case", ["objects", "objects in parquet", "pipe", "csv", "quoted csv"])
def test_the_window_holds_behind_a_slow_line(tmp_path, case):
    model = tiny.save("gpt2", tmp_path / "model", n_layer=1, n_embd=16, n_positions=4096)

    def peak_with(count):
        slow = {"max_tokens": 4000 if count else 1, "ignore_eos": True}
        path = tmp_path / {"objects in parquet": "in.parquet"}.get(case, f"in.{case.split()[-1]}")
        with path.open("w") as file:
            if "csv" in case:
                cell = (
                    "x" * 30_000_000 if case == "csv" else '"' + ("x, " * 99 + "\n") * 10**5 + '"'
                )
                options = json.dumps(slow).replace('"', '""')
                file.write(f'prompt,options,data\na,"{options}",\n')
                file.writelines(f"a,,{cell}\n" for _ in range(count // 30))
            elif case == "objects in parquet":
                first = SMALL_OBJECTS | {"options": json.dumps(slow)}
                pq.write_table(pa.Table.from_pylist([first, *[SMALL_OBJECTS] * count]), path)
            else:
                line = {"prompt": "a", "data": "x" * 8_000_000} if case == "pipe" else SMALL_OBJECTS
                file.write(json.dumps({"prompt": "a"} | slow) + "\n")
                file.writelines(
                    [json.dumps(line) + "\n"] * min(count, 90 if case == "pipe" else 400)
                )
        flags = ["--model", model, "--device", "cpu", "--max-tokens", 1, "-q"]
        flags += ["--no-speculate"]  # Guesses would make the line quick, and its steps large.
        with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat:
            flags += [] if case == "pipe" else ["-i", path]
            with program("run", *flags, stdin=cat.stdout, stdout=subprocess.DEVNULL) as child:
                peak = peak_bytes(child)
                assert child.returncode == 0, child.stderr.read()
        path.unlink()
        return peak

    growth = peak_with(400) - peak_with(0)
    print(f"{case}: {growth / MIB:.0f} MiB")
    # Beside the window, the line that is being read and the one being written have a few copies.
    assert growth < 1.5 * WINDOW_BYTES + ("csv" in case) * 4 * 30e6


@pytest.mark.slow
def test_a_programs_memory_is_flat_from_10_000_to_100_000_rows(tmp_path):
    (tmp_path / "steps.py").write_text("""
async def main(row, llm):
    text = row["task"]
    for _ in range(3):
        text = (await llm.generate(text + " and then")).outputs[0].text
    return {"answer": text}
""")

    def peaks(count):
        """Of a fresh run, and of one that replays its journal."""
        (tmp_path / "in.jsonl").write_text((json.dumps({"task": "word " * 100}) + "\n") * count)
        command = [sys.executable, "-m", "stub_jobs", "run", "--model", "any", "-q"]
        command += ["--program", "steps.py", "-i", "in.jsonl", "-o", f"{count}.jsonl"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        said = [subprocess.check_output(command, env=environment, cwd=tmp_path) for _ in range(2)]
        print(f"{count} rows, CPU seconds and MiB: {said}")
        assert (tmp_path / f"{count}.jsonl.journal").read_bytes().count(b"\n") == 3 * count
        return [int(one.split()[1]) for one in said]

    assert all(
        large - small < 24 for small, large in zip(peaks(10_000), peaks(100_000), strict=True)
    )


MEASURED = """
import sys
import pyarrow.parquet
from batchgen.protocol.sampling_params import SamplingParams
from batchgen.job.check import check_input
from batchgen.formats.readers.source import Input
from batchgen.job.rows import Rows

found = check_input(Input(files=(sys.argv[1],)), Rows(), None, SamplingParams(), print)
peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
print(found.requests, int(peak) * 1024)
"""
USUAL = {"lines": 10_000, "files": 200, "columns": 1000, "cell": 100_000}


def save_rows(path, names, cells, count):
    row = dict(zip(names, cells, strict=True))
    if path.suffix in (".parquet", ".arrow"):
        batch = pa.RecordBatch.from_pylist([row] * min(count, 1000 if len(cells[0]) < 999 else 4))
        opened = pq.ParquetWriter if path.suffix == ".parquet" else pa.ipc.new_stream
        with opened(path, batch.schema) as writer:
            for _ in range(count // len(batch)):
                writer.write_batch(batch)
    elif path.suffix == ".json":
        path.write_text(json.dumps([row] * count, indent=1))
    elif path.suffix == ".csv":
        path.write_text(",".join(names) + "\n" + ('"' + '","'.join(cells) + '"\n') * count)
    else:
        path.write_text(f"{json.dumps(row) if path.suffix == '.jsonl' else cells[0]}\n" * count)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "what"),
    [
        (kind, what)
        for kind in ("jsonl", "json", "csv", "txt", "parquet", "arrow")
        for what in USUAL
        if (kind, what) != ("txt", "columns")
    ],
)
def test_ten_times_the_input_takes_little_more_memory(tmp_path, kind, what):
    def measure(times):
        sizes = {"lines": 40, "files": 1, "columns": 2, "cell": 20, what: USUAL[what] * times}
        sizes["lines"] = 4 if what == "files" else sizes["lines"]
        names = ["prompt", *(f"c{number}" for number in range(1, sizes["columns"]))]
        cells = ["a" * sizes["cell"], *names[1:]]
        (folder := tmp_path / str(times)).mkdir()
        for number in range(sizes["files"]):
            save_rows(folder / f"{number}.{kind}", names, cells, sizes["lines"])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        output = subprocess.check_output([sys.executable, "-c", MEASURED, folder], env=environment)
        requests, peak = map(int, output.split())
        assert requests == sizes["lines"] * sizes["files"]
        return peak

    growth = (measure(10) - measure(1)) / MIB
    print(f"{kind} {what}: {growth:+.0f} MiB")
    assert growth < (128 if (kind, what) == ("parquet", "columns") else 48)


def test_long_lines_are_read_a_few_at_a_time_however_fast_they_come():
    engine, blocks = Echo(), []
    engine.submit = lambda block: (blocks.append(len(block)), Echo.submit(engine, block))
    requests = [Request(number, "a", size=MIB) for number in range(40)]
    assert sum(map(len, Window(engine, SamplingParams()).run(requests))) == 40
    assert max(blocks) <= 4
