"""Timing workloads and users' files, and the processes that it takes."""

import json
import os
import types
from unittest import mock

import pytest
import torch
import transformers

import harness
import tiny
import tiny_vision
from batchgen.bench import gpu_watch, speed
from batchgen.bench.engines import Batchgen, Generated
from batchgen.bench.peers import start_peer
from batchgen.bench.process import in_new_process
from batchgen.bench.user_file import sample_of
from batchgen.bench.workloads import BenchRequest
from batchgen.protocol.errors import BatchgenError, UsageError
from batchgen.protocol.options import Options

RELEASED_KEYS = {"format_version", "workload", "model", "schema", "dtype", "device", "torch"}
RELEASED_KEYS |= {"requests", "prompt_tokens", "output_tokens", "engines"}
RELEASED_ROW = {"engine", "version", "seconds", "linear_error", "attention_error", "speedup"}
RELEASED_ROW |= {"output_tokens_per_second", "roofline_share"}


@pytest.fixture
def processes(monkeypatch):
    """Keeps the work in this process, and lists each would-be process's engine and jobs."""
    started = []

    def here(name, work, *arguments):
        started.append((name, arguments[2]))
        return work(*arguments)

    monkeypatch.setattr(speed, "in_new_process", here)
    monkeypatch.setattr("batchgen.bench.engines.BenchmarkEngine.kernel_errors", lambda _: (1, 2))
    return started


@pytest.fixture
def bench(cli, checkpoint, tmp_path, processes):
    model = tiny.copy(checkpoint(), tmp_path, vocab_size=10001)
    flags = ["--model", model, "--load-format", "dummy", "--kv-cache-tokens", 4096]

    def call(*more, device="cpu"):
        status, out, err = cli("bench", *flags, "--device", device, "--repeats", 1, *more)
        if status:
            return err
        return [json.loads(line) for line in out.splitlines()] if "--json" in more else out

    return call


def test_batchgen_keeps_the_automatic_type_and_peers_get_its_result(bench, monkeypatch):
    """A named type would turn a checkpoint's FP8 activations off."""
    given, here = [], speed.in_new_process

    def spy(name, work, *arguments):
        given.append((name, arguments[1].dtype))
        return here(name, work, *arguments)

    monkeypatch.setattr(speed, "in_new_process", spy)
    sizes = ["--requests", 1, "--prompt-tokens", "2:3", "--output-tokens", "1:2"]
    [report, _] = bench("label", "reason", *sizes, "--peer", "transformers", "--json")
    assert given == [("batchgen", "auto")] * 2 + [("transformers", "float32")] * 2
    assert report["dtype"] == "float32"


def test_each_kind_of_workload_beside_transformers(bench, processes):
    names = ["label", "reason", "score", "long"]
    sizes = ["--requests", 2, "--prompt-tokens", "5:9", "--output-tokens", "2:3", "--seed", 7]
    reports = bench(*names, *sizes, "--peer", "transformers", "--json")
    assert [report["workload"] for report in reports] == names
    assert [name for name, _ in processes] == ["batchgen"] * 4 + ["transformers"] * 4
    assert [jobs for _, jobs in processes[4:]] == [jobs for _, jobs in processes[:4]]
    assert all(len(jobs) == 1 for _, jobs in processes)
    for report in reports:
        ours, theirs = report["engines"]
        assert report.keys() >= RELEASED_KEYS and ours.keys() == theirs.keys() >= RELEASED_ROW
        assert ours["output_tokens"] == theirs["output_tokens"] == report["output_tokens"]
        assert theirs["speedup"] == pytest.approx(theirs["seconds"][0] / ours["seconds"][0])
        assert (ours["gpu_busy"], ours["attention_error"]) == (None, 2)
    assert 2 * 175 <= reports[0]["prompt_tokens"] <= 2 * 179
    assert 2 * 16 * 2 <= reports[1]["output_tokens"] <= 2 * 16 * 3


def test_turns_through_map_have_the_tokens_of_a_peers_rounds(bench, monkeypatch):
    runs, time_run = [], speed.time_run
    monkeypatch.setattr(speed, "time_run", lambda *given: runs.append(time_run(*given)) or runs[-1])
    sizes = ["--requests", 3, "--prompt-tokens", "5:9", "--output-tokens", "2:4", "--json"]
    [report] = bench("turns", *sizes, "--peer", "transformers")
    ours, theirs = ([len(samples[0]) for samples in run.outputs] for run in runs)
    assert ours == theirs and min(ours) >= 4 * 2 and report["output_tokens"] == sum(ours)


def test_sampled_is_text_in_both_engines(cli, checkpoint, processes):
    flags = ["--model", checkpoint(), "--device", "cpu", "--kv-cache-tokens", 4096, "--limit", 2]
    status, out, err = cli("bench", "sampled", *flags, "--max-tokens", 3, "--peer", "transformers")
    assert status == 0, err
    assert "2 requests" in out and "24 out" in out and "| transformers" in out
    assert [name for name, _ in processes] == ["batchgen"] * 2 + ["transformers"] * 2


SMALL_CHAT = ["chat", "--requests", 2, "--prompt-tokens", 4, "--output-tokens", 6, "--json"]


@pytest.mark.parametrize(("flags", "speculate"), [([], False), (["--speculate"], True)])
def test_guessing_is_off_unless_asked_for(bench, flags, speculate):
    with mock.patch.object(
        Batchgen, "__init__", autospec=True, side_effect=Batchgen.__init__
    ) as spy:
        (report,) = bench(*SMALL_CHAT, *flags)
    assert report["speculate"] is spy.call_args.args[0]._config.options.speculate is speculate


def test_a_workload_with_its_own_outputs_as_drafts(bench, processes):
    (report,) = bench(*SMALL_CHAT, "--own-draft", "--dtype", "float32")
    changed = {row["engine"]: row["outputs_changed"] for row in report["engines"]}
    assert changed == {"batchgen": 0, "batchgen-drafted": 0}
    (_, (plain,)), (_, (drafted,)) = processes
    assert [len(item.params.pop("prediction")) for item in drafted] == [6, 6]
    assert drafted == plain


def test_drafts_that_change_an_output_are_an_error(bench):
    def prepare(engine, items):
        return lambda: [Generated([1], [[len(item.params)] * 6]) for item in items]

    with mock.patch.object(Batchgen, "prepare", prepare):
        assert "drafts changed" in bench(*SMALL_CHAT, "--own-draft", "--dtype", "float32")


def test_a_sample_of_a_file(bench, processes, tmp_path):
    lines = [json.dumps({"question": f"ab {number}"}) for number in range(40)]
    (tmp_path / "in.jsonl").write_text("\n".join([*lines, "{broken"]))
    flags = ["-i", tmp_path / "in.jsonl", "--prompt-field", "question", "--system", "be brief"]
    flags += ["--sample", 5, "--max-tokens", 3, "--ignore-eos", "-n", 2, "--temperature", 1]
    (report,) = bench(*flags, "--json")
    (row,), ((_, (items,)),) = report["engines"], processes
    assert (report["requests"], report["file_requests"], report["output_tokens"]) == (5, 40, 30)
    assert row["whole_file_seconds"] == pytest.approx(row["load_seconds"] + 8 * row["seconds"][0])
    assert items[0].prompt["messages"][0] == {"role": "system", "content": "be brief"}
    assert "5 requests of 40" in (table := bench(*flags)) and "| Whole file |" in table


def test_a_line_is_not_timed_without_its_tools(bench, tmp_path):
    tools = [{"type": "function", "function": {"name": "f"}}]
    line = {"messages": [{"role": "user", "content": "ab"}], "tools": tools}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    assert "line 1 has tools" in bench("-i", tmp_path / "in.jsonl")


def test_a_peer_is_spared_the_lines_that_fail(bench, processes, tmp_path):
    (tmp_path / "in.txt").write_text("ab\n" + "a b " * 50 + "\ncd\n")
    flags = ["-i", tmp_path / "in.txt", "--max-model-len", 32, "--max-tokens", 2]
    (report,) = bench(*flags, "--peer", "transformers", "--json")
    assert (report["requests"], report["file_requests"], len(processes[1][1][0])) == (2, 3, 2)


def test_a_sample_is_spread_over_the_file():
    sample, total = sample_of(range(10000), 400, seed=0)
    assert total == 10000 and sample == sorted(set(sample)) and len(sample) == 400
    assert all(70 < sum(x // 2500 == part for x in sample) < 130 for part in range(4))


@pytest.mark.parametrize("answer", [None, Generated([1], [[1]], 1), Generated([1], [[1, 2]], 0)])
def test_an_engine_that_does_less_is_not_timed(bench, answer):
    with mock.patch.object(Batchgen, "prepare", lambda engine, items: lambda: [answer]):
        assert "did not return every token" in bench("label", "--requests", 1, "--output-tokens", 2)


def test_the_cache_is_filled_first_and_a_run_that_compiled_does_not_count(bench, processes):
    counts = iter([0, 0, 5, 7, 0, 1])  # before and after each run
    flags = ["chat", "--requests", 2, "--prompt-tokens", 4, "--output-tokens", 40, "--json"]
    with (
        mock.patch.object(gpu_watch.GpuWatch, "_cached_kernels", lambda _: next(counts, 9)),
        mock.patch.object(speed, "_has_kernel_cache", lambda _: True),
    ):
        (row,) = bench(*flags)[0]["engines"]
        bench(*flags, "--no-fill-cache")
    assert [jobs[0][1].output_tokens for _, jobs in processes] == [3, 40, 40, 40]
    assert (len(row["seconds"]), row["kernels_compiled"]) == (1, 1)


@pytest.mark.parametrize("period", [1 / 6, 1])
def test_busy_time_from_readings_that_trail_the_work(monkeypatch, period):
    """The GPU works from 0.3 s to 1.5 s and from 2 s to 3.1 s, on a clock that only sleep moves."""
    now, watch = [0.0], gpu_watch.GpuWatch(torch.device("cpu"))

    def sleep(seconds):
        now[0] += seconds
        if now[0] > 3.1:
            watch._ended.set()

    def utilization(device):
        end = now[0] // period * period
        parts = (min(b, end) - max(a, end - period) for a, b in ((0.3, 1.5), (2, 3.1)))
        return round(100 * sum(max(0, part) for part in parts) / period)

    clock = types.SimpleNamespace(sleep=sleep, monotonic=lambda: now[0])
    monkeypatch.setattr(gpu_watch, "time", clock)
    monkeypatch.setattr(torch.cuda, "utilization", utilization)
    watch._integrate()
    assert watch.busy_seconds == pytest.approx(2.3, abs=0.06)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chatty"], "the workload must be one of"),
        (["chat", "--chat"], "--chat needs --input-file"),
        (["chat", "-i", "x"], "--input-file cannot be combined with a workload"),
        (["-i", "x", "--requests", 5], "--requests is for a named workload"),
        (["chat", "--output-tokens", "9:2"], "--output-tokens must be like"),
        (["sampled", "--prompt-tokens", 5], "--prompt-tokens is not for sampled"),
        (["chat", "--schema", "--peer", "vllm"], "--schema cannot be combined with --peer"),
        (
            ["cpu", "--presence-penalty", 1, "--peer", "transformers"],
            "does not support presence_penalty",
        ),
        (["cpu", "--top-k", 5, "--peer", "llama.cpp"], "--peer llama.cpp does not support top_k"),
        (["chat", "--speculate", "--peer", "transformers"], "--peer on random weights"),
        (["chat", "--own-draft", "--peer", "transformers"], "--own-draft cannot be combined"),
        ([], "name a workload"),
    ],
)
def test_refusals(bench, arguments, message):
    assert message in bench(*arguments)


def test_llama_cpp_gets_the_same_weights_and_requests(tmp_path):
    pytest.importorskip("llama_cpp")
    rope = {"rope_type": "default", "rope_theta": 1e4}
    folder = tiny.save("llama", tmp_path, rope_parameters=rope)
    options = Options(model=str(folder), device="cpu", dtype="float32", generation_config="none")
    items = [
        BenchRequest(
            {"prompt_token_ids": prompt}, dict(max_tokens=n, temperature=0, ignore_eos=True)
        )
        for n, prompt in enumerate(harness.random_prompts([1, 20, 9]), 2)
    ]
    answers = start_peer("llama.cpp", options, items).prepare(items)()
    assert [len(answer.outputs[0]) for answer in answers] == [2, 3, 4]
    reference = harness.reference_model(folder)
    for prompt, (output,), _ in answers:
        logits = reference(torch.tensor([prompt + output[:-1]])).logits[0, -len(output) :]
        gaps = logits.amax(1) - logits[range(len(output)), output]
        assert gaps.max() < 0.02, gaps  # Its cache is float16, which can tip a near tie.


def test_a_process_hands_back_values_log_and_errors(caplog, tmp_path, monkeypatch):
    (tmp_path / "child_work.py").write_text(
        "import logging, os\n"
        "def work(error):\n"
        "    yield os.getpid()\n"
        "    logging.getLogger('batchgen').warning('from %s', 'there')\n"
        "    print('some noise')\n"
        "    raise error\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from child_work import work

    values = in_new_process("it", work, UsageError("wrong flag"))
    assert next(values) != os.getpid()
    with pytest.raises(UsageError, match="wrong flag"):
        next(values)
    assert caplog.messages == ["from there"]
    with pytest.raises(BatchgenError, match=r"(?s)it ended with status 1.*KeyError: 'a bug'"):
        list(in_new_process("it", work, KeyError("a bug")))


@pytest.mark.parametrize("where", [pytest.param("cpu", marks=pytest.mark.slow), harness.ON_GPU])
def test_in_real_processes(cli, checkpoint, tmp_path, where):
    model = tiny.copy(checkpoint(), tmp_path, vocab_size=10001)
    flags = ["--model", model, "--load-format", "dummy", "--device", where, "--dtype", "float32"]
    flags += ["--limit", 3, "--repeats", 1, "--kv-cache-tokens", 4096, "--no-fill-cache"]
    status, out, err = cli("bench", "cpu", *flags, "--peer", "transformers", "--json")
    assert status == 0, err
    ours, theirs = json.loads(out)["engines"]
    assert theirs["speedup"] == pytest.approx(theirs["seconds"][0] / ours["seconds"][0])
    assert max(ours["linear_error"], ours["attention_error"]) < 1e-6


def test_our_kernels_errors(checkpoint):
    engine = Batchgen(Options(model=str(checkpoint()), device="cpu", kv_cache_tokens=4096))
    assert 0 < min(errors := engine.kernel_errors()) <= max(errors) < 1e-6


def test_pages_beside_transformers(cli, tmp_path, processes):
    _, images = tiny_vision.save("idefics3", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    processor = transformers.Idefics3Processor(images, tokenizer, 4, tokenizer.chat_template)
    processor.save_pretrained(tmp_path)
    flags = ["--model", tmp_path, "--device", "cpu", "--requests", 3, "--output-tokens", "2:5"]
    flags += ["--repeats", 1, "--peer", "transformers", "--json"]
    status, out, err = cli("bench", "pages", *flags)
    assert status == 0, err
    report = json.loads(out)
    assert [engine["output_tokens"] for engine in report["engines"]] == [
        report["output_tokens"]
    ] * 2
    assert report["prompt_tokens"] > 3 * 5 * 4  # Each page has five tiles of four tokens.
